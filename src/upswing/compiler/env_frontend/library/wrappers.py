"""The few things that Gymnasium's wrappers do which cannot be compiled as they are written."""

import time
from typing import Any

from gymnasium import wrappers

from upswing.compiler.env_frontend.ir import Local, code, literal, unsupported
from upswing.compiler.env_frontend.rules import rule, written_as
from upswing.compiler.env_frontend.values import Number, Value
from upswing.compiler.env_frontend.walk import walk


@written_as(wrappers.PassiveEnvChecker.step)
def _step_unchecked(self: Any, action: Any) -> Any:
    """The checker only warns, about an env's first steps."""
    return self.env.step(action)


written_as(wrappers.PassiveEnvChecker.reset)(lambda self, **arguments: self.env.reset(**arguments))


@rule(time.perf_counter)
def _clock() -> Value:
    """A step may be played again and must then come out the same, so only what just reports the time may read it."""
    if walk.frames[-1].function.__module__ != wrappers.RecordEpisodeStatistics.__module__:
        unsupported("a call of time.perf_counter")
    now = Local(count=2).address
    code.call("i32", "clock_gettime", literal("i32", _monotonic_clock()), now)
    seconds, rest = (code.convert("sitofp", code.load(now + offset), "double") for offset in (0, 8))
    return Number(code.binary("fadd", seconds, code.binary("fmul", rest, literal("double", 1e-9))), float)


def _monotonic_clock() -> int:
    """The one that `perf_counter` reads, on macOS or else on Linux."""
    return int(getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC))
