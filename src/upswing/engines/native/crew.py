"""Threads that run programs side by side, and stand back when their cores are wanted elsewhere."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from upswing.kernels import handover
from upswing.kernels.program import PerStep, Program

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
        self._rest, self._back_at = SHORTEST_REST, 0.0

    def wake(self) -> None:
        if time.monotonic() >= self._back_at:
            self._back_at = math.inf
            with suppress(RuntimeError):  # No thread can start, as after the main one has ended. The owner copes.
                self._thread.submit(self._work)

    def _work(self) -> None:
        began = time.monotonic()
        self._serve.run()
        ended, crowded = time.monotonic(), self.post[handover.CROWDED]
        self._rest = min(2 * self._rest, LONGEST_REST) if crowded and ended - began < CALM else SHORTEST_REST
        self._back_at = ended + self._rest if crowded else ended


class Crew:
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

    def wake(self, parts: int) -> None:
        """Call it before running a program of so many parts."""
        for helper in self._helpers[: parts - 1]:
            helper.wake()
