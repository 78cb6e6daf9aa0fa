"""The loops that call a task's own functions on each env of a batch. They are all that is compiled for a new task."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from upswing.base.errors import EnvError
from upswing.kernels.compile import Array, Kernel
from upswing.kernels.stepping import CUT, FAILED, OVER

Function = Callable[..., Any]


def _compiled(function: Function) -> Kernel:
    """Unlike other kernels, a task may allocate."""
    function = getattr(function, "py_func", function)  # It may be under @numba.njit already.
    if not isinstance(function, FunctionType):
        raise EnvError(f"A task takes plain functions, not a {type(function).__name__}. Bind values with a closure.")
    return Kernel(function, _nrt=True)


@functools.cache
def for_agents(plain_step: Function, plain_reset: Function) -> tuple[Kernel, Kernel]:
    step, reset = _compiled(plain_step), _compiled(plain_reset)

    def step_all(
        states: Array, action: Array, obs: Array, reward: Array, present: Array, left: Array, rng: Any, outcome: Array
    ) -> None:
        for b in range(len(states)):
            try:
                reward[b, 0], outcome[b, OVER] = step(states[b], action[b, 0], obs[b, 0], rng)
            except Exception:
                outcome[b, FAILED] = True

    def reset_ended(ended: Array, states: Array, obs: Array, present: Array, rng: Any, outcome: Array) -> None:
        for b in range(len(states)):
            if ended[b]:
                present[b, 0] = True
                try:
                    reset(states[b], obs[b, 0], rng)
                except Exception:
                    outcome[b, FAILED] = True

    return _compiled(step_all), _compiled(reset_ended)


@functools.cache
def for_teams(plain_step: Function, plain_reset: Function) -> tuple[Kernel, Kernel]:
    step, reset = _compiled(plain_step), _compiled(plain_reset)

    def step_all(
        states: Array, action: Array, obs: Array, reward: Array, present: Array, left: Array, rng: Any, outcome: Array
    ) -> None:
        for b in range(len(states)):
            try:
                ends = step(states[b], action[b], obs[b], reward[b], present[b], left[b], rng)
                outcome[b, OVER], outcome[b, CUT] = ends
            except Exception:
                outcome[b, FAILED] = True

    def reset_ended(ended: Array, states: Array, obs: Array, present: Array, rng: Any, outcome: Array) -> None:
        for b in range(len(states)):
            if ended[b]:
                try:
                    reset(states[b], obs[b], present[b], rng)
                except Exception:
                    outcome[b, FAILED] = True

    return _compiled(step_all), _compiled(reset_ended)


@functools.cache
def for_positions(plain_locate: Function) -> Kernel:
    locate = _compiled(plain_locate)

    def locate_all(states: Array, position: Array) -> None:
        for b in range(len(states)):
            locate(states[b], position[b])

    return _compiled(locate_all)
