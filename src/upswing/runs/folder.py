"""The run folder that agents, text generators and prompt selectors share.

config.json              the kind of run and everything it was started with
metrics.jsonl            one JSON object per update
metrics-undone.jsonl     lines logged past the checkpoint that the run was resumed from
checkpoints/last-000007  the newest few checkpoints of each series, such as `last` and `best`
curves.png               the metrics as a picture
.lock                    held by the one process that is writing
"""

import itertools
import re
import shlex
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self

from upswing import __version__
from upswing.base.errors import RunError, UpswingWarning
from upswing.runs.lock import LOCK, Lock, acquire
from upswing.runs.metrics import METRICS, TENSORBOARD, UNDONE, append_line, each_line, replace_last_line, rewind
from upswing.runs.storage import DamagedError, read_json, reading, write_json, writing

CONFIG, CHECKPOINTS = "config.json", "checkpoints"
MAKING = ".making"  # It marks a folder whose first checkpoints are being written. Its config comes last.
WRITTEN_IN_PLACE = LOCK, MAKING, METRICS, UNDONE, CHECKPOINTS, TENSORBOARD  # All else is replaced whole.
OPENERS = {
    "agent": "upswing.load, or the command upswing eval",
    "text": "upswing.text.load, or the commands of upswing text",
    "tune": "upswing.text.load, or the commands of upswing text",
    "prompts": "upswing.prompts.load, or the commands of upswing prompts",
    "sweep": "upswing train --config and its best.toml",
}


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
    with reading(path):
        if not path.exists():
            return
        names = {entry.name for entry in path.iterdir()} if path.is_dir() else {path.name}
    harmless = {LOCK, f".{CONFIG}.partial"}  # All that a kill or a full disk leaves of a run that was just being made.
    if MAKING in names:
        harmless |= {MAKING, CHECKPOINTS}
    if names - harmless:
        raise RunError(f"{path} already exists, and a run is never overwritten. Choose another run folder.")


def require_no_link(path: Path) -> None:
    """A run may come from anyone, so it must not choose which other files are written or deleted."""
    if path.is_symlink():
        raise DamagedError(f"{path} is a link, and a run writes only inside itself. Put a copy in its place.")


