"""An agent's episodes, exactly as the env gave them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Text, Tuple

from upswing.agents.agent import Agent
from upswing.agents.evaluation import MAX_EPISODE_STEPS, fitted
from upswing.agents.rules import EndlessEpisodeError, Rule, asked, env_for_rule, require_rule, taken
from upswing.agents.sources.recorded.datasets import write_dataset
from upswing.base.errors import ConfigError, EnvError
from upswing.base.settings import checked
from upswing.envs.gym_api import reset_result
from upswing.envs.making import is_ready
from upswing.envs.preparation import Preparation
from upswing.envs.protocol import find_mask, mask_getter
from upswing.envs.variables import playing_here
from upswing.nn.spaces.actions import ActionLayout, is_of_pairs
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.observations import MASK


@playing_here()
def record(
    agent: Agent | Rule,
    env: Any,
    out: str | PathLike[str] | None = None,
    *,
    episodes: int = 100,
    seed: int | None = None,
    greedy: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    append: bool = False,
) -> list[dict[str, Any]]:
    """Play `episodes` episodes, and return them as dicts with Minari's keys, which `Trainer(data=...)` takes.

    `agent` may be a rule, a function from an observation to an action. With `out` they are also written to that
    folder as a Minari dataset, or with `append` added to the one there. Each episode keeps the `seed` that its env was
    reset with. The agent's memory is untouched.
    """
    made = env_for(agent, env, env_kwargs or {})
    try:
        played = list(play(agent, made, episodes, seed, greedy=greedy))
        if out is not None:
            write_dataset(out, played, made, append=append)
    finally:
        if not is_ready(env):
            made.close()
    return played


def env_for(agent: Agent | Rule, env: Any, env_kwargs: Mapping[str, Any]) -> gymnasium.Env[Any, Any]:
    if not isinstance(agent, Agent):
        require_rule(agent, "record")
        return env_for_rule(env, env_kwargs, Preparation())
    if agent.interface.is_team:
        raise ConfigError("Minari's episodes are one agent's, so a team or a game cannot be recorded.")
    made = agent.make_env(env, **env_kwargs)
    if not isinstance(made, gymnasium.Env):
        raise EnvError(f"Recording needs a single Gymnasium env, not a {type(made).__name__}.")
    fitted(agent, Interface((made.observation_space,), (made.action_space,)))
    return made


def play(
    agent: Agent | Rule, env: gymnasium.Env[Any, Any], episodes: int, seed: int | None, *, greedy: bool
) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(checked("seed", seed, int | None, at_least=0))
    agent = copy.copy(agent) if isinstance(agent, Agent) else agent
    for _ in range(checked("episodes", episodes, int, at_least=1)):
        yield _episode(agent, env, *rng.integers(2**31, size=2).tolist(), greedy=greedy)


def _episode(
    agent: Agent | Rule, env: gymnasium.Env[Any, Any], seed: int, draws: int, *, greedy: bool
) -> dict[str, Any]:
    (obs, info), getter = reset_result(env, seed=seed), mask_getter(env)
    if isinstance(agent, Agent):
        agent.reset(seed=draws)
    # An env may write its next observation and mask over the last.
    observations, masks, actions, rewards = [copy.deepcopy(obs)], [], [], list[float]()
    terminated = truncated = False
    while not (terminated or truncated):
        if len(rewards) == MAX_EPISODE_STEPS:
            raise EndlessEpisodeError.after(MAX_EPISODE_STEPS)
        masks.append(copy.deepcopy(find_mask(obs, info, getter and getter())))
        if isinstance(agent, Agent):
            actions.append(agent.act(obs, mask=masks[-1], greedy=greedy, reward=rewards[-1] if rewards else None))
        else:
            actions.append(copy.deepcopy(asked(agent, obs)))
        obs, reward, terminated, truncated, info = taken(env, copy.deepcopy(actions[-1]))
        observations.append(copy.deepcopy(obs))
        rewards.append(np.asarray(reward, np.float64).item())

    last = np.arange(len(rewards)) == len(rewards) - 1
    has_masks = any(mask is not None for mask in masks) and not (isinstance(obs, Mapping) and MASK in obs)
    return {
        "seed": seed,
        "observations": _stacked(env.observation_space, observations),
        "actions": _stacked(env.action_space, actions),
        "rewards": np.array(rewards),
        "terminations": last & bool(terminated),
        "truncations": last & bool(truncated),
        "infos": {MASK: _stacked_masks(env.action_space, [*masks, None])} if has_masks else {},
    }


def _stacked(space: gymnasium.Space[Any], values: Sequence[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _stacked(part, [value[key] for value in values]) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_stacked(part, [value[place] for value in values]) for place, part in enumerate(space))
    if isinstance(space, Text | gymnasium.spaces.Sequence):
        return list(values)
    return np.array(values, space.dtype).reshape(-1, *space.shape or ())


def _stacked_masks(space: gymnasium.Space[Any], masks: Sequence[Any]) -> np.ndarray:
    layout = ActionLayout([space], pairs=is_of_pairs(masks[0], space))
    rows = np.empty((len(masks), layout.logit_count), np.bool_)
    for mask, row in zip(masks, rows, strict=True):
        layout.write_mask(mask, row)
    return layout.mask_in(rows)
