"""The run folder that agents, text generators and prompt selectors share.

config.json              the kind of run and everything it was started with
metrics.jsonl            one JSON object per update
checkpoints/last-000007  the newest few checkpoints of each series, such as `last` and `best`
curves.png               the metrics as a picture
.lock                    held by the one process that is writing
"""

import json
import math
import mmap
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

from upswing import __version__
from upswing.base.errors import RunError, UpswingWarning
from upswing.runs.lock import LOCK, Lock, acquire, signature
from upswing.runs.storage import DamagedError, read_json, write_json, writing

CONFIG, METRICS, CHECKPOINTS = "config.json", "metrics.jsonl", "checkpoints"
OPENERS = {"agent": "upswing.load", "text": "upswing.text.load", "prompts": "upswing.prompts.load"}


def fresh_path(name: str) -> Path:
    """A path under `runs/` that no run has yet, made of `name` and the time."""
    stem = f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, copy = Path("runs", stem), 1
    while path.exists():
        copy += 1
        path = Path("runs", f"{stem}-{copy}")
    return path


def require_unused(path: str | PathLike[str]) -> None:
    """Refuse a path that holds anything, so that no run is ever overwritten."""
    path = Path(path)
    harmless = LOCK, f".{CONFIG}.partial"  # All that a kill leaves of a run that was just being made.
    if path.exists() and (not path.is_dir() or any(entry.name not in harmless for entry in path.iterdir())):
        raise RunError(f"{path} already exists, and a run is never overwritten. Choose another run folder.")


class RunFolder:
    """One run on disk. Make it with `create` or `open`.

    Any write claims the run for this process, until `release` or the end of this object.
    """

    def __init__(self, path: Path, kind: str, config: dict[str, Any]) -> None:
        self.path, self.kind, self.config = path, kind, config
        self._lock: Lock | None = None
        self._last_writer: bytes | None = None

    @classmethod
    def create(cls, path: str | PathLike[str], kind: str, config: Mapping[str, Any]) -> Self:
        require_unused(path)
        run = cls(Path(path), kind, {})
        with writing(run.path):
            run.path.mkdir(parents=True, exist_ok=True)
        run.claim()
        require_unused(path)  # Another process may have been quicker.
        run.update_config(config)
        return run

    @classmethod
    def open(cls, path: str | PathLike[str], kind: str | None = None) -> Self:
        """Open a run, and refuse it if it is not of `kind`."""
        path = Path(path)
        if not (path / CONFIG).is_file():
            cause = f"it has no {CONFIG}" if path.exists() else "it does not exist"
            raise RunError(f"{path} is not a run folder: {cause}. Give the folder that training wrote to.")
        config = read_json(path / CONFIG)
        found = config.pop("kind", None)
        config.pop("upswing", None)
        if not isinstance(found, str) or found not in OPENERS:
            raise DamagedError(f"{path / CONFIG} is damaged: it names no known kind of run.")
        if kind not in (None, found):
            raise RunError(f"{path} holds a run of kind {found!r}, not {kind!r}. Open it with {OPENERS[found]}.")
        return cls(path, found, config)

    def claim(self) -> None:
        """Become the run's only writer, or raise. To go on with a run, claim it before loading it."""
        self._hold()

    def release(self) -> None:
        """Let other processes write. If one does, this object may not write again."""
        self._lock = None

    def update_config(self, changes: Mapping[str, Any]) -> None:
        self._begin_writing()
        self.config = {**self.config, **changes}
        write_json(self.path / CONFIG, {"kind": self.kind, "upswing": __version__, **self.config})

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Append one line of metrics. JSON has no inf or NaN, so those become null."""
        self._begin_writing()
        line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        with writing(self.path / METRICS), (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        """Every whole line logged so far. A kill can cut only the last one short."""
        return list(self.each_metrics())

    def each_metrics(self) -> Iterator[dict[str, Any]]:
        """The same, a line at a time."""
        if not (path := self.path / METRICS).exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if (metrics := _parsed(line)) is not None:
                    yield metrics
                elif line.endswith(b"\n") and line.strip():
                    raise DamagedError(f"{path} is damaged: line {number:,} is not a JSON object. Delete that line.")

    def trim_metrics(self, is_undone: Callable[[dict[str, Any]], bool]) -> None:
        """Drop the last lines for as long as they are cut short or `is_undone`, since they will be logged again."""
        self._hold()
        path = self.path / METRICS
        if not path.exists() or not (size := path.stat().st_size):
            return
        with writing(path), path.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                end = data.rfind(b"\n") + 1
                while end:
                    start = data.rfind(b"\n", 0, end - 1) + 1
                    if (metrics := _parsed(data[start:end])) is not None and not is_undone(metrics):
                        break
                    end = start
            if end < size:
                file.truncate(end)

    def save(self, tree: Mapping[str, Any], series: str = "last", *, keep: int = 3) -> Path:
        """Add a checkpoint to `series`, then delete all but its newest `keep`."""
        from upswing.runs.checkpoints import write_checkpoint  # It imports torch, which plots do without.

        self._begin_writing()
        older = self.checkpoints(series)
        number = _number(older[0]) + 1 if older else 1
        folder = self.path / CHECKPOINTS / f"{series}-{number:06}"
        write_checkpoint(folder, tree)
        for stale in older[keep - 1 :]:
            shutil.rmtree(stale, ignore_errors=True)
        return folder

    def load(self, series: str = "last") -> dict[str, Any]:
        """The newest checkpoint of `series` that is whole. Passing over a damaged one warns."""
        from upswing.runs.checkpoints import read_checkpoint

        damage: list[str] = []
        for folder in self.checkpoints(series):
            try:
                tree = read_checkpoint(folder)
            except DamagedError as error:
                damage.append(str(error))
                continue
            if damage:
                warnings.warn(f"{damage[0]} Using {folder.name} instead.", UpswingWarning, stacklevel=2)
            return tree
        if damage:
            raise DamagedError(f"{damage[0]} No earlier checkpoint is whole.")
        saved = sorted({folder.name.rpartition("-")[0] for folder in self.checkpoints(None)})
        hint = f"It has: {', '.join(saved)}." if saved else "Training stopped before it saved one."
        raise RunError(f"{self.path} has no checkpoint named {series!r}. {hint}")

    def checkpoints(self, series: str | None = "last") -> list[Path]:
        """The folders of `series`, or of every series, newest first."""
        name = re.compile(rf"{'[^.].*' if series is None else re.escape(series)}-\d+")
        folders = (path for path in (self.path / CHECKPOINTS).glob("*") if name.fullmatch(path.name))
        return sorted(folders, key=_number, reverse=True)

    def _hold(self) -> Lock:
        if self._lock is None:
            with writing(self.path):
                lock = acquire(self.path)
            if self._last_writer is not None and lock.signed_by not in (self._last_writer, signature()):
                del lock  # The error's traceback would keep it held.
                raise RunError(
                    f"Another process has written {self.path} since this one did, and its work would be lost. "
                    "Resume the run to go on from there."
                )
            self._lock, self._last_writer = lock, lock.signed_by
            self.trim_metrics(lambda _: False)
        return self._lock

    def _begin_writing(self) -> None:
        lock = self._hold()
        with writing(self.path / LOCK):
            lock.sign()


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        metrics = json.loads(line)
    except ValueError:
        return None
    return metrics if isinstance(metrics, dict) else None


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])
