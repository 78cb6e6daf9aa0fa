"""Wrappers that keep running statistics, which no checkpoint holds and every new env starts without.

A stock normaliser is switched off where it stands, and the policy does its work: the policy's statistics are saved with
it, frozen in an agent and part of an export. So a policy always takes, and a return is always in, the env's own units.
A user's own is found by running copies of it on stand-in envs.
"""

import copy
import gc
import numbers
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from upswing.base.errors import ConfigError, EnvError
from upswing.base.findings import Finding
from upswing.envs.stable_baselines import StableBaselinesEnv

OBSERVATIONS, REWARDS = "observations", "rewards"
STATISTICS = {OBSERVATIONS: "obs_rms", REWARDS: "return_rms"}  # Where Gymnasium's wrappers keep them.
HOOKS = {OBSERVATIONS: ("observation", "observations"), REWARDS: ("reward", "rewards")}  # In single and vector ones.
SMALL, FACTOR = (-0.75, 0.5), 4096  # Values that a normaliser might give, and how much larger raw ones might be.
FIRST_OUTPUT = 0.0101  # The most that a new NormalizeObservation gives for its first observation.
STEPS, SETTLING = 8, 200  # Steps of a made-up episode, and those that statistics get to settle.
FAR = 1000.0  # How much larger, or how far from 0, made-up values are.


class IdentityStatistics:
    """Statistics by which scaling changes nothing."""

    def __init__(self, epsilon: float) -> None:
        self.mean, self.var, self.count = 0.0, 1.0 - epsilon, 0

    def update(self, values: Any) -> None:
        pass


def switch_off_normalisers(env: Any) -> set[str]:
    """Switch off the normalisers in `env`, and say what they normalised. A frozen one is a fixed function, and stays.

    A second call changes nothing more, and says the same.
    """
    if isinstance(env, SyncVectorEnv):
        return {part for each in env.envs for part in switch_off_normalisers(each)}
    if isinstance(env, AsyncVectorEnv):
        return _switch_off_in_subprocesses(env)
    if isinstance(env, StableBaselinesEnv):
        return _switch_off_in_stable_baselines(env.venv)
    if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
        return set()
    beneath = switch_off_normalisers(env.env)
    for part, name in STATISTICS.items():
        own = vars(env)
        if name in own and (own.get("_update_running_mean") or isinstance(own[name], IdentityStatistics)):
            own[name] = IdentityStatistics(own["epsilon"])
            return beneath | {part}
    for part in beneath:
        _bypass_clipping(env, part)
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


def running_statistics(env: Any, *, thorough: bool = False) -> tuple[Any, Finding] | None:
    """The outermost wrapper whose output depends on earlier episodes, and what to say. `env` is left untouched.

    Copies of a user's wrapper are tried on made-up episodes. Unless `thorough`, only those that look the part.
    """
    for layer in wrappers_of(env):
        part = _stock_normalised_part(layer)
        if not part and (thorough or _is_suspect(layer)):
            part = _part_with_memory(layer)
        if part:
            message = (
                f"What the wrapper {type(layer).__name__} makes of {part} depends on earlier episodes. A new env "
                "starts without those, so an evaluation or a resumed run that uses it as it is meets other values."
            )
            return layer, Finding("running-statistics", message)
    return None


def refuse_own_normalisers(env: Any) -> None:
    """Unlike Gymnasium's, a user's own cannot be switched off, since nothing says what else it does."""
    for layer in wrappers_of(env):
        if _is_suspect(layer) and (part := _part_with_memory(layer)) and _normalises(layer, part):
            raise ConfigError(
                f"The wrapper {type(layer).__name__} normalises {part} by statistics that it gathers across episodes, "
                "which no checkpoint, evaluation or export would have. Remove it: Upswing normalises observations "
                "and returns itself, and saves those statistics with the policy."
            )


def _bypass_clipping(layer: Any, part: str) -> None:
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
    clone = _copy_around(layer, _ConstantEnv(layer.env, value))
    clone.reset()
    obs, reward, *_ = clone.step(copy.deepcopy(layer.action_space).sample())
    return np.asarray(obs if part == OBSERVATIONS else reward, np.float64)


def _switch_off_in_subprocesses(env: AsyncVectorEnv) -> set[str]:
    """Only an attribute can be set there, and only in the outermost wrapper that has it. One more env shows which."""
    if not any(any(env.call("has_wrapper_attr", name)) for name in STATISTICS.values()):
        return set()
    with closing(env.env_fns[0]()) as sample:
        parts, layer, changes, outer = switch_off_normalisers(sample), sample, {}, list[Any]()
        while isinstance(layer, gymnasium.Wrapper):
            for name, value in vars(layer).items():
                if isinstance(value, IdentityStatistics) or value is _unchanged:
                    if any(hasattr(each, name) for each in outer):
                        raise _out_of_reach(env)
                    changes[name] = value
            layer, outer = layer.env, [*outer, layer]
    for name, value in changes.items():
        env.set_attr(name, value)
    return parts


