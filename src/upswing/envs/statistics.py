"""Finds a wrapper that keeps running statistics. They are in no checkpoint, and every new env starts without them."""

import copy
import numbers
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from upswing.base.findings import Finding
from upswing.envs.normalisers import Unit

STEPS = 8


def running_statistics(env: Any, *, thorough: bool = False) -> tuple[Any, Finding] | None:
    """The outermost wrapper whose output depends on earlier episodes, and what to say. `env` is left untouched.

    Copies of a user's wrapper are tried on made-up episodes. Unless `thorough`, only those that look the part.
    """
    for layer in _layers(env):
        if part := _declared(layer) or ((thorough or _is_suspect(layer)) and _tried(layer)):
            effect = (
                "Evaluation, a resumed run and a loaded agent meet fresh ones, and may score far lower"
                if part == "observations"
                else "Returns are reported in its drifting units, which a new env does not share"
            )
            message = (
                f"The wrapper {type(layer).__name__} scales {part} by statistics that it gathers across episodes, and "
                f"no checkpoint holds them. {effect}. Remove it: Upswing normalises observations and returns "
                "itself, and saves those statistics with the policy."
            )
            return layer, Finding("running-statistics", message)
    return None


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


def _seeded(space: gymnasium.Space[Any], seed: int | None) -> gymnasium.Space[Any]:
    space = copy.deepcopy(space)
    space.seed(seed)
    return space
