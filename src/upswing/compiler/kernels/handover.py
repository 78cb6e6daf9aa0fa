"""Hands a job from one thread to another in well under a microsecond, with no lock and no Python.

The two share a `post`, an int64 array. The owner offers a job, does its own part, and collects. If the helper has
not taken the job by then, the owner takes it back, so a helper that is asleep or absent holds nothing up.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from upswing.compiler.kernels.jit import Array, inline, kernel
from upswing.compiler.program import invoke

STATE, ENTRY, WORDS, STEP, CROWDED, SERVED = range(6)
POST_SIZE = 32  # Long enough that two posts never share a cache line.
EMPTY, OFFERED, TAKEN = range(3)
PATIENCE = 4_000_000  # Nanoseconds that a helper waits for another job.
# A helper may be off its core for a quarter of the time, and this many nanoseconds more, before the core is crowded.
STALL = 2_000_000

_yield_core = types.ExternalFunction("sched_yield", types.int32())


@intrinsic
def _move(_: Any, post: Any, old: Any, new: Any) -> Any:
    """Atomically change the state from `old` to `new`, if it is `old`. Every write before it is seen with it."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        state = context.make_array(post)(context, builder, given[0]).data
        return builder.extract_value(builder.cmpxchg(state, given[1], given[2], "seq_cst"), 1)

    return types.boolean(post, types.int64, types.int64), build


@intrinsic
def _nanoseconds(_: Any, clock: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        time = cgutils.alloca_once(builder, cgutils.intp_t, size=2)
        kind = cgutils.ir.FunctionType(cgutils.int32_t, [cgutils.int32_t, time.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "clock_gettime"), [given[0], time])
        seconds, rest = (builder.load(builder.gep(time, [cgutils.intp_t(i)])) for i in range(2))
        return builder.add(builder.mul(seconds, cgutils.intp_t(10**9)), rest)

    return types.int64(types.int32), build


@inline
def _do(post: Array) -> None:
    invoke(post[ENTRY], post[WORDS], post[STEP])
    _move(post, TAKEN, EMPTY)


@kernel
def offer(post: Array, job: Array, step: Array) -> None:
    """`job` is one call, as `Program.as_call` gives it, to be made at `step[0]`."""
    post[ENTRY], post[WORDS], post[STEP] = job[0], np.int64(job.ctypes.data) + 16, step[0]
    _move(post, EMPTY, OFFERED)


@kernel
def collect(post: Array) -> None:
    """Return when the job is done, by either thread."""
    if _move(post, OFFERED, TAKEN):
        _do(post)
    while not _move(post, EMPTY, EMPTY):
        _yield_core()


@kernel
def serve(post: Array, wall_clock: int, thread_clock: int) -> None:
    """Do jobs until none comes for a while, or until the core proves to be `CROWDED`."""
    now = last_job = _nanoseconds(wall_clock)
    on_core, missed = _nanoseconds(thread_clock), 0
    while now - last_job < PATIENCE and missed <= STALL:
        if _move(post, OFFERED, TAKEN):
            post[SERVED] += 1
            _do(post)
            last_job = _nanoseconds(wall_clock)
        else:
            _yield_core()
        then, now, before, on_core = now, _nanoseconds(wall_clock), on_core, _nanoseconds(thread_clock)
        missed = max(0, missed + 3 * (now - then) // 4 - (on_core - before))
    post[CROWDED] = missed > STALL
