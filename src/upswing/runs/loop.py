"""The one loop under every kind of training. It owns progress, metrics, TensorBoard, checkpoints, signals and the lock.

Metrics that mean the same have the same name in every kind of run: `updates`, `seconds`, `lr`, `policy_loss`,
`value_loss`, `entropy`, `kl`, `grad_norm` and `effective_samples`.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol, SupportsFloat

from upswing.base.errors import GuardError, RunError
from upswing.base.progress import Progress, notice
from upswing.runs.folder import RunFolder
from upswing.runs.metrics import TensorBoardWriter
from upswing.runs.plots import draw_run
from upswing.runs.signals import HeldSignals

SAVE_PERIOD, SAVE_SHARE = 15.0, 0.02  # Seconds between checkpoints, unless they would take over this share of the time.

Metrics = dict[str, Any]
Callback = Callable[[Metrics], object]


class Training(Protocol):
    """What the loop asks of whatever it trains."""

    @property
    def updates(self) -> int:
        """Steps of the loop so far, in all phases. Each logs one line of metrics."""

    def state(self) -> Mapping[str, Any]:
        """Everything that resuming needs, as a checkpoint's tree."""

    def can_save_after(self, error: BaseException) -> bool:
        """Whether the state, with a step cut short by `error`, is better to go on from than the last checkpoint."""


class Phase(NamedTuple):
    """A stretch of training with a progress display of its own. It ends when `done()` reaches `total()`."""

    title: str
    unit: str
    step: Callable[[], Metrics]
    done: Callable[[], int]
    total: Callable[[], int]
    headlines: Sequence[str] = ()  # The metrics to show.
    seconds: Callable[[], Mapping[str, float]] = dict  # Where the time has gone, by part.


