"""Finds a wrapper that keeps running statistics. They are in no checkpoint, and every new env starts without them."""

import copy
import numbers
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from upswing.base.errors import ConfigError
from upswing.base.findings import Finding
from upswing.envs.normalisers import Unit

STEPS, SETTLING, FAR = 8, 200, 1000.0


def running_statistics(env: Any, *, thorough: bool = False) -> tuple[Any, Finding] | None:
    """The outermost wrapper whose output depends on earlier episodes, and what to say. `env` is left untouched.

    Copies of a user's wrapper are tried on made-up episodes. Unless `thorough`, only those that look the part.
    """
    for layer in _layers(env):
        if part := _declared(layer) or ((thorough or _is_suspect(layer)) and _tried(layer)):
            message = (
                f"What the wrapper {type(layer).__name__} makes of {part} depends on earlier episodes. A new env "
                "starts without those, so an evaluation or a resumed run that uses it as it is meets other values."
            )
            return layer, Finding("running-statistics", message)
    return None


def refuse_own_normalisers(env: Any) -> None:
    """Unlike Gymnasium's, a user's own cannot be switched off, since nothing says what else it does."""
    for layer in _layers(env):
        if _is_suspect(layer) and (part := _tried(layer)) and _normalises(layer, part):
            raise ConfigError(
                f"The wrapper {type(layer).__name__} normalises {part} by statistics that it gathers across episodes, "
                "which no checkpoint, evaluation or export would have. Remove it: Upswing normalises observations "
                "and returns itself, and saves those statistics with the policy."
            )


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper | VectorWrapper | SyncVectorEnv):
        yield env
        env = env.envs[0] if isinstance(env, SyncVectorEnv) else env.env


def _declared(layer: Any) -> str | None:
    """Gymnasium's own normalisers, single or vector, unless they have been frozen or switched off."""
    if vars(layer).get("_update_running_mean") and not any(isinstance(own, Unit) for own in vars(layer).values()):
        return "observations" if hasattr(layer, "obs_rms") else "rewards"
    return None


def _is_suspect(layer: Any) -> bool:
    """A wrapper with a `step` of its own may do anything there, so it is run only if it holds arrays."""
    hooks = gymnasium.ObservationWrapper.step, gymnasium.RewardWrapper.step
    kinds = (np.ndarray, numbers.Real) if type(layer).step in hooks else np.ndarray
    own = [value for name, value in vars(layer).items() if name != "env" and not isinstance(value, gymnasium.Space)]
    inner = [value for holder in own for value in getattr(holder, "__dict__", {}).values()]
    return any(isinstance(value, kinds) for value in own + inner)


def _tried(layer: Any) -> str | None:
    """Show three copies one episode after different pasts. The first two share theirs, which rules out noise."""
    if not isinstance(layer, gymnasium.Wrapper) or type(layer).__module__.startswith("gymnasium."):
        return None
    try:
        first, twin, other = (_after(layer, past) for past in (1, 1, 2))
    except Exception:
        return None  # It needs more of its env than a stand-in has.
    for part in first:
        if data_equivalence(first[part], twin[part]) and not data_equivalence(first[part], other[part]):
            return part
    return None


def _normalises(layer: Any, part: str) -> bool:
    """Whether its output settles at much the same size when its input is far larger, or far from 0."""
    try:
        usual, *others = (_settled(layer, *change)[part] for change in ((1, 0), (FAR, 0), (1, FAR)))
    except Exception:
        return False
    return bool(min(others) < usual * FAR**0.5)


def _settled(layer: Any, scale: float, shift: float) -> dict[str, float]:
    clone = copy.deepcopy(layer, {id(layer.env): _Gaussian(layer.env, scale, shift)})
    actions = _seeded(layer.action_space, 0)
    clone.reset(seed=0)
    obs, rewards, *_ = zip(*[clone.step(actions.sample()) for _ in range(SETTLING)][-STEPS:], strict=True)
    return {"observations": _largest(obs), "rewards": _largest(rewards)}


def _largest(values: Any) -> float:
    if isinstance(values, dict | tuple):
        return max(map(_largest, values.values() if isinstance(values, dict) else values))
    return float(np.abs(values).max())


def _after(layer: Any, past: int) -> dict[str, Any]:
    stand_in = _StandIn(layer.env)
    clone, actions = copy.deepcopy(layer, {id(layer.env): stand_in}), _seeded(layer.action_space, 0)
    for seed in (past, 0):
        obs, reward = [copy.deepcopy(clone.reset(seed=seed)[0])], []
        for _ in range(STEPS):
            seen, paid, *_ = clone.step(actions.sample())
            obs.append(copy.deepcopy(seen))
            reward.append(float(paid))
    return {"observations": obs, "rewards": reward}


class _StandIn(gymnasium.Env[Any, Any]):
    """Gives random observations and rewards that depend on nothing but the seed."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._draws = _seeded(self.observation_space, seed)
        return self._draws.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._draws.sample(), self.np_random.normal(), False, False, {}


class _Gaussian(_StandIn):
    """Every real number that it gives has a normal distribution."""

    def __init__(self, env: gymnasium.Env[Any, Any], scale: float, shift: float) -> None:
        super().__init__(env)
        self._scale, self._shift = scale, shift

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._redrawn(super().reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._redrawn(self._draws.sample()), self.np_random.normal(self._shift, self._scale), False, False, {}

    def _redrawn(self, obs: Any) -> Any:
        if isinstance(obs, dict):
            return {key: self._redrawn(part) for key, part in obs.items()}
        is_real = isinstance(obs, np.ndarray) and obs.dtype.kind == "f"
        return self.np_random.normal(self._shift, self._scale, obs.shape).astype(obs.dtype) if is_real else obs


def _seeded(space: gymnasium.Space[Any], seed: int | None) -> gymnasium.Space[Any]:
    space = copy.deepcopy(space)
    space.seed(seed)
    return space
