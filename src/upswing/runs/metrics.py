"""A run's metrics: one JSON object on a line for each update, and a copy for TensorBoard.

A kill can cut only the last line short.
"""

import json
import math
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from upswing.base.imports import require
from upswing.runs.storage import DamagedError, reading, writing

METRICS, UNDONE = "metrics.jsonl", "metrics-undone.jsonl"
TAIL = 2**16  # Bytes that hold a whole line, even of a game with dozens of policies.
TENSORBOARD = "tensorboard"


def append_line(path: Path, metrics: Mapping[str, Any]) -> None:
    with writing(path), path.open("ab") as file:
        file.write(_encoded(metrics))


def replace_last_line(path: Path, metrics: Mapping[str, Any]) -> None:
    with writing(path), path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            file.seek(data.rfind(b"\n", 0, len(data) - 1) + 1)
        file.write(_encoded(metrics))
        file.truncate()


def each_line(path: Path) -> Iterator[dict[str, Any]]:
    with reading(path):
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if (metrics := _parsed(line)) is not None:
                    yield metrics
                elif line.endswith(b"\n") and line.strip():
                    raise DamagedError(f"{path} is damaged: line {number:,} is not a JSON object. Delete that line.")


def last_line(path: Path) -> dict[str, Any]:
    """The last whole line, or nothing. Another process may be writing the file."""
    with reading(path):
        if not path.exists():
            return {}
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - TAIL))
            return next(filter(None, map(_parsed, reversed(file.readlines()))), {})


def rewind(path: Path, updates: float = math.inf) -> dict[str, Any]:
    """Drop a line that was cut short, move those past `updates` to `UNDONE`, and return the last that stays."""
    if not path.exists() or not (size := path.stat().st_size):
        return {}
    with writing(path), path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = whole = data.rfind(b"\n") + 1
            last: dict[str, Any] = {}
            while end and not last:
                start = data.rfind(b"\n", 0, end - 1) + 1
                line = _parsed(data[start:end])
                # Text and prompt runs of the first release have no `updates`, but one line for each.
                if line is not None and (line.get("updates") or data[:end].count(b"\n")) <= updates:
                    last = line or {"updates": 0}
                else:
                    end = start
            undone = data[end:whole]
        if undone:
            with path.with_name(UNDONE).open("ab") as aside:
                aside.write(undone)
        if end < size:
            file.truncate(end)
    return last


def require_tensorboard() -> None:
    require("tensorboard", extra="tensorboard", purpose="Logging to TensorBoard")


class TensorBoardWriter:
    """Hides whatever a stopped run logged past `place` on the axis, which is about to be logged again."""

    def __init__(self, run: Path, place: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = run / TENSORBOARD
        with writing(self._folder):
            self._writer: Any = SummaryWriter(str(self._folder), purge_step=place + 1, flush_secs=5)

    def log(self, metrics: Mapping[str, Any], place: int) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        # One event for the whole update: `add_scalar` would make one for each number.
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float) and name != "steps"}
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        with writing(self._folder):
            self._writer.file_writer.add_summary(Summary(value=values), place)

    def flush(self) -> None:
        with writing(self._folder):
            self._writer.flush()

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()


def _encoded(metrics: Mapping[str, Any]) -> bytes:
    """JSON has no inf or NaN, so those become null."""
    line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
    return (json.dumps(line) + "\n").encode()


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        metrics = json.loads(line)
    except ValueError:
        return None
    return metrics if isinstance(metrics, dict) else None
