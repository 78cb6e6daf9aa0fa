"""Two tasks that only memory can solve. Both end by termination."""

from typing import Any

from gymnasium.spaces import Discrete
from numpy.random import Generator

from upswing.base.settings import checked
from upswing.envs.tasks.rules import Array
from upswing.envs.tasks.task import Task

AGE, LENGTH, BITS = range(3)


def repeat_after_me(delay: int = 2, steps: int = 99, render_mode: str | None = None) -> Any:
    """A random bit each step: +1 for naming the one shown `delay` steps ago, else -1. Earlier bits were 0."""
    delay, steps = checked("delay", delay, int, at_least=0), checked("steps", steps, int, at_least=1)
    state = [0, steps, *[0] * (delay + 1)]
    return Task(Discrete(2), Discrete(2), state, _reset_after_me, _step_after_me).env(render_mode)


def _reset_after_me(state: Array, obs: Array, rng: Generator) -> None:
    state[AGE] = 0
    for i in range(BITS, len(state)):
        state[i] = 0
    obs[0] = state[BITS] = rng.random() < 0.5


def _step_after_me(state: Array, action: Array, obs: Array, rng: Generator) -> tuple[float, bool]:
    reward = 1.0 if action[0] == state[-1] else -1.0
    for i in range(len(state) - 1, BITS, -1):
        state[i] = state[i - 1]
    obs[0] = state[BITS] = rng.random() < 0.5
    state[AGE] += 1
    return reward, state[AGE] == state[LENGTH]


def repeat_initial_obs(steps: int = 100, render_mode: str | None = None) -> Any:
    """One random bit, then zeros: +1 on each step for naming that bit, else -1."""
    steps = checked("steps", steps, int, at_least=1)
    return Task(Discrete(2), Discrete(2), [0, steps, 0], _reset_initial, _step_initial).env(render_mode)


def _reset_initial(state: Array, obs: Array, rng: Generator) -> None:
    state[AGE] = 0
    obs[0] = state[BITS] = rng.random() < 0.5


def _step_initial(state: Array, action: Array, obs: Array, rng: Generator) -> tuple[float, bool]:
    state[AGE] += 1
    return 1.0 if action[0] == state[BITS] else -1.0, state[AGE] == state[LENGTH]
