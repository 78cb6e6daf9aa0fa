"""The rollout as an adapter's compiled code sees it: the same arrays, wherever they lie and whatever their size."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from upswing.compiler.env_frontend.emit.ir import Int, code
from upswing.compiler.env_frontend.emit.rules import call, primitive
from upswing.compiler.env_frontend.emit.values import NONE, Array, Const, Record, Value, integer
from upswing.compiler.env_frontend.state.objects import address_of
from upswing.compiler.kernels import heaps
from upswing.envs.rollout import Rollout

MOST_NUMBERS = 63  # In an info. One word has a bit for each.


class RolloutView(NamedTuple):
    """As much of a `Rollout` as adapters use. `numbers [T, B, names]` and `has_numbers [T, B]` stand for its infos."""

    steps: int
    observations: Any
    actions: Any
    writer: Any
    numbers: Any
    has_numbers: Any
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

    def keep_info(self, t: int, b: int, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            column = _column_for(self.writer, name)
            self.numbers[t, b, column] = number
            self.has_numbers[t, b] |= 1 << column

    def note_mask(self) -> None:
        _note_mask(self.writer)


class StepWriter:
    """Compiles an adapter's step for one rollout."""

    def __init__(self, rollout: Rollout) -> None:
        self.rollout, self.names = rollout, list[str]()
        self._numbers = np.zeros((*rollout.ended.shape, MOST_NUMBERS))
        self.has_numbers = np.zeros(rollout.ended.shape, np.int64)

    def __call__(self, adapter: Value) -> None:
        rollout = self.rollout
        steps, envs = _link("steps", rollout.steps), _link("envs", rollout.envs)
        fields = {"steps": integer(steps), "writer": Const(self)}
        fields |= {"observations": Const(rollout.observations), "actions": Const(rollout.actions)}
        arrays = rollout.record | {"numbers": self._numbers, "has_numbers": self.has_numbers}
        fields |= {name: _linked(name, arrays[name], envs) for name in RolloutView._fields if name not in fields}
        view = Record(tuple(fields[name] for name in RolloutView._fields), RolloutView)
        call(adapter.cls.step, adapter, view, integer(code.load(code.words + 8 * heaps.STEP)))

    def take_infos(self) -> None:
        """Move those that compiled code has kept into the rollout."""
        steps, envs = self.has_numbers.nonzero()
        flags, rows = self.has_numbers[steps, envs].tolist(), self._numbers[steps, envs, : len(self.names)].tolist()
        for t, b, bits, row in zip(steps.tolist(), envs.tolist(), flags, rows, strict=True):
            self.rollout.infos[t, b] = {name: row[k] for k, name in enumerate(self.names) if bits >> k & 1}
        self.has_numbers[:] = 0


def _link(key: Hashable, word: int) -> Int:
    return code.link(key, word.__int__)


def _linked(name: str, array: np.ndarray, envs: Int) -> Array:
    inner = array.shape[2:]
    strides = [array.itemsize * math.prod(inner[axis:]) for axis in range(len(inner) + 1)]
    rows, data = _link((name, "rows"), len(array)), _link((name, "data"), address_of(array))
    return Array(array.dtype, (rows, envs, *inner), (envs * strides[0], *strides), data, 0)


@primitive()
def _column_for(writer: Value, name: Value) -> Value:
    names = writer.value.names
    if name.value not in names:
        names.append(name.value)
    code.guard(names.index(name.value) < MOST_NUMBERS, f"an info with over {MOST_NUMBERS} numbers")
    return Const(names.index(name.value))


@primitive()
def _note_mask(writer: Value) -> Value:
    writer.value.rollout.note_mask()
    return NONE
