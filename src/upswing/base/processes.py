"""Supervises the processes that train side by side: a sweep's trials, and several seeds."""

import io
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

import cloudpickle

Ask = Callable[[Any], Any]
Job = Callable[[Ask], Any]  # It runs in a process, and may put questions to the one that started it.


class Question(NamedTuple):
    """The job waits for the `answer`."""

    content: Any


class Output(NamedTuple):
    line: str


class Result(NamedTuple):
    value: Any


class Death(NamedTuple):
    """`cause` is such as `exited with code 3`."""

    cause: str


Event = Question | Output | Result | Death


class ProcessPool:
    """Each job has a key, by which its events come back. The last is a `Result` or a `Death`.

    With `reuse`, a process runs one job after another, and pays only once for loading torch and the kernels. Without
    it, no job meets what another left behind. When the pool closes or its owner is killed, the processes get SIGTERM,
    and are killed after `grace` seconds, if that is given.
    """

    def __init__(self, size: int, *, reuse: bool, grace: float | None) -> None:
        self._size, self._reuse, self._grace = size, reuse, grace
        self._processes: dict[Any, Any] = {}  # By their connections.
        self._busy: dict[Hashable, Any] = {}  # Connections, by the keys of their jobs.
        if reuse:  # They load torch while their owner gets ready.
            for _ in range(size):
                self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection, process in self._processes.items():
            connection.close()
            process.terminate()
        for connection in list(self._processes):
            self._retire(connection)

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._size

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def start(self, key: Hashable, job: Job) -> None:
        idle = (each for each in self._processes if each not in self._busy.values())
        self._busy[key] = next(idle, None) or self._spawn()
        self.answer(key, cloudpickle.dumps(job))

    def answer(self, key: Hashable, message: Any) -> None:
        with suppress(OSError):  # `listen` finds that the process has died.
            self._busy[key].send(message)

    def listen(self, timeout: float) -> Iterator[tuple[Any, Event]]:
        """The events that have come, each with its job's key."""
        wait(list(self._busy.values()), timeout)
        for key, connection in list(self._busy.items()):
            if (event := self._receive(connection)) is None:
                continue
            if isinstance(event, Result | Death):
                del self._busy[key]
                if isinstance(event, Death) or not self._reuse:
                    self._retire(connection)
            yield key, event

    def _receive(self, connection: Any) -> Event | None:
        process = self._processes[connection]
        is_alive = process.is_alive()  # The end of the pipe would not tell, since its own children keep that open.
        with suppress(EOFError, OSError):
            if connection.poll():
                return connection.recv()
            if is_alive:
                return None
        return Death(cause_of_death(process))

    def _spawn(self) -> Any:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self._processes[ours] = context.Process(target=_serve, args=(theirs, self._grace))
        self._processes[ours].start()
        theirs.close()
        return ours

    def _retire(self, connection: Any) -> None:
        process = self._processes.pop(connection)
        connection.close()
        process.join(self._grace)
        process.kill()
        process.join()


class _Relay(io.TextIOBase):
    """Sends each line that is written to it, for as long as anyone listens."""

    encoding = "utf-8"

    def __init__(self, send: Callable[[Output], None]) -> None:
        self._send, self._rest = send, ""

    def fileno(self) -> int:
        return 2  # For whatever writes past Python, as a subprocess does.

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        with suppress(OSError):
            for line in lines:
                self._send(Output(line))
        return len(text)


def _serve(connection: Any, grace: float | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the owner's to handle.
    threading.Thread(target=_end_with_owner, args=(grace,), daemon=True).start()
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Threads that spin would take the other processes' cores.
    import torch  # noqa: F401

    lock = threading.RLock()  # A user's threads may print.

    def send(event: Event) -> None:
        with lock:
            connection.send(event)

    def ask(content: Any) -> Any:
        send(Question(content))
        return connection.recv()

    with redirect_stderr(relay := _Relay(send)), redirect_stdout(relay):
        while True:
            try:
                job = connection.recv()
            except (EOFError, OSError):
                return
            result = pickle.loads(job)(ask)
            with suppress(OSError):
                send(Result(result))


def _end_with_owner(grace: float | None) -> None:
    owner: Any = multiprocessing.parent_process()
    wait([owner.sentinel])
    os.kill(os.getpid(), signal.SIGTERM)
    if grace is not None:
        time.sleep(grace)
        os._exit(1)


def cause_of_death(process: BaseProcess) -> str:
    """Such as `exited with code 3`."""
    process.join(1)
    code = process.exitcode
    if code and code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
