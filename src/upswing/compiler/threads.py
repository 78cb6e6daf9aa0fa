"""Threads that run programs side by side, and stand back when their cores are wanted elsewhere."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from upswing.compiler.kernels import handover
from upswing.compiler.program import PerStep, Program

CAN_HELP = hasattr(time, "CLOCK_THREAD_CPUTIME_ID")  # Where POSIX's clocks are missing, one thread does every part.
SHORTEST_REST, LONGEST_REST = 0.001, 1.0  # In seconds.
CALM = 0.03  # A core that was free for this many seconds was crowded only in passing.


class Helper:
    """A thread that spins while jobs keep coming. Waking a sleeping one would take as long as a job does."""

    def __init__(self) -> None:
        self.post = np.zeros(handover.POST_SIZE, np.int64)
        self._serve = Program()
        self._serve.add(handover.serve, self.post, time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID)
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
            ended, crowded = time.monotonic(), self.post[handover.CROWDED]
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
        self._helpers = [Helper() for _ in range(size - 1 if CAN_HELP else 0)]

    def side_by_side(self, parts: Sequence[Program], steps: int | None = None) -> Program:
        """A program that runs all of `parts`: the first ones on helpers, and the last itself.

        If the parts depend on the step, give the number of `steps`.
        """
        step = PerStep(np.arange(steps)[:, None]) if steps else np.zeros(1, np.int64)
        program, posts = Program(), [helper.post for helper in self._helpers[: len(parts) - 1]]
        for post, part in zip(posts, parts, strict=False):
            program.add(handover.offer, post, program.as_call(part, steps), step)
        for part in parts[len(posts) :]:
            program.extend(part)
        for post in posts:
            program.add(handover.collect, post)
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