class Loop:
    """Make it once `training` holds the state to go on from. Without a `folder`, nothing is written.

    `save_every` is in seconds, and `keep` is how many checkpoints stay. `resume_hint` is the command that goes on
    with a run that a signal stopped.
    """

    def __init__(
        self,
        training: Training,
        folder: RunFolder | None,
        *,
        progress: bool = True,
        save_every: float | None = None,
        keep: int = 3,
        resume_hint: str | None = None,
    ) -> None:
        self._training, self.folder, self._progress = training, folder, progress
        self._save_every, self._keep, self._resume_hint = save_every, keep, resume_hint
        self._tensorboard: TensorBoardWriter | None = None
        self._is_writing = self.is_midway = False  # Midway, a step was begun and not finished.
        self._is_outdated = False  # Whether this update's checkpoint lacks a change that came after it.
        self._seconds, self._position = 0.0, 0
        self._saved_updates = training.updates
        self._save_at = time.monotonic() + self._period(0) if folder and folder.checkpoints() else -math.inf

    def run(self, *phases: Phase, callback: Callback | None = None) -> None:
        """Run what is left of each phase, save, draw the curves and let go of the folder.

        `callback` gets a copy of each step's metrics. Numbers that it adds are logged, and if it returns True,
        training stops. Ctrl-C and SIGTERM wait for the step in progress and save it.
        """
        try:
            with HeldSignals() as signals, self._saving_at_the_end(signals):
                for phase in phases:
                    if not self._run_phase(phase, callback, signals):
                        break
            self.draw()
        finally:
            self.pause()

    def step(self, step: Callable[[], Metrics]) -> Metrics:
        """Take one step, log its metrics, and save if that is due. The folder stays claimed until `pause`."""
        self._begin_writing()
        began, self.is_midway = time.perf_counter(), True
        metrics = step()
        self.is_midway = False
        self._seconds += time.perf_counter() - began
        metrics.setdefault("updates", self._training.updates)
        metrics.setdefault("seconds", self._seconds)
        self._position = _position(metrics)
        if self.folder:
            self.folder.log(metrics)
            if self._tensorboard:
                self._tensorboard.log(metrics, _position(metrics))
            if time.monotonic() >= self._save_at:
                self.save()
        return metrics

    def save(self) -> None:
        """Write a checkpoint now. Gathering the state counts towards its cost."""
        if self.folder is None:
            return
        began = time.monotonic()
        self._begin_writing()
        if self._tensorboard:
            self._tensorboard.flush()
        self.folder.save(self._training.state(), keep=self._keep)
        self._saved_updates, now = self._training.updates, time.monotonic()
        self._save_at, self._is_outdated = now + self._period(now - began), False

    def note_change(self) -> None:
        """To the state, between updates. If a callback made it just after a checkpoint, that is written again."""
        self._is_outdated = self._saved_updates == self._training.updates

    def draw(self) -> None:
        if self.folder:
            draw_run(self.folder)

    def pause(self) -> None:
        """Let another trainer take the run over. If none does, this loop can go on."""
        self._is_writing = False
        tensorboard, self._tensorboard = self._tensorboard, None
        try:
            if tensorboard:
                tensorboard.close()
        finally:
            if self.folder:
                self.folder.release()

    def _run_phase(self, phase: Phase, callback: Callback | None, signals: HeldSignals) -> bool:
        """Whether it ran to its end."""
        if phase.done() >= phase.total():
            return True
        shown: dict[str, float | str] = {}
        with Progress(phase.title, phase.total(), unit=phase.unit, start=phase.done(), enabled=self._progress) as bar:
            while phase.done() < phase.total():
                if signals.received:
                    return False
                metrics = self.step(phase.step)
                shown |= {name: metrics[name] for name in phase.headlines if _can_show(metrics.get(name))}
                bar.total = phase.total()
                bar.update(phase.done(), shown, phase.seconds())
                if callback and self._call(callback, metrics):
                    return False
        self._save_if_behind()
        return True

    def _call(self, callback: Callback, metrics: Metrics) -> object:
        given = dict(metrics)
        self._is_outdated = False
        stop = callback(given)
        if self._is_outdated:
            self.save()
        if added := _numbers({name: value for name, value in given.items() if name not in metrics}):
            metrics |= added
            if self.folder:
                self._begin_writing()
                self.folder.amend(metrics)
            if self._tensorboard:
                self._tensorboard.log(added, _position(metrics))
        return stop

    @contextmanager
    def _saving_at_the_end(self, signals: HeldSignals) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise  # The folder cannot be written.
        except BaseException as error:
            if not self.is_midway or self._training.can_save_after(error):
                self._save_if_behind()
            if isinstance(error, GuardError):
                self.draw()
            raise
        self._save_if_behind()
        if self.folder and signals.received:
            notice(f"Saved at step {self._position:,}. To go on: {self._resume_hint or self.folder.resume_command}")

    def _save_if_behind(self) -> None:
        if self._training.updates > self._saved_updates:
            self.save()

    def _begin_writing(self) -> None:
        """Claim the run, and set aside what a stopped process logged past its last checkpoint."""
        if self.folder is None:
            return
        if self._is_writing:
            self.folder.claim()
            return
        last = self.folder.rewind_metrics(self._training.updates)
        self._seconds = self._seconds or last.get("seconds") or 0.0
        if self.folder.config.get("tensorboard"):
            self._tensorboard = TensorBoardWriter(self.folder.path, _position(last) if last else 0)
        self._is_writing = True

    def _period(self, cost: float) -> float:
        return max(SAVE_PERIOD, cost / SAVE_SHARE) if self._save_every is None else self._save_every


def _position(metrics: Mapping[str, Any]) -> int:
    """Where a line stands on TensorBoard's axis: at its env steps if it counts any."""
    return int(metrics.get("steps", metrics.get("updates", 0)))


def _can_show(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))


def _numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    """Those that are one number, be it Python's, NumPy's or torch's."""
    numbers = {}
    for name, value in values.items():
        if isinstance(value, SupportsFloat):
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
    return numbers
