"""One toy world with any spaces, with or without masks: for one agent, for three at once, or for three in turn."""

import copy
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

SPACES = {
    "choice": (Box(-1, 1, (3,)), Discrete(4, start=-1)),
    "real": (Discrete(5), Box(-2, 3, (2,))),
    "image": (Box(0, 255, (2, 6, 7), np.uint8), MultiDiscrete([2, 3])),
    "nested": (Dict(a=Tuple((Box(0, 1, (2,)), Discrete(3))), b=MultiBinary(2)), Dict(c=Discrete(3), d=Box(0, 1, (1,)))),
}
MASK_SIZES = {"choice": (4,), "image": (2, 3), "nested": (3,)}
LENGTH = 5


class Alone(gymnasium.Env):
    """It refuses an action that is outside its space or ruled out. Episodes end in both ways."""

    def __init__(self, space, masks):
        self.observation_space, self.action_space = copy.deepcopy(SPACES[space])
        self.space, self.sizes = space, MASK_SIZES[space] if masks else ()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.sizes:
            chosen = {"choice": lambda: [action + 1], "image": lambda: action, "nested": lambda: [action["c"]]}
            assert all(part[choice] for part, choice in zip(self.mask, chosen[self.space](), strict=True))
        self.age += 1
        ended, by_itself = self.age == LENGTH, bool(self.np_random.integers(2))
        obs, info = self._show()
        return obs, self.np_random.normal(), ended and by_itself, ended and not by_itself, info

    def _show(self):
        self.mask = [self.np_random.permutation(size) > 0 for size in self.sizes]
        return self.observation_space.sample(), {"action_mask": np.concatenate(self.mask)} if self.sizes else {}


class Together(ParallelEnv):
    metadata: ClassVar = {"name": "together"}
    render_mode = None

    def __init__(self, space, masks):
        self.worlds = {agent: Alone(space, masks) for agent in "abc"}
        self.possible_agents = list(self.worlds)

    def observation_space(self, agent):
        return self.worlds[agent].observation_space

    def action_space(self, agent):
        return self.worlds[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.worlds)
        seeds = [None if seed is None else 3 * seed + number for number in range(3)]
        return self._by_agent([world.reset(seed=each) for world, each in zip(self.worlds.values(), seeds, strict=True)])

    def step(self, actions):
        results = self._by_agent([world.step(actions[agent]) for agent, world in self.worlds.items()])
        self.agents = [] if self.worlds["a"].age == LENGTH else self.agents
        return results

    def _by_agent(self, results):
        return tuple(dict(zip(self.worlds, part, strict=True)) for part in zip(*results, strict=True))


def in_turn(space, masks):
    return parallel_to_aec(Together(space, masks))


def episodes(space, count=8):
    """Of random play, with Minari's keys."""
    env = Alone(space, False)
    env.action_space.seed(0)
    for seed in range(count):
        actions = [env.action_space.sample() for _ in range(LENGTH)]
        first = env.reset(seed=seed)[0]
        seen, rewards, terminations, truncations, _ = zip(*map(env.step, actions), strict=True)
        yield {
            "observations": _stacked(env.observation_space, [first, *seen]),
            "actions": _stacked(env.action_space, actions),
            "rewards": np.array(rewards),
            "terminations": np.array(terminations),
            "truncations": np.array(truncations),
        }


def _stacked(space, items):
    utils = gymnasium.vector.utils
    return utils.concatenate(space, items, utils.create_empty_array(space, len(items)))
