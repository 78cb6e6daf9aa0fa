"""All the episodes end to end, in one array for each part and with no object for an episode."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from upswing.agents.sources.recorded.checks import LEGAL, REWARDS, Checker, part_of
from upswing.base.errors import DataError
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.leaves import Path


class Store:
    """Steps count on from one episode to the next. Step n of the whole, if it is in episode e, has row n of each array
    but the observations. Those have one more row for each episode, so there it has row n + e.

    `count` and `steps` say how many episodes and steps to make room for. `name` is the data's, for messages.
    """

    def __init__(self, interface: Interface, episodes: Iterable[Any], count: int, steps: int, name: str) -> None:
        if not count:
            raise DataError(f"There are no episodes in {name}.")
        self.interface, self.name, self.steps = interface, name, 0
        self.arrays: dict[Path, np.ndarray] = {}
        self.firsts = np.zeros(count + 1, np.int64)  # Each episode's first step, and then the total.
        self.terminated = np.zeros(count, np.bool_)  # The others were cut short, and their future is estimated.
        check = Checker(interface)
        for number, episode in enumerate(episodes):
            try:
                arrays, self.terminated[number] = check(episode)
            except DataError as error:
                label = (
                    number if part_of(episode, "id") is None or isinstance(episodes, list) else part_of(episode, "id")
                )
                raise DataError(f"In {name}, episode {label} {error}") from None
            if self.steps + len(arrays[REWARDS]) > steps:
                raise DataError(f"{name} has more steps than the {steps:,} that its metadata counts.")
            for path, rows in arrays.items():
                is_shown = path[0] == "observations"
                self._put(path, rows, self.steps + number * is_shown, steps + count * is_shown)
            self.firsts[number + 1] = self.steps = self.steps + len(arrays[REWARDS])
        self.arrays = {
            path: rows[: self.steps + count * (path[0] == "observations")] for path, rows in self.arrays.items()
        }

    def checksum(self) -> int:
        """What tells these episodes from others."""
        total = 0
        for array in (self.firsts, self.terminated, *self.arrays.values()):
            total = zlib.crc32(array.data, total)
        return total

    def summary(self) -> str:
        sums = np.add.reduceat(self.arrays[REWARDS], self.firsts[:-1], dtype=np.float32)
        return (
            f"{len(sums):,} episodes and {self.steps:,} steps, with returns from {sums.min():,.4g} to {sums.max():,.4g}"
            f" and a mean of {sums.mean():,.4g}"
        )

    def close(self) -> None:
        """No file is open, but the arrays may be large."""
        self.arrays = {}

    def _put(self, path: Path, rows: np.ndarray, first: int, room: int) -> None:
        if path not in self.arrays:
            make = np.ones if path == LEGAL else np.zeros  # An episode with no masks allows everything.
            self.arrays[path] = make((room, *rows.shape[1:]), rows.dtype)
        elif not np.can_cast(rows.dtype, self.arrays[path].dtype):
            self.arrays[path] = self.arrays[path].astype(np.promote_types(rows.dtype, self.arrays[path].dtype))
        self.arrays[path][first : first + len(rows)] = rows
