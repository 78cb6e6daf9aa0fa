"""New arrays from the entries of others: joined, split, shifted, repeated and padded."""

import operator
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import arrays
from upswing.compiler.env_frontend.containers import sealed
from upswing.compiler.env_frontend.library.numpy_indexing import on_axis
from upswing.compiler.env_frontend.library.numpy_shapes import both
from upswing.compiler.env_frontend.rules import primitive, written_as
from upswing.compiler.env_frontend.values import Const, Value
from upswing.compiler.env_frontend.walk import walk


@primitive(splits=1)
def _with_common_dtype(parts: Value, then: Value) -> Value:
    return arrays.with_dtype_for(parts, lambda dtype: walk.call(then, [Const(dtype)], {}))


@written_as(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    def join(common: Any) -> Any:
        assert dtype is None or np.can_cast(common, dtype, "same_kind")
        kind = common if dtype is None else dtype
        parts = [_part(each, kind, axis) for each in arrays]
        shape, end = list(parts[0].shape), 0
        shape[axis or 0] = sum([part.shape[axis or 0] for part in parts])
        made = np.empty(shape, kind)
        for part in parts:
            source = part.swapaxes(0, axis or 0)
            target = made.swapaxes(0, axis or 0)[end : end + len(source)]
            assert target.shape == source.shape
            target[...] = source
            end += len(source)
        return made

    return _put(_with_common_dtype(arrays, join), out)


def _put(made: Any, out: Any) -> Any:
    if out is None:
        return made
    assert out.shape == made.shape
    np.copyto(out, made)
    return out


def _part(given: Any, dtype: Any, axis: Any) -> Any:
    """An array is converted as it is copied. An empty list would make the whole one of float64."""
    part = given if isinstance(given, np.ndarray) else np.asarray(given, dtype)
    assert isinstance(given, np.ndarray) or dtype == np.float64 or part.size
    return part.ravel() if axis is None else part


@written_as(np.stack)
def _stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    assert len(arrays)
    made = np.array(arrays)
    assert dtype is None or np.can_cast(made.dtype, dtype, "same_kind")
    made = np.asarray(made, dtype)
    return _put(np.moveaxis(made, 0, axis).copy() if axis else made, out)


@written_as(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [np.atleast_1d(part) for part in tup]
    return np.concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


written_as(np.append)(lambda arr, values, axis=None: np.concatenate((arr, values), axis))
written_as(np.vstack)(lambda tup, *, dtype=None: np.concatenate([np.atleast_2d(a) for a in tup], dtype=dtype))
written_as(np.dstack)(
    lambda tup: np.concatenate([a if np.ndim(a) > 2 else np.atleast_2d(a)[..., None] for a in tup], 2)
)
written_as(np.column_stack)(lambda tup: np.concatenate([a if np.ndim(a) > 1 else np.atleast_2d(a).T for a in tup], 1))


@written_as(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if np.ndim(indices_or_sections):
        ends = [0, *indices_or_sections, ary.shape[axis]]
    else:
        size, rest = divmod(ary.shape[axis], indices_or_sections)
        assert not rest and indices_or_sections > 0
        ends = [k * size for k in range(indices_or_sections + 1)]
    return [ary[on_axis(ary.ndim, axis, slice(ends[k], ends[k + 1]))] for k in range(len(ends) - 1)]


@written_as(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    if isinstance(axis, tuple):
        for k, one in enumerate(axis):
            assert np.shape(shift) in ((), (len(axis),))
            a = np.roll(a, shift[k] if np.ndim(shift) else shift, one)
        return a
    made = np.empty(a.shape, a.dtype)
    source, target = (a.ravel(), made.ravel()) if axis is None else (a.swapaxes(axis, -1), made.swapaxes(axis, -1))
    cut = operator.index(shift) % (source.shape[-1] or 1)
    target[..., cut:] = source[..., : source.shape[-1] - cut]
    target[..., :cut] = source[..., source.shape[-1] - cut :]
    return made


@written_as(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr = np.ravel(arr) if axis is None else np.asarray(arr)
    kept = np.ones(arr.shape[axis or 0], bool)
    kept[obj if isinstance(obj, slice | list) else np.asarray(obj)] = False
    return arr[on_axis(arr.ndim, axis or 0, kept)]


@written_as(np.insert)
def _insert(arr: Any, obj: int, values: Any, axis: Any = None) -> Any:
    arr = np.ravel(arr) if axis is None else np.asarray(arr)
    assert np.ndim(obj) == 0 and -len(arr) <= obj <= len(arr) and not axis
    new = np.array(values, arr.dtype, ndmin=arr.ndim)
    return np.concatenate((arr[:obj], np.broadcast_to(new, (len(new), *arr.shape[1:])), arr[obj:]))


@written_as(*both("repeat"))
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a = np.ravel(a) if axis is None else np.asarray(a)
    size = a.shape[axis or 0]
    counts = np.broadcast_to(repeats, size)
    assert counts.dtype.kind == "i" and (counts >= 0).all()
    places, end = np.empty(counts.sum() if np.ndim(repeats) else size * repeats, int), 0
    for k in range(size):
        places[end : end + counts[k]] = k
        end += int(counts[k])
    return a[on_axis(a.ndim, axis or 0, places)]


@written_as(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    reps = reps if np.ndim(reps) else (reps,)
    made = np.array(A, ndmin=len(reps))
    for axis, times in enumerate(reps, -len(reps)):
        assert times >= 0
        made = made[on_axis(made.ndim, axis, np.arange(made.shape[axis] * times) % made.shape[axis])]
    return made


@written_as(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    array = np.asarray(array)
    widths = (
        pad_width if np.ndim(pad_width) > 1 else [pad_width if np.ndim(pad_width) else (pad_width,) * 2] * array.ndim
    )
    assert len(widths) == array.ndim and np.min(pad_width) >= 0 and mode in ("constant", "edge", "wrap")
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            size = array.shape[axis]
            places = np.arange(size + before + after) - before
            array = array[on_axis(array.ndim, axis, places % size if mode == "wrap" else places.clip(0, size - 1))]
        return array
    assert np.ndim(constant_values) == 0
    shape = [before + array.shape[axis] + after for axis, (before, after) in enumerate(widths)]
    made = np.full(shape, constant_values, array.dtype)
    made[sealed([slice(before, before + array.shape[axis]) for axis, (before, _) in enumerate(widths)])] = array
    return made