def _switch_off_in_stable_baselines(venv: Any) -> set[str]:
    if not hasattr(type(venv), "getattr_recursive"):  # No wrapper, but the envs themselves.
        if hasattr(venv, "envs"):
            return {part for each in venv.envs for part in switch_off_normalisers(each)}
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
    return switched_off | _switch_off_in_stable_baselines(venv.venv)


def _out_of_reach(env: Any) -> ConfigError:
    return ConfigError(
        f"The envs in this {type(env).__name__} normalise by statistics that stay in its subprocesses, where no "
        "checkpoint reaches them. Give the callable that makes one env, with vector='pool'."
    )


def wrappers_of(env: Any) -> Iterator[Any]:
    """The wrappers of `env`, from the outside in."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper | SyncVectorEnv):
        yield env
        env = env.envs[0] if isinstance(env, SyncVectorEnv) else env.env


def _stock_normalised_part(layer: Any) -> str | None:
    """Gymnasium's own normalisers, single or vector, unless they have been frozen or switched off."""
    is_off = any(isinstance(own, IdentityStatistics) for own in vars(layer).values())
    if vars(layer).get("_update_running_mean") and not is_off:
        return OBSERVATIONS if hasattr(layer, "obs_rms") else REWARDS
    return None


def _is_suspect(layer: Any) -> bool:
    """A wrapper with a `step` of its own may do anything there, so it is run only if it holds arrays."""
    hooks = gymnasium.ObservationWrapper.step, gymnasium.RewardWrapper.step
    kinds = (np.ndarray, numbers.Real) if type(layer).step in hooks else np.ndarray
    own = [value for name, value in vars(layer).items() if name != "env" and not isinstance(value, gymnasium.Space)]
    inner = [value for holder in own for value in getattr(holder, "__dict__", {}).values()]
    return any(isinstance(value, kinds) for value in own + inner)


def _part_with_memory(layer: Any) -> str | None:
    """Show three copies one episode after different pasts. The first two share theirs, which rules out noise."""
    if not isinstance(layer, gymnasium.Wrapper) or type(layer).__module__.startswith("gymnasium."):
        return None
    try:
        first, twin, other = (_episode_after(layer, past) for past in (1, 1, 2))
    except Exception:
        return None  # It needs more of its env than a stand-in has.
    for part in first:
        if data_equivalence(first[part], twin[part]) and not data_equivalence(first[part], other[part]):
            return part
    return None


def _normalises(layer: Any, part: str) -> bool:
    """Whether its output settles at much the same size when its input is far larger, or far from 0."""
    try:
        usual, *others = (_settled_sizes(layer, *change)[part] for change in ((1, 0), (FAR, 0), (1, FAR)))
    except Exception:
        return False
    return bool(min(others) < usual * FAR**0.5)


def _settled_sizes(layer: Any, scale: float, shift: float) -> dict[str, float]:
    clone = _copy_around(layer, _GaussianEnv(layer.env, scale, shift))
    actions = _seeded(layer.action_space, 0)
    clone.reset(seed=0)
    obs, rewards, *_ = zip(*[clone.step(actions.sample()) for _ in range(SETTLING)][-STEPS:], strict=True)
    return {OBSERVATIONS: _largest(obs), REWARDS: _largest(rewards)}


def _largest(values: Any) -> float:
    if isinstance(values, dict | tuple):
        return max(map(_largest, values.values() if isinstance(values, dict) else values))
    return float(np.abs(values).max())


def _episode_after(layer: Any, past: int) -> dict[str, Any]:
    clone, actions = _copy_around(layer, _RandomEnv(layer.env)), _seeded(layer.action_space, 0)
    for seed in (past, 0):
        obs, reward = [copy.deepcopy(clone.reset(seed=seed)[0])], []
        for _ in range(STEPS):
            seen, paid, *_ = clone.step(actions.sample())
            obs.append(copy.deepcopy(seen))
            reward.append(float(paid))
    return {OBSERVATIONS: obs, REWARDS: reward}


class _ConstantEnv(gymnasium.Env[Any, Any]):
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


class _RandomEnv(gymnasium.Env[Any, Any]):
    """Gives random observations and rewards that depend on nothing but the seed."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._draws = _seeded(self.observation_space, seed)
        return self._draws.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._draws.sample(), self.np_random.normal(), False, False, {}


class _GaussianEnv(_RandomEnv):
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


def _copy_around(layer: Any, stand_in: gymnasium.Env[Any, Any]) -> Any:
    """A copy of the wrapper `layer`, with `stand_in` in place of all that is beneath it."""
    return copy.deepcopy(layer, {id(layer.env): stand_in})
