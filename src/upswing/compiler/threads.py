"""Threads that run programs side by side, and stand back when their cores are wanted elsewhere.

A job passes between threads in well under a microsecond, with no lock and no Python. The two share a `mailbox`, an
int64 array. The owner offers a job, does its own part, and collects. If the helper has not taken the job by then, the
owner takes it back, so a helper that is asleep or absent holds nothing up.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from upswing.compiler.kernels.jit import Array, cgutils, inline, intrinsic, kernel, types
from upswing.compiler.program import PerStep, Program, invoke

CAN_HELP = hasattr(time, "CLOCK_THREAD_CPUTIME_ID")  # Where POSIX's clocks are missing, one thread does every part.
SHORTEST_REST, LONGEST_REST = 0.001, 1.0  # In seconds.
CALM = 0.03  # A core that was free for this many seconds was crowded only in passing.

STATE, ENTRY, WORDS, STEP, CROWDED, SERVED = range(6)
MAILBOX_SIZE = 32  # Long enough that two mailboxes never share a cache line.
EMPTY, OFFERED, TAKEN = range(3)
PATIENCE = 4_000_000  # Nanoseconds that a helper waits for another job.
# A helper may be off its core for a quarter of the time, and this many nanoseconds more, before the core is crowded.
STALL = 2_000_000


class HelperThread:
    """A thread that spins while jobs keep coming. Waking a sleeping one would take as long as a job does."""

    def __init__(self) -> None:
        self.mailbox = np.zeros(MAILBOX_SIZE, np.int64)
        self._serve = Program()
        self._serve.add(serve, self.mailbox, time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID)
        self._thread = ThreadPoolExecutor(1, "upswing")
        self._rest, self._is_awake, self.is_wanted = SHORTEST_REST, False, False

    def wake(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            with suppress(RuntimeError):  # No thread can start, as after the main one has ended. The owner copes.
                self._thread.submit(self._work)

    def _work(self) -> None:
        """It stays for as long as the program runs, since nobody can wake it meanwhile."""
        while True:
            began = time.monotonic()
            self._serve.run()
            ended, crowded = time.monotonic(), self.mailbox[CROWDED]
            self._rest = min(2 * self._rest, LONGEST_REST) if crowded and ended - began < CALM else SHORTEST_REST
            if crowded:
                time.sleep(self._rest)
            if not self.is_wanted:
                break
        self._is_awake = False


class ThreadPool:
    """Each part of the work has its own buffers, so results never depend on which thread got to it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._helpers = [HelperThread() for _ in range(size - 1 if CAN_HELP else 0)]

    def side_by_side(self, parts: Sequence[Program], steps: int | None = None) -> Program:
        """A program that runs all of `parts`: the first ones on helpers, and the last itself.

        If the parts depend on the step, give the number of `steps`.
        """
        step = PerStep(np.arange(steps)[:, None]) if steps else np.zeros(1, np.int64)
        program, mailboxes = Program(), [helper.mailbox for helper in self._helpers[: len(parts) - 1]]
        for mailbox, part in zip(mailboxes, parts, strict=False):
            program.add(offer, mailbox, program.as_call(part, steps), step)
        for part in parts[len(mailboxes) :]:
            program.extend(part)
        for mailbox in mailboxes:
            program.add(collect, mailbox)
        return program

    def run(self, program: Program, parts: int, start: int = 0, stop: int = 1) -> None:
        """Run these steps of a program that has up to so many parts side by side."""
        helpers = self._helpers[: parts - 1]
        try:
            for helper in helpers:
                helper.is_wanted = True
                helper.wake()
            program.run(start, stop)
        finally:
            for helper in helpers:
                helper.is_wanted = False


@intrinsic
def _compare_and_swap(_: Any, mailbox: Any, old: Any, new: Any) -> Any:
    """Atomically change the state from `old` to `new`, if it is `old`. Every write before it is seen with it."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        state = context.make_array(mailbox)(context, builder, given[0]).data
        return builder.extract_value(builder.cmpxchg(state, given[1], given[2], "seq_cst"), 1)

    return types.boolean(mailbox, types.int64, types.int64), build


@intrinsic
def _nanoseconds(_: Any, clock: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        time = cgutils.alloca_once(builder, cgutils.intp_t, size=2)
        kind = cgutils.ir.FunctionType(cgutils.int32_t, [cgutils.int32_t, time.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "clock_gettime"), [given[0], time])
        seconds, rest = (builder.load(builder.gep(time, [cgutils.intp_t(i)])) for i in range(2))
        return builder.add(builder.mul(seconds, cgutils.intp_t(10**9)), rest)

    return types.int64(types.int32), build


@intrinsic
def _yield_core(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kind = cgutils.ir.FunctionType(cgutils.int32_t, [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.int32(), build


@inline
def _run_job(mailbox: Array) -> None:
    invoke(mailbox[ENTRY], mailbox[WORDS], mailbox[STEP])
    _compare_and_swap(mailbox, TAKEN, EMPTY)


@kernel
def offer(mailbox: Array, job: Array, step: Array) -> None:
    """`job` is one call, as `Program.as_call` gives it, to be made at `step[0]`."""
    mailbox[ENTRY], mailbox[WORDS], mailbox[STEP] = job[0], np.int64(job.ctypes.data) + 16, step[0]
    _compare_and_swap(mailbox, EMPTY, OFFERED)


@kernel
def collect(mailbox: Array) -> None:
    """Return when the job is done, by either thread."""
    if _compare_and_swap(mailbox, OFFERED, TAKEN):
        _run_job(mailbox)
    while not _compare_and_swap(mailbox, EMPTY, EMPTY):
        _yield_core()


@kernel
def serve(mailbox: Array, wall_clock: int, thread_clock: int) -> None:
    """Do jobs until none comes for a while, or until the core proves to be `CROWDED`."""
    now = last_job = _nanoseconds(wall_clock)
    on_core, missed = _nanoseconds(thread_clock), 0
    while now - last_job < PATIENCE and missed <= STALL:
        if _compare_and_swap(mailbox, OFFERED, TAKEN):
            mailbox[SERVED] += 1
            _run_job(mailbox)
            last_job = _nanoseconds(wall_clock)
        else:
            _yield_core()
        then, now, before, on_core = now, _nanoseconds(wall_clock), on_core, _nanoseconds(thread_clock)
        missed = max(0, missed + 3 * (now - then) // 4 - (on_core - before))
    mailbox[CROWDED] = missed > STALL
