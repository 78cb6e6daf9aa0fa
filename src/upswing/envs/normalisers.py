"""Takes over from wrappers that normalise by running statistics, which no checkpoint could hold.

Such a wrapper is switched off where it stands, and the policy does its work: the policy's statistics are saved with it,
frozen in an agent and part of an export. So a policy always takes, and a return is always in, the env's own units.
"""

import copy
import gc
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from upswing.base.errors import ConfigError, EnvError
from upswing.envs.stable_baselines import StableBaselinesEnv

OBSERVATIONS, REWARDS = "observations", "rewards"
STATISTICS = {OBSERVATIONS: "obs_rms", REWARDS: "return_rms"}  # Where Gymnasium's wrappers keep them.
HOOKS = {OBSERVATIONS: ("observation", "observations"), REWARDS: ("reward", "rewards")}  # In single and vector ones.
SMALL, FACTOR = (-0.75, 0.5), 4096  # Values that a normaliser might give, and how much larger raw ones might be.
FIRST_OUTPUT = 0.0101  # The most that a new NormalizeObservation gives for its first observation.


class Unit:
    """Statistics by which scaling changes nothing."""

    def __init__(self, epsilon: float) -> None:
        self.mean, self.var, self.count = 0.0, 1.0 - epsilon, 0

    def update(self, values: Any) -> None:
        pass


def take_over(env: Any) -> set[str]:
    """Switch off the normalisers in `env`, and say what they normalised. A frozen one is a fixed function, and stays.

    A second call changes nothing more, and says the same.
    """
    if isinstance(env, SyncVectorEnv):
        return {part for each in env.envs for part in take_over(each)}
    if isinstance(env, AsyncVectorEnv):
        return _in_subprocesses(env)
    if isinstance(env, StableBaselinesEnv):
        return _in_stable_baselines(env.venv)
    if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
        return set()
    beneath = take_over(env.env)
    for part, name in STATISTICS.items():
        own = vars(env)
        if name in own and (own.get("_update_running_mean") or isinstance(own[name], Unit)):
            own[name] = Unit(own["epsilon"])
            return beneath | {part}
    for part in beneath:
        _let_through(env, part)
    return beneath


def require_raw(first_row: np.ndarray) -> None:
    """Refuse an episode's first numbers if they come from a new `NormalizeObservation`, in a loop of the user's own.

    Raw ones may be as small, so what decides is whether there is such a wrapper, which has seen just one observation.
    """
    if not first_row.size or np.abs(first_row).max() > FIRST_OUTPUT:
        return
    for each in gc.get_referrers(wrappers.NormalizeObservation):
        if type(each) is wrappers.NormalizeObservation and 1 < each.obs_rms.count < 2:
            raise EnvError(
                "This observation has been through a new NormalizeObservation, whose statistics are not those of "
                "training. The agent has those itself, and takes the env's own observations. Play in "
                "agent.make_env(make), where `make` is what you gave the trainer, or leave that wrapper out."
            )


def _let_through(layer: Any, part: str) -> None:
    """A wrapper above a normaliser was written for normalised values. As a rule it clips them, and so must go too."""
    if type(layer).__module__.startswith("gymnasium.") and not hasattr(getattr(layer, "wrapper", layer), "func"):
        return  # Gymnasium's others stack, count or record, whatever the scale.
    try:
        small, large = ([_output(layer, part, value * factor) for value in SMALL] for factor in (1, FACTOR))
    except Exception:
        return  # It needs more of its env than a stand-in has.
    if all(np.any((few != 0) & np.isclose(few * FACTOR, many)) for few, many in zip(small, large, strict=True)):
        return
    hook = next((name for name in HOOKS[part] if hasattr(layer, name)), None)
    is_clip = all(np.all(output == value) for output, value in zip(small, SMALL, strict=True))
    if not (hook and is_clip and layer.observation_space.shape == layer.env.observation_space.shape):
        raise ConfigError(
            f"The wrapper {type(layer).__name__} changes {part} that a wrapper beneath it has normalised. Upswing "
            f"normalises {part} in the policy, to keep the statistics with the run, so it would get raw ones. Put it "
            "beneath the normaliser, or leave that out."
        )
    setattr(layer, hook, _unchanged)


def _unchanged(value: Any) -> Any:
    return value


def _output(layer: Any, part: str, value: float) -> np.ndarray:
    """What a copy of `layer` makes of observations or rewards that are all `value`."""
    stand_in = _Constant(layer.env, value)
    clone = copy.deepcopy(layer, {id(layer.env): stand_in})
    clone.reset()
    obs, reward, *_ = clone.step(copy.deepcopy(layer.action_space).sample())
    return np.asarray(obs if part == OBSERVATIONS else reward, np.float64)


class _Constant(gymnasium.Env[Any, Any]):
    """Stands in for a single or a vector env."""

    def __init__(self, env: Any, value: float) -> None:
        self.observation_space, self.action_space, self._value = env.observation_space, env.action_space, value
        self.num_envs = getattr(env, "num_envs", ())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(space := self.observation_space, Box):
            return np.full(space.shape, self._value, np.float32), {}
        return copy.deepcopy(space).sample(), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        ended = np.zeros(self.num_envs, np.bool_)
        return self.reset()[0], np.full(self.num_envs, self._value), ended, ended, {}


def _in_subprocesses(env: AsyncVectorEnv) -> set[str]:
    """Only an attribute can be set there, and only in the outermost wrapper that has it. One more env shows which."""
    if not any(any(env.call("has_wrapper_attr", name)) for name in STATISTICS.values()):
        return set()
    with closing(env.env_fns[0]()) as sample:
        parts, layer, changes, outer = take_over(sample), sample, {}, list[Any]()
        while isinstance(layer, gymnasium.Wrapper):
            for name, value in vars(layer).items():
                if isinstance(value, Unit) or value is _unchanged:
                    if any(hasattr(each, name) for each in outer):
                        raise _out_of_reach(env)
                    changes[name] = value
            layer, outer = layer.env, [*outer, layer]
    for name, value in changes.items():
        env.set_attr(name, value)
    return parts


def _in_stable_baselines(venv: Any) -> set[str]:
    if not hasattr(type(venv), "getattr_recursive"):  # No wrapper, but the envs themselves.
        if hasattr(venv, "envs"):
            return {part for each in venv.envs for part in take_over(each)}
        if any(map(venv.has_attr, STATISTICS.values())):
            raise _out_of_reach(venv)
        return set()
    own = vars(venv)
    switched_off = own.setdefault("upswing_normalised", set()) if "norm_obs" in own else set()
    if own.get("norm_obs") and own["training"]:
        own["norm_obs"] = False
        switched_off.add(OBSERVATIONS)
    if own.get("norm_reward"):
        own["norm_reward"] = False
        switched_off.add(REWARDS)
    return switched_off | _in_stable_baselines(venv.venv)


def _out_of_reach(env: Any) -> ConfigError:
    return ConfigError(
        f"The envs in this {type(env).__name__} normalise by statistics that stay in its subprocesses, where no "
        "checkpoint reaches them. Give the callable that makes one env, with vector='pool'."
    )