class RunFolder:
    """One run on disk. Make it with `create` or `open`.

    Any write claims the run for this process, until `release`, the end of a `with` block or the end of this object.
    Once another `RunFolder` has written to a run that this one had claimed, in any process, it may not write again.
    """

    def __init__(self, path: Path, kind: str, config: dict[str, Any]) -> None:
        self.path, self.kind, self.config = path, kind, config
        self._lock: Lock | None = None
        self._last_write: bytes | None = None
        self._newest: list[Path] = []  # The checkpoint that was the latest when this one last looked.

    @classmethod
    def create(
        cls,
        path: str | PathLike[str],
        kind: str,
        config: Mapping[str, Any],
        checkpoints: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Self:
        """Make a run with the first checkpoint of each series in `checkpoints`. If that fails, the path stays free."""
        require_unused(path)
        run = cls(Path(path), kind, {})
        with writing(run.path):
            run.path.mkdir(parents=True, exist_ok=True)
        run.claim()
        try:
            require_unused(path)  # Another process may have been quicker.
            with writing(run.path):
                (run.path / MAKING).touch()
                shutil.rmtree(run.path / CHECKPOINTS, ignore_errors=True)
                for series, tree in (checkpoints or {}).items():
                    run.save(tree, series)
                run.update_config(config)
                (run.path / MAKING).unlink()
        except BaseException:
            run.release()
            raise
        return run

    @classmethod
    def open(cls, path: str | PathLike[str], *kinds: str) -> Self:
        """Open a run, and refuse it if it is not of one of the `kinds`."""
        path = Path(path)
        with reading(path):
            if not (path / CONFIG).is_file() or _is_part_of_a_run(path):
                raise RunError(f"{path} is not a run folder: {_why_no_run(path)}")
        config = read_json(path / CONFIG)
        found = config.pop("kind", None)
        config.pop("upswing", None)
        if not isinstance(found, str) or found not in OPENERS:
            raise DamagedError(f"{path / CONFIG} is damaged: it names no known kind of run.")
        if kinds and found not in kinds:
            raise RunError(f"{path} holds a run of kind {found!r}, not {kinds[0]!r}. Open it with {OPENERS[found]}.")
        return cls(path, found, config)

    def __enter__(self) -> Self:
        self.claim()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def resume_command(self) -> str:
        return shlex.join(["upswing", "resume", str(self.path)])

    def claim(self) -> None:
        """Become the run's only writer, or raise. To go on with a run, claim it before loading it."""
        self._hold()

    def release(self) -> None:
        """Let other processes write. If one does, this object may not write again."""
        self._lock = None

    def update_config(self, changes: Mapping[str, Any]) -> None:
        self._begin_writing()
        config = {**self.config, **changes}
        write_json(self.path / CONFIG, {"kind": self.kind, "upswing": __version__, **config})
        self.config = config

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Append one line of metrics."""
        self._begin_writing()
        append_line(self.path / METRICS, metrics)

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Replace the line that was just logged."""
        self._begin_writing()
        replace_last_line(self.path / METRICS, metrics)

    def metrics(self) -> list[dict[str, Any]]:
        """Every whole line logged so far."""
        return list(self.each_metrics())

    def each_metrics(self) -> Iterator[dict[str, Any]]:
        """The same, a line at a time."""
        return each_line(self.path / METRICS)

    def rewind_metrics(self, updates: int) -> dict[str, Any]:
        """Set aside the lines past `updates`, which will be logged again, and return the last that stays."""
        self._begin_writing()
        return rewind(self.path / METRICS, updates)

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
        self._newest = self.checkpoints()[:1]
        return folder

    def load(self, name: str = "last") -> dict[str, Any]:
        """The checkpoint with this full name, or the newest whole one of this series. Passing over one warns."""
        from upswing.runs.checkpoints import read_checkpoint

        saved = {folder.name: folder for folder in self.checkpoints(None)}
        if name in saved:
            return read_checkpoint(saved[name])
        damage: list[str] = []
        for folder in self.checkpoints(name):
            try:
                tree = read_checkpoint(folder)
            except DamagedError as error:
                damage.append(str(error))
                continue
            if damage:
                warnings.warn(f"{damage[0]} Using {folder.name} instead.", UpswingWarning, stacklevel=2)
            return tree
        if damage:
            raise DamagedError(
                f"{damage[0]} No earlier checkpoint is whole. Put one back from a copy, or train in a new folder."
            )
        hint = "Training stopped before it saved one."
        if series := sorted({each.rpartition("-")[0] for each in saved}):
            hint = f"It has: {', '.join(series)}. In full: {', '.join(sorted(saved))}."
        raise RunError(f"{self.path} has no checkpoint named {name!r}. {hint}")

    def require_among(self, series: Sequence[str], name: str) -> None:
        """Refuse a checkpoint's name that the user gave, unless it is of the `series` that hold a model."""
        if re.sub(r"-\d+$", "", name) not in series:
            saved = ", ".join(folder.name for each in series for folder in self.checkpoints(each))
            raise RunError(f"{self.path} has no model in a checkpoint named {name!r}. Choose from: {saved}.")

    def load_to_resume(self) -> dict[str, Any] | None:
        """The last checkpoint, or None for a run that stopped before it had one, and so starts again."""
        if self.checkpoints():
            return self.load()
        if len(list(itertools.islice(self.each_metrics(), 2))) > 1:  # The first update is always saved.
            raise RunError(
                f"{self.path} has logged updates, but their checkpoints are gone from {self.path / CHECKPOINTS}. "
                f"Put them back. To train again from the start, move {METRICS} away first, or use a new folder."
            )
        return None

    def checkpoints(self, series: str | None = "last") -> list[Path]:
        """The folders of `series`, or of every series, newest first."""
        name = re.compile(rf"{'[^.].*' if series is None else re.escape(series)}-\d+")
        folder = self.path / CHECKPOINTS
        with reading(folder), suppress(FileNotFoundError):
            return sorted((path for path in folder.iterdir() if name.fullmatch(path.name)), key=_number, reverse=True)
        return []

    def _hold(self) -> Lock:
        lock, is_new = self._lock, self._lock is None
        if lock is None:
            with writing(self.path):
                for name in WRITTEN_IN_PLACE:
                    require_no_link(self.path / name)
                lock = acquire(self.path)
        if self._last_write is None:
            self._last_write, self._newest = lock.signature, self.checkpoints()[:1]
        elif self._is_overtaken(lock.signature):
            self._lock = lock = None  # The error's traceback would keep it held.
            raise RunError(
                f"Another trainer has written {self.path} since this one did, and its work would be lost. "
                "Resume the run to go on from there."
            )
        self._lock = lock
        if is_new:
            rewind(self.path / METRICS)
        return lock

    def _is_overtaken(self, last_write: bytes) -> bool:
        if last_write:
            return last_write != self._last_write
        return self.checkpoints()[:1] not in ([], self._newest)  # A lock file that was deleted tells nothing.

    def _begin_writing(self) -> None:
        lock = self._hold()
        with writing(self.path / LOCK):
            self._last_write = lock.sign()


def _why_no_run(path: Path) -> str:
    if _is_part_of_a_run(path):
        return f"it is a part of one, which is {path.parent}."
    if (path / MAKING).exists():
        return "it was never finished being made. Start the run again; the same folder will do."
    if (path / CHECKPOINTS).exists():
        return f"its {CONFIG} is gone. Put it back, or copy in that of a run made with the same settings."
    problem = f"it has no {CONFIG}" if path.exists() else "it does not exist"
    return f"{problem}. Give the folder that training wrote to."


def _is_part_of_a_run(path: Path) -> bool:
    """A tuned model's folder has a config of its own."""
    return path.name == "model" and (path.parent / CHECKPOINTS).is_dir() and not (path / CHECKPOINTS).exists()


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])
