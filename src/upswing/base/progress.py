"""Progress on standard error: a live display on a terminal, plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.live import Live

LIVE_PERIOD = 0.2
PLAIN_PERIOD = 5.0
TEXT_WIDTH = 100


def notice(message: str) -> None:
    """Print one line to standard error, above the live display if there is one."""
    print(message, file=sys.stderr, flush=True)


def format_number(value: float) -> str:
    if abs(value) >= 1000 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.4g}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _excerpt(text: str) -> str:
    return repr(text[:TEXT_WIDTH]) + ("..." if len(text) > TEXT_WIDTH else "")


class Progress:
    """Shows how far a job is, its headline figures, its speed and where its time goes.

    `start` is the count already done. The speed and the shares are measured from the first update on, since that one
    pays for compiling and loading.
    """

    def __init__(self, title: str, total: int, *, unit: str, start: int = 0, enabled: bool = True) -> None:
        self._title, self.total, self._unit, self._enabled = title, total, unit, enabled
        self._done = start
        self._first: tuple[float, int, Mapping[str, float]] | None = None  # Its time, count and seconds.
        self._figures: Mapping[str, float | str] = {}
        self._seconds: Mapping[str, float] = {}
        self._live: Live | None = None
        self._began = time.perf_counter()
        self._shown_at = -math.inf
        self._shown_done = start

    def __enter__(self) -> Self:
        if self._enabled and sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            self._live = Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._enabled and self._shown_done != self._done:
            self._show()
        if self._live:
            self._live.stop()

    def update(self, done: int, figures: Mapping[str, float | str], seconds: Mapping[str, float] | None = None) -> None:
        """Record the count so far, the figures and texts to show, and the seconds spent in each part of the job."""
        self._done, self._figures, self._seconds = done, figures, seconds or {}
        self._first = self._first or (time.perf_counter(), done, dict(self._seconds))
        period = LIVE_PERIOD if self._live else PLAIN_PERIOD
        if self._enabled and time.perf_counter() - self._shown_at >= period:
            self._show()

    def _show(self) -> None:
        self._shown_at, self._shown_done = time.perf_counter(), self._done
        count = f"{self._done:,}/{self.total:,} {self._unit}"
        shown = self._figures.items()
        figures = "  ".join(f"{name} {format_number(value)}" for name, value in shown if not isinstance(value, str))
        texts = [f"{name} {_excerpt(value)}" for name, value in shown if isinstance(value, str) and value]
        details = [part for part in (figures, self._pace(), self._shares(), *texts) if part]
        if self._live is None:
            notice(" | ".join([f"{self._title} {count}", *details]))
            return

        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        head = Table.grid(padding=(0, 2))
        head.add_row(Text(self._title, "bold"), ProgressBar(self.total, self._done, width=24), count)
        self._live.update(Group(head, *(Text(f"  {part}") for part in details)), refresh=True)

    def _pace(self) -> str:
        assert self._first
        since, counted, _ = self._first
        took = f"took {format_duration(self._shown_at - self._began)}" if self._done >= self.total else ""
        if self._done <= counted:
            return took
        rate = (self._done - counted) / (self._shown_at - since)
        clock = took or f"{format_duration((self.total - self._done) / rate)} left"
        return f"{format_number(rate)} {self._unit}/s, {clock}"

    def _shares(self) -> str:
        assert self._first
        spent = {name: seconds - self._first[2].get(name, 0) for name, seconds in self._seconds.items()}
        if (total := sum(spent.values())) <= 0:
            return ""
        return "time: " + ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in spent.items())
