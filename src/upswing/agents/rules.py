"""A user's rule: a plain function from an observation to an action. It plays the env itself, so nothing is rounded."""

import itertools
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from typing import Any, Self

import gymnasium
import numpy as np

from upswing.agents.sources.protocol import Episode
from upswing.base.errors import ConfigError, EnvError
from upswing.base.imports import import_function
from upswing.envs.gym_api import reset_result, wrong_step_result
from upswing.envs.making import is_ready, make_env
from upswing.envs.measures import Place, note_info
from upswing.envs.preparation import Preparation
from upswing.nn.policy import Policy

Rule = Callable[[Any], Any]


class EndlessEpisodeError(EnvError):
    """An episode outlasted what an evaluation waits for."""

    @classmethod
    def after(cls, steps: int, advice: str = "") -> Self:
        return cls(
            f"An episode has not ended after {steps:,} steps. Give the env a time limit, "
            f"such as env_kwargs={{'max_episode_steps': 1000}}{advice}."
        )


def require_rule(rule: Any, taker: str) -> None:
    if not callable(rule) or isinstance(rule, type | Policy):
        raise ConfigError(
            f"{taker} takes an Agent, not a {type(rule).__name__}. Use trainer.agent() or load(run), or give a "
            "function from an observation to an action."
        )


def as_rule(given: Any) -> Rule:
    """From a function, or `module:function`."""
    rule: Rule = import_function(given, "init_from") if isinstance(given, str) else given
    if isinstance(rule, type | Policy):
        raise ConfigError(f"init_from takes a run folder, or a function from an observation to an action, not {rule}.")
    return rule


def env_for_rule(source: Any, arguments: Mapping[str, Any] | None, preparation: Preparation) -> gymnasium.Env[Any, Any]:
    env = make_env(source, arguments, preparation)
    if not isinstance(env, gymnasium.Env):
        raise EnvError(f"A rule plays a single Gymnasium env, not a {type(env).__name__}.")
    return env


def asked(rule: Rule, obs: Any) -> Any:
    try:
        action = rule(obs)
    except Exception as error:
        error.add_note(f"Raised by the rule, given the observation {obs!r:.300}.")
        raise
    if action is None:
        raise ConfigError(f"The rule returns None for the observation {obs!r:.200}. It must return an action.")
    return action


def taken(env: Any, action: Any) -> Any:
    try:
        result = env.step(action)
    except Exception as error:
        error.add_note(f"Raised by the env, given the action {action!r:.200}. Its space is {env.action_space}.")
        raise
    if not (isinstance(result, tuple) and len(result) == 5):
        raise wrong_step_result(result)
    return result


def episodes_of(
    rule: Rule,
    source: Any,
    arguments: Mapping[str, Any] | None,
    preparation: Preparation,
    *,
    size: int,
    seed: int,
    most_steps: int,
) -> Generator[Episode, None, None]:
    """Without end: one from each of `size` envs in turn, which are seeded as a `Collector`'s. Close it after use."""
    with ExitStack() as stack:
        envs = [env_for_rule(source, arguments, preparation) for _ in range(1 if is_ready(source) else size)]
        for env in () if is_ready(source) else envs:
            stack.callback(env.close)
        for number in itertools.count():
            env = envs[b := number % len(envs)]
            obs, _ = reset_result(env, seed=seed + b) if number < len(envs) else env.reset()
            yield Episode(b, *_played(rule, env, obs, most_steps))


class _Numbers(dict[str, float]):
    """A `Sink` for one info."""

    def put(self, place: Place, name: str, number: Any) -> None:
        self[name] = float(number)

    def put_entry(self, place: Place, name: str, k: int, count: int, number: Any) -> None:
        self[f"{name}/{k}"] = float(number)

    def put_array(self, place: Place, name: str, array: np.ndarray) -> None:
        self.update((f"{name}/{k}", float(number)) for k, number in enumerate(array.tolist()))


def _played(rule: Rule, env: Any, obs: Any, most_steps: int) -> tuple[float, int, dict[str, float], dict[str, float]]:
    total, sums = 0.0, dict[str, float]()
    for length in range(1, most_steps + 1):
        obs, reward, terminated, truncated, info = taken(env, asked(rule, obs))
        total += np.asarray(reward, np.float64).item()
        note_info(numbers := _Numbers(), (0, 0, 0), info)
        for name, number in numbers.items():
            sums[name] = sums.get(name, 0.0) + number
        if terminated or truncated:
            return total, length, dict(numbers), sums
    raise EndlessEpisodeError.after(most_steps)
