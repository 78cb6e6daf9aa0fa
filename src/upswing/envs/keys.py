"""Keeps or drops the keys of a Dict observation, in any kind of env."""

import difflib
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv, VectorWrapper

from upswing.base.errors import ConfigError
from upswing.nn.spaces.observations import MASK


def with_keys(env: Any, keep: Sequence[str], drop: Sequence[str]) -> Any:
    """`env` with only the keys in `keep`, if there are any, and none of `drop`. `outer/inner` is a nested key."""
    if isinstance(env, gymnasium.Env):
        return _OneEnv(env, _chosen([env.observation_space], keep, drop)[0])
    # Adapters read only what a space lists, so the observations of the other kinds can stay as they are.
    if isinstance(env, VectorEnv):
        wrapped = VectorWrapper(env)
        (wrapped.single_observation_space,) = _chosen([env.single_observation_space], keep, drop)
        return wrapped
    return _Agents(env, keep, drop)


class _OneEnv(gymnasium.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], space: Space[Any]) -> None:
        super().__init__(env)
        self.observation_space = space

    def observation(self, observation: Any) -> Any:
        return _part(self.observation_space, observation)


class _Agents:
    """A PettingZoo env, parallel or turn-based. A key need only be in one of its agents' observations."""

    def __init__(self, env: Any, keep: Sequence[str], drop: Sequence[str]) -> None:
        self.env, self._keys = env, (keep, drop)
        if agents := getattr(env, "possible_agents", None):
            _chosen([env.observation_space(agent) for agent in agents], keep, drop)

    def observation_space(self, agent: Any) -> Space[Any]:
        return _narrowed(self.env.observation_space(agent), *self._keys)

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("env"), name)


def _chosen(spaces: Sequence[Space[Any]], keep: Sequence[str], drop: Sequence[str]) -> list[Space[Any]]:
    known = sorted({path for space in spaces for path in _paths(space)})
    if not known:
        raise ConfigError(f"Keys can be kept or dropped only in a Dict observation, and this one is {spaces[0]}.")
    for key in (*keep, *drop):
        if key not in known:
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(key, known, 1))
            raise ConfigError(f"The observation has no key {key!r}, only {', '.join(known)}.{hint}")
    chosen = [_narrowed(space, keep, drop) for space in spaces]
    if any(isinstance(space, Dict) and not space.spaces for space in chosen):
        raise ConfigError(f"No key of the observation is left. Keep at least one of {', '.join(known)}.")
    return chosen


def _narrowed(space: Space[Any], keep: Sequence[str], drop: Sequence[str], above: str = "") -> Space[Any]:
    if not isinstance(space, Dict):
        return space
    parts = {}
    for key, part in space.items():
        path = f"{above}{key}"
        whole = not keep or path in keep or path == MASK
        if path not in drop and (whole or any(kept.startswith(f"{path}/") for kept in keep)):
            parts[key] = _narrowed(part, () if whole else keep, drop, f"{path}/")
    return Dict(parts)


def _paths(space: Space[Any], above: str = "") -> list[str]:
    parts = space.items() if isinstance(space, Dict) else ()
    return [path for key, part in parts for path in (f"{above}{key}", *_paths(part, f"{above}{key}/"))]


def _part(space: Space[Any], value: Any) -> Any:
    return {key: _part(part, value[key]) for key, part in space.items()} if isinstance(space, Dict) else value
