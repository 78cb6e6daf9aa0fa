"""What compiled code does in place of those of an adapter's calls that are written for NumPy's speed."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.emit.rules import call, rule, written_as
from upswing.compiler.env_frontend.emit.values import Array, Value
from upswing.envs.tasks.forms import as_whole_numbers
from upswing.nn.spaces.actions import ActionLayout
from upswing.nn.spaces.leaves import Path, SpaceLeaf, parts_of


@written_as(ActionLayout.for_each)
def _for_each(layout: ActionLayout, rows: np.ndarray, slot: int = 0) -> list[Any]:
    return [layout.for_one(row, slot) for row in rows]


@written_as(ActionLayout.for_one)
def _for_one(layout: ActionLayout, row: np.ndarray, slot: int = 0) -> Any:
    for role, space in enumerate(layout.spaces[:-1]):
        if layout.role[slot] == role:
            return _assembled(layout, row, layout.leaves_by_role[role], space, ())
    return _assembled(layout, row, layout.leaves_by_role[-1], layout.spaces[-1], ())


def _assembled(layout: ActionLayout, row: np.ndarray, leaves: list[SpaceLeaf], space: Any, path: Path) -> Any:
    if isinstance(space, Dict):
        return {key: _assembled(layout, row, leaves, part, (*path, key)) for key, part in parts_of(space)}
    if isinstance(space, Tuple):
        return tuple([_assembled(layout, row, leaves, part, (*path, key)) for key, part in parts_of(space)])
    (leaf,) = [leaf for leaf in leaves if leaf.path == path]
    return _decoded(layout, row, leaf)


def _decoded(layout: ActionLayout, row: np.ndarray, leaf: SpaceLeaf) -> Any:
    space, first = leaf.space, leaf.columns.start
    if isinstance(space, Discrete):
        return int(row[first]) + leaf.start
    if not isinstance(space, Box):
        return (row[leaf.columns].astype(np.int64) + leaf.start).astype(space.dtype).reshape(space.shape)
    made = np.empty(leaf.size, space.dtype)
    for k in range(first, first + leaf.size):
        value = np.minimum(np.maximum(layout.shift[k] + layout.scale[k] * row[k], layout.low[k]), layout.high[k])
        made[k - first] = value if space.dtype.kind == "f" else np.rint(value)
    return made.reshape(space.shape)


@written_as(ActionLayout.is_playable)
def _is_playable(layout: ActionLayout, row: np.ndarray) -> bool:
    return all(row[own].any() for own in layout.logit_slices)


class _WholeNumbers(Array):
    pass


@rule(as_whole_numbers)
def _as_whole_numbers(floats: Array) -> Value:
    return _WholeNumbers(floats.dtype, floats.shape, floats.strides, floats.data, floats.block)


@arrays.unwrapped.register
def _entry_of_whole_numbers(array: _WholeNumbers) -> Value:
    return array if array.shape else call(_whole_if_it_is, arrays.entry(array, ()))


def _whole_if_it_is(entry: Any) -> Any:
    return np.int64(entry) if entry == np.floor(entry) else entry
