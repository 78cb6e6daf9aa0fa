"""Processes that run one trial after another, so that each pays only once for loading torch and the kernels."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle
import gymnasium

from upswing.sweeps.trial import TrialPlan, run_trial

GRACE = 2.0  # Seconds that a process has to end by itself.


class Interim(NamedTuple):
    """A trial's return at a stage. It waits to be told whether to stop."""

    stage: int
    value: float


class TrialRunners:
    """Each job has a key, by which its reports and its outcome come back. A process that dies is replaced."""

    def __init__(self, size: int, threads: int) -> None:
        self._threads, self._processes = threads, dict[Any, Any]()  # By their connections.
        self._busy: dict[Any, Any] = {}  # Connections, by the keys of their jobs.
        for _ in range(size):
            self._hire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection, process in self._processes.items():
            connection.close()
            process.terminate()
        for process in self._processes.values():
            process.join(GRACE)
            process.kill()
            process.join()

    @property
    def has_room(self) -> bool:
        return len(self._busy) < len(self._processes)

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def start(self, key: Any, plan: TrialPlan, seed: int) -> None:
        self._busy[key] = next(each for each in self._processes if each not in self._busy.values())
        # The id may be registered in this process alone.
        self.answer(key, cloudpickle.dumps((plan, seed, gymnasium.registry.get(plan.env))))

    def answer(self, key: Any, message: Any) -> None:
        with suppress(OSError):  # `listen` finds that the process has died.
            self._busy[key].send(message)

    def listen(self, timeout: float) -> Iterator[tuple[Any, Interim | dict[str, Any]]]:
        """The reports and outcomes that have come, each with its job's key."""
        from upswing.envs.protocol import ending

        ready = wait(list(self._busy.values()), timeout)
        for key, connection in list(self._busy.items()):
            try:
                if connection not in ready and self._processes[connection].is_alive():
                    continue
                if not connection.poll():  # Its own children keep the pipe open.
                    raise EOFError
                message = connection.recv()
            except (EOFError, OSError):
                message = {"state": "failed", "error": f"Its process {ending(self._processes.pop(connection))}."}
                connection.close()
                self._hire()
            if not isinstance(message, Interim):
                del self._busy[key]
            yield key, message

    def _hire(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self._processes[ours] = context.Process(target=_serve, args=(theirs, self._threads))
        self._processes[ours].start()
        theirs.close()


def _serve(connection: Any, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the sweep's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import torch

    torch.set_num_threads(threads)

    def should_stop(stage: int, value: float) -> bool:
        connection.send(Interim(stage, value))
        return bool(connection.recv())

    # The sweep's own process has shown what a trainer says as it starts.
    with (
        suppress(EOFError, OSError),
        Path(os.devnull).open("w") as nowhere,
        redirect_stderr(nowhere),
        redirect_stdout(nowhere),
    ):
        while True:
            plan, seed, spec = pickle.loads(connection.recv())
            if spec:
                gymnasium.registry.setdefault(spec.id, spec)
            connection.send(run_trial(plan, seed, should_stop))


def _end_with_parent() -> None:
    """A sweep that is killed leaves nothing training."""
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
    os._exit(1)
