"""The rollout as an adapter's compiled code sees it: the same arrays, wherever they lie and whatever their size."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from upswing.compiler.env_frontend.emit.ir import Int, code
from upswing.compiler.env_frontend.emit.rules import call, primitive
from upswing.compiler.env_frontend.emit.values import NONE, Array, Const, Record, Value, integer
from upswing.compiler.env_frontend.state.objects import address_of
from upswing.compiler.kernels import heaps
from upswing.envs.measures import MOST_ENTRIES, Place, note_info
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.observations import MASK


class MeasuresView(NamedTuple):
    """The twin of `Measures`, whose columns are settled while compiling."""

    writer: Any
    values: Any
    given: Any

    def note(self, place: Place, info: Any, skipped: tuple[str, ...] = (MASK,)) -> None:
        note_info(self, place, info, skipped)

    def put(self, place: Place, name: str, number: Any) -> None:
        self._write(place, _column_of(self.writer, name), number)

    def put_entry(self, place: Place, name: str, k: int, count: int, number: Any) -> None:
        self._write(place, _column_of_entry(self.writer, name, k, count), number)

    def put_array(self, place: Place, name: str, array: np.ndarray) -> None:
        for k in range(len(array)):
            self.put_entry(place, name, k, len(array), array[k])

    def _write(self, place: Place, column: int, number: Any) -> None:
        t, b, a = place
        self.values[t, b, a, column] = float(number)
        self.given[t, b, a, column] = True


class RolloutView(NamedTuple):
    """As much of a `Rollout` as adapters use."""

    steps: int
    observations: Any
    actions: Any
    writer: Any
    measures: Any
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    ended: Any
    obs: Any
    pixels: Any
    world: Any
    start: Any
    valid: Any
    legal: Any
    position: Any
    neighbours: Any

    def final(self, t: int) -> int:
        return self.steps + 1 + t

    def note_mask(self) -> None:
        _note_mask(self.writer)


class StepWriter:
    """Compiles an adapter's step for one rollout."""

    def __init__(self, rollout: Rollout) -> None:
        self.rollout = rollout

    def __call__(self, adapter: Value) -> None:
        rollout = self.rollout
        steps, envs = _link("steps", rollout.steps), _link("envs", rollout.envs)
        fields = {"steps": integer(steps), "writer": Const(self)}
        fields |= {"observations": Const(rollout.observations), "actions": Const(rollout.actions)}
        fields["measures"] = Record((Const(self), self._measured("values"), self._measured("given")), MeasuresView)
        fields |= {
            name: _linked(name, rollout.record[name], envs) for name in RolloutView._fields if name not in fields
        }
        view = Record(tuple(fields[name] for name in RolloutView._fields), RolloutView)
        call(adapter.cls.step, adapter, view, integer(code.load(code.words + 8 * heaps.STEP)))

    def _measured(self, name: str) -> Array:
        """A new name moves and widens these arrays, so both are looked up anew."""
        rollout, dtype = self.rollout, getattr(self.rollout.measures, name).dtype
        data = code.link((name, "data"), lambda: address_of(getattr(rollout.measures, name)))
        width = code.link("measures", lambda: rollout.measures.values.shape[-1])
        shape = _link("steps", rollout.steps), _link("envs", rollout.envs), rollout.agents, width
        slot = width * dtype.itemsize
        return Array(
            dtype, shape, (slot * rollout.agents * shape[1], slot * rollout.agents, slot, dtype.itemsize), data, 0
        )


def _link(key: Hashable, word: int) -> Int:
    return code.link(key, word.__int__)


def _linked(name: str, array: np.ndarray, envs: Int) -> Array:
    inner = array.shape[2:]
    strides = [array.itemsize * math.prod(inner[axis:]) for axis in range(len(inner) + 1)]
    rows, data = _link((name, "rows"), len(array)), _link((name, "data"), address_of(array))
    return Array(array.dtype, (rows, envs, *inner), (envs * strides[0], *strides), data, 0)


@primitive()
def _column_of(writer: Value, name: Value) -> Value:
    return Const(writer.value.rollout.measures.column(_known(name)))


@primitive()
def _column_of_entry(writer: Value, name: Value, k: Value, count: Value) -> Value:
    measures = writer.value.rollout.measures
    if isinstance(k, Const):
        return Const(measures.column(f"{_known(name)}/{k.value}"))
    columns = measures.entries(_known(name), count.value if isinstance(count, Const) else MOST_ENTRIES)
    return call(_among, Const(columns), k)


def _among(columns: np.ndarray, k: int) -> int:
    assert k >= 0
    return int(columns[k])


def _known(name: Value) -> str:
    code.guard(isinstance(name, Const) and isinstance(name.value, str), "an info whose keys are made up as it plays")
    return str(name.value)


@primitive()
def _note_mask(writer: Value) -> Value:
    writer.value.rollout.note_mask()
    return NONE
