"""What a trainer does otherwise when it learns from recorded episodes alone."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Text

from upswing.agents.options import Options
from upswing.agents.sources.recorded.checks import KEYS, part_of
from upswing.agents.sources.recorded.datasets import folder_of, open_dataset, reading_dataset
from upswing.agents.sources.recorded.source import Store
from upswing.base.errors import ConfigError, DataError, RunError
from upswing.base.progress import notice
from upswing.envs.families.catalog import MINIGRID, family_of
from upswing.envs.families.minigrid import coded_for
from upswing.envs.making import make_envs
from upswing.nn.network import Network
from upswing.nn.policy import actions_of
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.leaves import leaves_of
from upswing.objectives import IMPALA, PPO, Objective, Reinforce
from upswing.runs.json_values import Code

IN_MEMORY = Code("episodes")  # What a run keeps of data that no folder holds.
ROLLOUT_SIZE = 2048
EPISODES_AT_ONCE = 256  # Until its file is closed, HDF5 keeps about 30 kB for each episode that it has read.


def open_data(
    env: Any, objective: Objective, network: Network, options: Options, *, announce: bool
) -> tuple[Store, Options]:
    """The episodes, and the options that follow from them. `env` only gives the spaces, and may be an `Interface`."""
    _require_offline(env, objective, options)
    data: Any = open_dataset(options.data) if isinstance(options.data, str | PathLike) else options.data
    if hasattr(data, "iterate_episodes"):
        with reading_dataset(data.id):
            count, steps, folder = data.total_episodes, data.total_steps, folder_of(data)
        options = _keeping_raw_frames(options, data.observation_space.shape)
        interface, given = _interface(env, options, data), (_episodes_of(data), count, steps, data.id)
    else:
        episodes, folder = _listed(data), None
        steps = sum(_size(part_of(episode, "rewards")) for episode in episodes)
        options = _keeping_raw_frames(options, _first_shape(episodes))
        interface, given = _interface(env, options, None), (episodes, len(episodes), steps, "the data")
    store = Store(interface, *given, pairs=actions_of(interface, network).pairs is not None)
    if announce:
        notice(f"Data: {store.summary()}.")
    # A memory learns only what lies within one rollout. Without one, more and shorter stretches vary more.
    length = options.rollout_steps or (128 if network.memory else 32)
    places = options.num_envs or max(1, ROLLOUT_SIZE // length)
    kept = str(folder) if folder else IN_MEMORY
    return store, dataclasses.replace(options, data=kept, rollout_steps=length, num_envs=places)


def _require_offline(env: Any, objective: Objective, options: Options) -> None:
    if isinstance(options.data, Code):
        raise RunError(
            "This run learnt from episodes that were given in code, and a run keeps no data. "
            "Give them again: Trainer.resume(run, data=...), or --data."
        )
    if isinstance(objective, PPO | IMPALA | Reinforce):
        raise ConfigError(
            f"{type(objective).__name__} needs actions that its own policy drew, so it cannot learn from data. "
            "Use AWR or Cloning, and then go on online with init_from."
        )
    if options.workers or options.vector in ("pool", "async") or options.league:
        raise ConfigError("No env is played while learning from data, so leave out workers, vector and league.")
    if options.limits or options.starts_from_rule:
        raise ConfigError("Limits and a rule to start from need an env to play. Leave them out, or the data.")
    if options.evaluates and env is None and options.eval_env is None:
        raise ConfigError("eval_every needs an env to play. Give one beside the data.")


def _episodes_of(dataset: Any) -> Iterable[Any]:
    with reading_dataset(dataset.id):
        for first in range(0, len(dataset), EPISODES_AT_ONCE):
            yield from dataset.iterate_episodes(dataset.episode_indices[first : first + EPISODES_AT_ONCE])


def _listed(data: Any) -> Sequence[Any]:
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise ConfigError(
            f"data must be a Minari dataset, its id or its folder, or a list of episodes, not a {type(data).__name__}. "
            f"Each episode is a dict of {', '.join(KEYS)}."
        )
    return list(data)


def _size(rewards: Any) -> int:
    try:
        return len(rewards)
    except TypeError:
        return 0  # The checks say what is wrong with it.


def _first_shape(episodes: Sequence[Any]) -> tuple[int, ...] | None:
    try:
        return tuple(part_of(episodes[0], "observations")[0].shape)
    except (TypeError, LookupError, AttributeError):
        return None


def _keeping_raw_frames(options: Options, shape: tuple[int, ...] | None) -> Options:
    """Frames that were recorded raw stay so, in the env too: the usual ones need the frames that a step skips."""
    is_one_frame = shape is not None and (len(shape) == 2 or shape[2:] == (3,))
    return dataclasses.replace(options, prepare=False) if is_one_frame and options.prepare is None else options


def _interface(env: Any, options: Options, dataset: Any) -> Interface:
    if env is None and dataset is None:
        raise ConfigError("A list of episodes does not say what its spaces are. Give the env as well.")
    if env is None:
        return Interface((_observation_space(dataset, options),), (dataset.action_space,))
    if isinstance(env, Interface):
        interface = env
    else:
        batch = make_envs(env, size=1, **dataclasses.replace(options, vector="sync").for_envs())
        batch.close()
        interface = batch.interface
    if interface.is_team:
        raise ConfigError("Recorded episodes are one agent's, but this env has a team or several players.")
    if dataset is not None and _form(dataset.action_space) != _form(interface.action_spaces[0]):
        raise DataError(
            f"{dataset.id} has the action space {dataset.action_space}, but the env has {interface.action_spaces[0]}. "
            "Give the env that it was recorded in, or none."
        )
    return interface


def _form(space: Space[Any]) -> list[Any]:
    """What must match. A Box's bounds may differ, since each action is checked against the env's."""
    leaves: Any = leaves_of(space, "action")
    return [(leaf.path, leaf.size, np.ravel(leaf.choices).tolist(), np.ravel(leaf.start).tolist()) for leaf in leaves]


def _observation_space(dataset: Any, options: Options) -> Space[Any]:
    """The dataset's observation space, with MiniGrid's as its env would be prepared, and without any other text."""
    space, spec = dataset.observation_space, dataset.env_spec
    has_mission = isinstance(space, Dict) and isinstance(space.get("mission"), Text)
    if has_mission and spec and family_of(spec.id) is MINIGRID and options.preparation_version > 1:
        space = coded_for(spec, space)
    if not isinstance(space, Dict):
        return space
    words = [key for key, part in space.items() if isinstance(part, Text)]
    if not words:
        return space
    notice(f"The policy cannot read text, so it is not shown {' or '.join(map(repr, words))}.")
    return Dict({key: part for key, part in space.items() if key not in words})
