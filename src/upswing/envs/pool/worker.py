"""What runs in each subprocess: an ordinary adapter over its group of envs, and a loop that takes commands."""

import ctypes
import faulthandler
import marshal
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Semaphore
from typing import Any, NamedTuple

import numpy as np

from upswing.base.errors import ConfigError, EnvError
from upswing.envs.protocol import Envs
from upswing.envs.rollout import Rollout
from upswing.envs.variables import adopt

RESET, CLOSE, ADOPT, SET = -1, -2, -3, -4  # Any other command is the number of the step to take.
GRACE = 3.0  # Seconds that envs get to close.
SPIN, LONGEST_REST = 3e-4, 256


class Command(ctypes.Structure):
    """What every process is to do next, in shared memory."""

    _fields_ = (("step", ctypes.c_int64), ("seed", ctypes.c_uint64))


class Job(NamedTuple):
    """`make(n)` gives a batch of n envs, and `part(envs)` their share of the rollout."""

    make: Callable[[int], Envs]
    part: Callable[[range], Rollout]
    command: Command
    spins: bool


def serve(job: Job, envs: range, go: Semaphore, replies: Connection) -> None:
    """Carry out the command each time that `go` is released, and reply: as a rule with no bytes, or else a dict."""
    _set_up(job.command, go, replies)
    batch = None
    try:
        rollout, command, told_of_masks = job.part(envs), job.command, False
        spinner = Spinner(go.acquire, job.spins)
        go.acquire()
        while (t := command.step) != CLOSE:
            began, news = time.perf_counter(), dict[str, Any]()
            if t == ADOPT:
                adopt(replies.recv())
            elif t == SET and batch:
                try:
                    batch.set_attributes(replies.recv())
                except ConfigError as error:
                    news["refused"] = str(error)
            elif t == RESET:
                _seed_globals(command.seed + envs.start)
                batch = batch or job.make(len(envs))
                batch.reset(rollout, command.seed + envs.start)
            elif batch:
                batch.step(rollout, t)
            news |= hand_over(rollout, t)
            if rollout.masked != told_of_masks:
                news["masked"] = told_of_masks = rollout.masked
            replies.send_bytes(marshal.dumps(news) if news else b"")
            if t + 1 < rollout.steps:
                spinner.wait(time.perf_counter() - began)
            else:  # After a rollout's last step, the learner needs the cores.
                go.acquire()
    except BaseException as error:
        if (trainer := multiprocessing.parent_process()) and trainer.is_alive():
            replies.send_bytes(marshal.dumps({"error": str(error), "traceback": _traceback(error)}))
    finally:
        if batch:
            batch.close()


def hand_over(part: Rollout, t: int) -> dict[str, Any]:
    """A group's measures, once its rollout is complete. They are not in shared memory, since new names may come."""
    measures = part.measures
    if not (measures.columns and t in (RESET, part.steps - 1)):
        return {}
    packed = list(measures.columns), measures.values.shape, measures.values.tobytes(), measures.given.tobytes()
    measures.clear()
    return {} if t == RESET else {"measures": packed}


def take_over(news: dict[str, Any], rollout: Rollout, first: int) -> None:
    if "measures" in news:
        names, shape, values, given = news["measures"]
        arrays = {"values": np.ndarray(shape, np.float64, values), "given": np.ndarray(shape, np.bool_, given)}
        rollout.measures.store({"names": names, **arrays}, first)


class Spinner:
    """Waits without sleeping while signals come quickly, since waking a core takes as long as a quick env's step.

    A spin that is slow to pay means a large policy or a busy machine, so ever more waits sleep before the next try.
    `take(block)` says whether the signal has come.
    """

    def __init__(self, take: Callable[[bool], Any], spins: bool) -> None:
        self._take, self._spins, self._rest, self._resting = take, spins, 0, 0

    def wait(self, worked: float) -> None:
        """The other processes may well need as many seconds again as this one has just `worked`."""
        take, clock = self._take, time.perf_counter
        if self._resting or not self._spins:
            self._resting = max(0, self._resting - 1)
            take(True)
            return
        deadline = clock() + SPIN + worked
        while not (has_come := take(False)) and clock() < deadline:
            os.sched_yield()  # The process that is awaited may have no core of its own.
        if clock() < deadline:
            self._rest //= 2
        else:
            self._resting, self._rest = self._rest, min(2 * self._rest + 1, LONGEST_REST)
        if not has_come:
            take(True)


def _set_up(command: Command, go: Semaphore, replies: Connection) -> None:
    # Ctrl-C reaches every process of a terminal, and the trainer needs its envs to finish the update.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(2, all_threads=False)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # A forked copy of its thread pool would hang.
    if hasattr(os, "register_at_fork"):
        # The trainer learns of a death when the pipe closes, so an env's own children must not hold it open.
        os.register_at_fork(after_in_child=replies.close)
    threading.Thread(target=_end_with_trainer, args=(command, go, os.getppid()), daemon=True).start()


def _end_with_trainer(command: Command, go: Semaphore, parent: int) -> None:
    trainer: Any = multiprocessing.parent_process()
    # Whatever else the trainer has forked keeps it looking alive, so a change of parent counts too.
    while trainer.is_alive() and os.getppid() == parent:
        trainer.join(0.25)
    command.step = CLOSE
    go.release()
    time.sleep(GRACE / 3)
    os._exit(1)


def _seed_globals(seed: int) -> None:
    """Forked processes start with the same global generators, so envs that draw from those would all play alike."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _traceback(error: BaseException) -> str | None:
    """None for an error of ours, which says all that there is to say."""
    return None if isinstance(error, EnvError) else "".join(traceback.format_exception(error))
