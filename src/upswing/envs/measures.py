"""The numbers in each step's `info`, which are the user's own measures of an episode."""

import enum
import numbers
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from upswing.nn.spaces.observations import MASK

Place = tuple[int, int, int]  # A step, an env and an agent's slot.
MOST_ENTRIES, MOST_MEASURES = 64, 512  # A larger array is a picture or a table, and no measure.
USUAL_NUMBERS = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})


class Sink(Protocol):
    """What `note_info` writes to: `Measures`, or their twin in compiled code."""

    def put(self, place: Place, name: str, number: Any) -> None: ...

    def put_entry(self, place: Place, name: str, k: int, count: int, number: Any) -> None:
        """Entry k of at most `count`."""

    def put_array(self, place: Place, name: str, array: np.ndarray) -> None: ...


def note_info(sink: Sink, place: Place, info: Any, skipped: tuple[str, ...] = (MASK,)) -> None:
    """Those of nested dicts go under `outer/inner`, and an array's or a list's under `name/0` and on."""
    if isinstance(info, Mapping):
        for key, value in info.items():
            if key not in skipped:
                _note(sink, place, str(key), value)


def _note(sink: Sink, place: Place, name: str, value: Any) -> None:
    if isinstance(value, numbers.Real | np.bool_):
        sink.put(place, name, value)
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf" and value.ndim == 0:
            sink.put(place, name, value[()])
        elif value.dtype.kind in "biuf" and value.size <= MOST_ENTRIES:
            sink.put_array(place, name, value.ravel())
    elif isinstance(value, list | tuple):
        if len(value) <= MOST_ENTRIES:
            for k, entry in enumerate(value):
                if isinstance(entry, numbers.Real | np.bool_):
                    sink.put_entry(place, name, k, len(value), entry)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            is_index = isinstance(key, numbers.Integral) and not isinstance(key, enum.Enum | bool)
            if is_index and isinstance(inner, numbers.Real | np.bool_):
                sink.put_entry(place, name, int(key), MOST_ENTRIES, inner)
            else:
                _note(sink, place, name + "/" + str(key), inner)


class Measures:
    """`values [T, B, A, K]` has a column for each name, which is 0 where it was not `given`.

    A new name replaces both arrays with wider ones.
    """

    def __init__(self, steps: int, envs: int, agents: int) -> None:
        self.columns: dict[str, int] = {}
        self.values = np.zeros((steps, envs, agents, 0))
        self.given = np.zeros(self.values.shape, np.bool_)
        self._entries: dict[tuple[str, int], Any] = {}

    def column(self, name: str) -> int:
        """Past `MOST_MEASURES`, new names share one further column, which is never read."""
        if name not in self.columns:
            if self.values.shape[-1] <= MOST_MEASURES:
                wider = (0, 0), (0, 0), (0, 0), (0, 1)
                self.values, self.given = np.pad(self.values, wider), np.pad(self.given, wider)
            if len(self.columns) == MOST_MEASURES:
                return MOST_MEASURES
            self.columns[name] = len(self.columns)
        return self.columns[name]

    def entries(self, name: str, count: int) -> np.ndarray:
        """The columns of an array's first `count` entries."""
        if (name, count) not in self._entries:
            self._entries[name, count] = np.array([self.column(f"{name}/{k}") for k in range(count)], np.int64)
        return self._entries[name, count]

    def note(self, place: Place, info: Any, skipped: tuple[str, ...] = (MASK,)) -> None:
        """As `note_info`, with less for Python to do."""
        if type(info) is not dict:
            note_info(self, place, info, skipped)
            return
        columns = self.columns
        for key, value in info.items():
            if type(value) in USUAL_NUMBERS and key in columns:
                at = *place, columns[key]
                self.values[at], self.given[at] = value, True
            elif key not in skipped:
                _note(self, place, str(key), value)

    def put(self, place: Any, name: str, number: Any) -> None:
        at = *place, self.column(name)
        self.values[at], self.given[at] = number, True

    def put_entry(self, place: Place, name: str, k: int, count: int, number: Any) -> None:
        self.put(place, f"{name}/{k}", number)

    def put_array(self, place: Place, name: str, array: np.ndarray) -> None:
        columns = self.entries(name, len(array))
        self.values[place][columns], self.given[place][columns] = array, True

    def clear(self) -> None:
        self.values.fill(0)
        self.given.fill(False)

    def of(self, name: str) -> np.ndarray:
        """`[T, B, A]`, also for a name that was never given."""
        return self.values[..., self.columns[name]] if name in self.columns else np.zeros(self.values.shape[:3])

    def state(self) -> dict[str, Any]:
        return {"names": list(self.columns), "values": self.values, "given": self.given}

    def store(self, state: Mapping[str, Any], first: int = 0) -> None:
        """Copy the `state` of others, which may have fewer envs and other names, into the envs from `first` on."""
        columns = [self.column(name) for name in state["names"]]
        envs = slice(first, first + state["values"].shape[1])
        for own, theirs in ((self.values, state["values"]), (self.given, state["given"])):
            own[:, envs] = 0
            own[:, envs][..., columns] = theirs[..., : len(columns)]
