"""The few things that Gymnasium's wrappers do which cannot be compiled as they are written."""

import sys
import time
from functools import partial
from typing import Any

from gymnasium import wrappers

from upswing.compiler.env_frontend.emit.ir import Local, code, literal
from upswing.compiler.env_frontend.emit.rules import rule, written_as
from upswing.compiler.env_frontend.emit.values import Number, Value
from upswing.compiler.env_frontend.emit.walk import walk

TIMEKEEPERS = wrappers.RecordEpisodeStatistics.__module__, "stable_baselines3.common.monitor"


@written_as(wrappers.PassiveEnvChecker.step)
def _step_unchecked(self: Any, action: Any) -> Any:
    """The checker only warns, about an env's first steps."""
    return self.env.step(action)


written_as(wrappers.PassiveEnvChecker.reset)(lambda self, **arguments: self.env.reset(**arguments))


def _read_clock(name: str, clock: int) -> Value:
    """A step may be played again and must then come out the same, so only what just reports the time may read it."""
    code.guard(walk.frames[-1].function.__module__ in TIMEKEEPERS, f"a call of time.{name}")
    now = Local(count=2).address
    code.call("i32", "clock_gettime", literal("i32", clock), now)
    seconds, rest = (code.convert("sitofp", code.load(now + offset), "double") for offset in (0, 8))
    return Number(code.binary("fadd", seconds, code.binary("fmul", rest, literal("double", 1e-9))), float)


if sys.platform != "win32":
    rule(time.time)(partial(_read_clock, "time", time.CLOCK_REALTIME))
    rule(time.perf_counter)(
        partial(_read_clock, "perf_counter", getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC))
    )
