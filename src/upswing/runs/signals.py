"""Holds back Ctrl-C and SIGTERM until the update in progress is over and saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from upswing.base.errors import RunError

STOPS = signal.SIGINT, signal.SIGTERM


class HeldSignals:
    """Inside the block a signal is only noted in `received`. Leaving the block lets it take its course.

    A second Ctrl-C does not wait. SIGTERM ends as `SystemExit(143)`, so that envs and workers are closed.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOPS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        # A signal to the whole process group kills envs' subprocesses too, and their errors are only its echo.
        if self.received is None or (kind and issubclass(kind, KeyboardInterrupt | RunError)):
            return
        if self._handlers[self.received] is signal.SIG_DFL:
            raise SystemExit(128 + self.received)
        signal.raise_signal(self.received)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number


@contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """For work that can stop at any moment, but has subprocesses to end first."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
