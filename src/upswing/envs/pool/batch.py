"""The trainer's side: a batch whose envs are shared out among subprocesses."""

import copy
import ctypes
import functools
import marshal
import multiprocessing
import os
import pickle
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawArray, RawValue
from multiprocessing.synchronize import Semaphore
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from upswing.base.cores import usable_cores
from upswing.base.errors import ConfigError, EnvError
from upswing.base.processes import cause_of_death
from upswing.envs.measures import Measures
from upswing.envs.pool.stock import Constants
from upswing.envs.pool.worker import ADOPT, CLOSE, GRACE, RESET, SET, Command, Job, Spinner, hand_over, serve, take_over
from upswing.envs.protocol import Envs, SubprocessError
from upswing.envs.rollout import Rollout
from upswing.envs.variables import Variables, Watch, adopt

CACHE_LINE = 64
COUNTERS = "steps_before", "age_before"  # By env. A process reads them to say where a fault happened.


class Worker(NamedTuple):
    process: BaseProcess
    envs: range
    go: Semaphore
    replies: Connection


class PoolEnvs:
    """Each of `processes` processes steps a group of the envs with the adapter that `make(n)` gives it.

    A step sends nothing but a signal each way, and a rollout's last one its measures. The processes start
    at the first reset, and until then `sample`, a batch in this process, shows what the envs are like. After any
    failure they are all ended, and the next reset starts new ones. `env` is the sample's own env.
    """

    def __init__(self, make: Callable[[int], Envs], sample: Envs, env: Any, size: int, processes: int) -> None:
        self.interface, self.size, self.identity = sample.interface, size, id(self)
        self._sample: Any = sample
        self._env = env
        edges = [size * group // processes for group in range(processes + 1)]
        self.processes = processes
        self._make, self._groups = make, [range(*ends) for ends in pairwise(edges)]
        self._command: Any = RawValue(Command)
        self._workers: list[Worker] = []
        self._rollout: Rollout | None = None
        self._attributes: dict[str, Any] = {}  # Those that have been set, for processes that start later.
        # Unlike `atexit`, this runs before Python waits for subprocesses, and never in a forked copy of the trainer.
        Finalize(self, _stop, (self._workers, self._command), exitpriority=0)

    def measure_world(self) -> None:
        self._sample.measure_world()
        self.interface, self._make = self._sample.interface, functools.partial(_measured, self._make)

    def reset(self, rollout: Rollout, seed: int) -> None:
        if rollout is not self._rollout:
            self.close()
            self._rollout, self._shared = rollout, SharedRollout(rollout)
        self._command.seed = seed
        if not self._workers:
            self._start()
            if self._attributes:
                self.step(rollout, RESET)  # It makes the envs, and any attribute that a reset adds.
                self.set_attributes(self._attributes)
        self.step(rollout, RESET)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if self._workers and self._rollout:
            self._carry_out(self._rollout, SET, pickle.dumps(dict(attributes)))
        self._attributes |= attributes

    def step(self, rollout: Rollout, t: int) -> None:
        if not self._workers:
            raise EnvError("The envs' processes have been closed. Make a new trainer, or resume the run.")
        if t == 0:
            self._follow_variables(rollout)
        self._carry_out(rollout, t)

    def close(self) -> None:
        if sample := self._sample:
            self._sample = None
            sample.close()
        _stop(self._workers, self._command)

    def _follow_variables(self, rollout: Rollout) -> None:
        self._watch.require_unchanged()

    def _meanwhile(self, rollout: Rollout, t: int) -> None:
        """This process's own part in a command."""

    def _carry_out(self, rollout: Rollout, t: int, argument: bytes = b"") -> None:
        self._command.step, refusal = t, None
        try:
            for worker in self._workers:
                worker.go.release()
                if argument:
                    worker.replies.send_bytes(argument)
            self._meanwhile(rollout, t)
            for worker in self._workers:
                try:
                    reply = worker.replies.recv_bytes()
                except (EOFError, OSError):
                    raise SubprocessError(_death_message(worker, rollout, t)) from None
                if reply:
                    _apply_reply(news := marshal.loads(reply), worker, rollout)
                    refusal = news.get("refused", refusal)
        except BaseException:
            self.close()
            raise
        if refusal:
            raise ConfigError(refusal)

    def _start(self) -> None:
        context: Any = multiprocessing.get_context()
        make = self._make if context.get_start_method() == "fork" else _PickledFactory(self._make, self._env)
        self._watch = Watch(self._env, "in subprocesses")
        self._spawn(context, make, self._groups)

    def _spawn(self, context: Any, make: Callable[[int], Envs], groups: Sequence[range]) -> None:
        spins = hasattr(os, "sched_yield") and self.processes <= usable_cores()
        self._job = Job(make, self._shared.part, self._command, spins)  # Kept, since it holds shared memory.
        for envs in groups:
            (replies, theirs), go = context.Pipe(), context.Semaphore(0)
            with theirs:
                process = context.Process(target=serve, args=(self._job, envs, go, theirs), name=_name(envs))
                process.start()
            self._workers.append(Worker(process, envs, go, replies))


class StockPoolEnvs(PoolEnvs):
    """For envs that play alike in any process. This one plays the first group itself, and so keeps its core."""

    _own: Envs | None = None

    def reset(self, rollout: Rollout, seed: int) -> None:
        if self._workers and rollout is self._rollout:
            self._follow_variables(rollout)
        super().reset(rollout, seed)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if self._own:
            self._own.set_attributes(attributes)
        super().set_attributes(attributes)

    def close(self) -> None:
        if own := self._own:
            self._own = None
            own.close()
        super().close()

    def _start(self) -> None:
        self._constants = Constants(self._env)
        self._sent = pickle.dumps(self._constants.current())
        self._spawn(multiprocessing.get_context("fork"), self._make, self._groups[1:])
        self._part = self._shared.part(self._groups[0])
        self._spinners = [Spinner(_poller(worker.replies), self._job.spins) for worker in self._workers]

    def _follow_variables(self, rollout: Rollout) -> None:
        if (pickled := pickle.dumps(self._constants.current())) != self._sent:
            self._sent = pickled
            self._carry_out(rollout, ADOPT, pickled)

    def _meanwhile(self, rollout: Rollout, t: int) -> None:
        began, part = time.perf_counter(), self._part
        own = self._own = self._own or self._make(part.envs)
        if t == RESET:
            own.reset(part, self._command.seed)
        elif t >= 0:
            own.step(part, t)
        take_over(hand_over(part, t), rollout, 0)
        worked = time.perf_counter() - began
        for spinner in self._spinners:
            spinner.wait(worked)


class SharedRollout:
    """Moves a rollout's arrays into one shared block, so it must come before anything takes their addresses.

    Give it to a process as that starts. The block has no name in the file system, so a kill leaves nothing behind.
    """

    def __init__(self, rollout: Rollout) -> None:
        arrays = rollout.record | {name: getattr(rollout, name) for name in COUNTERS}
        self._places, size = {}, 0
        for name, array in arrays.items():
            self._places[name] = array.shape, array.dtype, size
            size += array.nbytes + -array.nbytes % CACHE_LINE
        self._block: Any = RawArray(ctypes.c_byte, size)
        self._bare = copy.copy(rollout)
        vars(self._bare).update(dict.fromkeys([*arrays, "state", "slots", "measures"]))
        for name, shared in self._views().items():
            shared[...] = arrays[name]
            setattr(rollout, name, shared)

    def part(self, envs: range) -> Rollout:
        """What an adapter needs of the rollout, as if `envs` were all its envs."""
        part, own = copy.copy(self._bare), slice(envs.start, envs.stop)
        part.envs, part.first_env = len(envs), envs.start
        part.measures = Measures(part.steps, part.envs, part.agents)
        for name, shared in self._views().items():
            setattr(part, name, shared[own] if name in COUNTERS else shared[:, own])
        return part

    def _views(self) -> dict[str, np.ndarray]:
        return {
            name: np.ndarray(shape, dtype, self._block, offset) for name, (shape, dtype, offset) in self._places.items()
        }


class _PickledFactory:
    """A factory on its way to a process that starts afresh. It may be a lambda, and it is opened once called, so
    that a failure to open it is reported like any other."""

    def __init__(self, make: Callable[[int], Envs], env: Any) -> None:
        try:
            pickled = cloudpickle.dumps((make, Variables(env, make).settings()))
        except Exception as error:
            raise ConfigError(
                f"The env's callable and arguments cannot be sent to a subprocess: {error}. Let the callable make "
                "what it needs itself, such as open files and locks."
            ) from error
        self._bytes = RawArray(ctypes.c_char, len(pickled))
        self._bytes.raw = pickled

    def __call__(self, size: int) -> Envs:
        make, settings = pickle.loads(self._bytes.raw)
        adopt(settings)
        return make(size)


def can_fork() -> bool:
    """Only on Linux is it safe, and there the program may have asked for another way to start processes."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) in (None, "fork")


def _poller(connection: Connection) -> Callable[[bool], Any]:
    """As the connection's own `poll`, which takes ten times as long."""
    watched = select.poll()
    watched.register(connection, select.POLLIN)
    return lambda block: watched.poll(None if block else 0)


def _measured(make: Callable[[int], Any], size: int) -> Envs:
    batch = make(size)
    batch.measure_world()
    return batch


def _apply_reply(reply: dict[str, Any], worker: Worker, rollout: Rollout) -> None:
    if "error" in reply:
        if reply["traceback"] is None:
            raise EnvError(reply["error"])
        raise SubprocessError(f"{_title(worker)} raised an error:\n\n{reply['traceback']}")
    rollout.masked |= reply.get("masked", False)
    take_over(reply, rollout, worker.envs.start)


def _death_message(worker: Worker, rollout: Rollout, t: int) -> str:
    how, code = cause_of_death(worker.process), worker.process.exitcode
    when = "at a reset" if t == RESET else f"at step {rollout.steps_before[worker.envs.start] + t + 1:,}"
    if code == -getattr(signal, "SIGKILL", 9):
        advice = "The system does that when memory runs out: try fewer envs."
    elif t == RESET and code == 1 and multiprocessing.get_start_method() != "fork":
        advice = 'It starts by importing your script, so put the training under `if __name__ == "__main__":`.'
    else:
        advice = "After a crash, its traceback is above. To debug the env in this process, use vector='sync'."
    return f"{_title(worker)} died {when}: it {how}. {advice}"


def _name(envs: range) -> str:
    return f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]} to {envs[-1]}"


def _title(worker: Worker) -> str:
    return f"The process of {worker.process.name} (pid {worker.process.pid})"


def _stop(workers: list[Worker], command: Command) -> None:
    command.step, deadline = CLOSE, time.monotonic() + GRACE
    for worker in workers:
        worker.go.release()
    while workers:
        process, _, _, replies = workers.pop()
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
        replies.close()
