"""A run's metrics for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from upswing.base.extras import require
from upswing.runs.storage import writing

TENSORBOARD = "tensorboard"


def require_tensorboard() -> None:
    require("tensorboard", extra="tensorboard", purpose="Logging to TensorBoard")


class Board:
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
