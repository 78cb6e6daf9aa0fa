"""Finds out whether an env is a contextual bandit: whether an action changes nothing but its own step's reward.

Then no later reward says anything about it, and a discount of 0 learns the best policy with the least noise.
"""

import copy
import itertools
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from upswing.envs.protocol import find_mask, mask_getter

STEPS, EPISODES = 3000, 100  # Whole episodes are each played twice, until there are this many of either.
LONGEST_EPISODE, SECONDS = 1000, 10  # With a longer episode, or an env that is too slow, there is no telling.
FIRST_TRIALS = 2, 16, 128  # Most envs are told apart within these few steps.
CHANGED = 0.5, 0.9  # The shares of the actions that are changed, by turns.


class Step(NamedTuple):
    action: Any
    reward: float
    shown: Any
    is_last: bool


def bandit_episodes(env: Any, seed: int) -> list[int]:
    """The lengths of the episodes that show it to be one. There are none if it is not, or if they cannot tell."""
    if not isinstance(env, gymnasium.Env) or mask_getter(env):
        return []
    try:
        return _tried(env, np.random.default_rng(seed))
    except Exception:  # Unless time has run out, training will meet the same error, and explain it.
        return []


def _tried(env: gymnasium.Env[Any, Any], rng: np.random.Generator) -> list[int]:
    """Each episode is played at random, and then from the same seed with one action in place of many of them."""
    space, lengths, matters = copy.deepcopy(env.action_space), list[int](), False
    space.seed(int(rng.integers(2**31)))
    play = partial(_played, env, deadline=time.perf_counter() + SECONDS)
    for trial, most in enumerate(itertools.chain(FIRST_TRIALS, itertools.repeat(LONGEST_EPISODE))):
        seed, other = int(rng.integers(2**31)), space.sample()
        first = list(play(seed, (space.sample() for _ in range(most))))
        if not first or (most == LONGEST_EPISODE and not first[-1].is_last):
            return []
        changed = rng.random(len(first)) < CHANGED[trial % 2]
        changed[-1] = False  # What is paid at the end must not depend on those before.
        actions = [other if is_changed else step.action for step, is_changed in zip(first, changed, strict=True)]
        for one, again in zip(first, play(seed, actions), strict=True):
            pays_alike, acts_alike = one.reward == again.reward, data_equivalence(one.action, again.action, exact=True)
            if not data_equivalence(one[2:], again[2:], exact=True) or (acts_alike and not pays_alike):
                return []
            matters |= not pays_alike
        lengths += [len(first)] * first[-1].is_last
        if sum(lengths) >= STEPS or len(lengths) == EPISODES:
            break
    return lengths if matters else []


def _played(env: gymnasium.Env[Any, Any], seed: int, actions: Iterable[Any], *, deadline: float) -> Iterator[Step]:
    """It stops at a mask, since these actions may then be illegal."""
    obs, info = env.reset(seed=seed)
    for action in actions:
        if time.perf_counter() > deadline:
            raise TimeoutError
        if find_mask(obs, info, None) is not None:
            return
        obs, reward, terminated, truncated, info = env.step(copy.deepcopy(action))
        yield Step(action, float(reward), copy.deepcopy(obs), bool(terminated or truncated))
        if terminated or truncated:
            return
