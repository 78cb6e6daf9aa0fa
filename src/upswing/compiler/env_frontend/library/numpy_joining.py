"""New arrays from the entries of others: joined, split, shifted, repeated and padded."""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.arrays import Shape, shape_of
from upswing.compiler.env_frontend.data.containers import iterate, known_items, sealed
from upswing.compiler.env_frontend.data.scalars import FLOAT, as_index
from upswing.compiler.env_frontend.emit.flow import each, switch
from upswing.compiler.env_frontend.emit.ir import Int, Local, code, less
from upswing.compiler.env_frontend.emit.rules import call, constant, rule, written_as
from upswing.compiler.env_frontend.emit.temporaries import new_array
from upswing.compiler.env_frontend.emit.values import NONE, Const, Number, Ref, Value, integer, is_none
from upswing.compiler.env_frontend.library.numpy_creation import ZERO, dtype_from
from upswing.compiler.env_frontend.library.numpy_indexing import on_axis
from upswing.compiler.env_frontend.library.numpy_shapes import both, flat_unless, reshaped, with_shape


@rule(np.concatenate)
def _concatenate(parts: Value, axis: Value = ZERO, out: Value = NONE, *, dtype: Value = NONE) -> Value:
    def join(common: np.dtype, first: Shape) -> Value:
        kind, k = dtype_from(dtype, common), normalize_axis_index(constant(axis) or 0, len(first))
        code.guard(bool(np.can_cast(common, kind, "same_kind")), f"a result that does not fit an array of {kind}")

        def extent(part: Value) -> Int:
            if isinstance(part, Ref) and kind != FLOAT and is_none(dtype):  # With no items it would be of float64.
                code.guard(less(0, shape_of(part)[0]), "an array made from an empty list: give it a dtype")
            code.guard(part.cls not in (int, float), "a Python number among arrays that are joined")
            shape = [math.prod(shape_of(part))] if is_none(axis) else shape_of(part)
            code.guard(len(shape) == len(first), "arrays whose shapes do not fit together")
            return shape[k]

        def put(part: Value, start: Int) -> Int:
            size = extent(part)
            room = made.view([*first[:k], size, *first[k + 1 :]], made.strides, start * made.strides[k])
            arrays.fill(reshaped(room, shape_of(part)) if is_none(axis) else room, part)
            return size

        made = new_array(kind, [*first[:k], _end_to_end(parts, lambda part, _: extent(part)), *first[k + 1 :]])
        _end_to_end(parts, put)
        return made if is_none(out) else call(_put, made, out)

    if isinstance(axis, Number):  # As `hstack` gives for parts whose number of axes varies.
        return switch(as_index(axis), {k: partial(_concatenate, parts, Const(k), out, dtype=dtype) for k in (0, 1)})
    shape = Const((1,)) if is_none(axis) else call(_shape_of_first, parts)
    return each(shape, lambda one: arrays.with_dtype_for(parts, lambda common: with_shape(one, partial(join, common))))


def _shape_of_first(parts: Any) -> Any:
    return np.shape(parts[0])


def _end_to_end(parts: Value, place: Callable[[Value, Int], Int]) -> Int:
    """`place(part, start)` gives the length of each. The total is known now if they all are."""

    def after(start: Int, part: Value) -> Int:
        return start + as_index(each(part, lambda one: integer(place(one, start))))

    if (items := known_items(parts)) is not None:
        return functools.reduce(after, items, 0)
    end = Local(first=0)
    iterate(parts, lambda part: end.set(after(end.get(), part)))
    return end.get()


def _put(made: Any, out: Any) -> Any:
    assert out.shape == made.shape
    np.copyto(out, made)
    return out


@written_as(np.stack)
def _stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    assert len(arrays)
    made = np.array(arrays)
    assert dtype is None or np.can_cast(made.dtype, dtype, "same_kind")
    made = np.asarray(made, dtype)
    made = np.moveaxis(made, 0, axis).copy() if axis else made
    return made if out is None else _put(made, out)


@written_as(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [np.atleast_1d(part) for part in tup]
    return np.concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@written_as(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([np.asarray(part) if np.isscalar(part) else part for part in (arr, values)], axis)


written_as(np.vstack)(lambda tup, *, dtype=None: np.concatenate([np.atleast_2d(a) for a in tup], dtype=dtype))
written_as(np.dstack)(lambda tup: np.concatenate([_with_depth(a) for a in tup], 2))
written_as(np.column_stack)(lambda tup: np.concatenate([a if np.ndim(a) > 1 else np.atleast_2d(a).T for a in tup], 1))


def _with_depth(a: Any) -> Any:
    return a if np.ndim(a) > 2 else np.atleast_2d(a)[..., None]


@written_as(np.block)
def _block(arrays: Any) -> Any:
    assert isinstance(arrays, list) and not isinstance(arrays[0], tuple)
    if not isinstance(arrays[0], list):
        return np.concatenate([np.atleast_1d(part) for part in arrays], -1)
    return np.concatenate([np.concatenate([np.atleast_2d(part) for part in row], -1) for row in arrays], -2)


@written_as(type(np.r_).__getitem__)
def _shorthand(self: Any, key: Any) -> Any:
    """`np.r_[a, b]` and `np.c_[a, b]`, whose dtype gives way to arrays' as in arithmetic."""
    given = key if isinstance(key, tuple) else (key,)
    dtype = np.result_type(*[part if np.isscalar(part) else np.asarray(part) for part in given])
    assert self is np.r_ or self is np.c_
    parts = [np.array(part, dtype, ndmin=1) for part in given]
    return np.concatenate(parts) if self is np.r_ else np.column_stack(parts)


@written_as(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if np.ndim(indices_or_sections):
        ends = [0, *indices_or_sections, ary.shape[axis]]
    else:
        size, rest = divmod(ary.shape[axis], sections := operator.index(indices_or_sections))
        assert not rest and sections > 0
        ends = [k * size for k in range(sections + 1)]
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
    arr = flat_unless(axis, arr)
    kept = np.ones(arr.shape[axis or 0], bool)
    kept[obj if isinstance(obj, slice | list) else np.asarray(obj)] = False
    return arr[on_axis(arr.ndim, axis or 0, kept)]


@written_as(np.insert)
def _insert(arr: Any, obj: int, values: Any, axis: Any = None) -> Any:
    arr = flat_unless(axis, arr)
    assert np.ndim(obj) == 0 and -len(arr) <= obj <= len(arr) and not axis
    new = np.array(values, arr.dtype, ndmin=arr.ndim)
    return np.concatenate((arr[:obj], np.broadcast_to(new, (len(new), *arr.shape[1:])), arr[obj:]))


@written_as(*both("repeat"))
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a = flat_unless(axis, a)
    size = a.shape[axis or 0]
    counts = np.broadcast_to(repeats, size)
    assert counts.dtype.kind == "i" and (counts >= 0).all()
    places, end = np.empty(counts.sum() if np.ndim(repeats) else size * operator.index(repeats), int), 0
    for k in range(size):
        start, end = end, end + int(counts[k])
        places[start:end] = k
    return a[on_axis(a.ndim, axis or 0, places)]


@written_as(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    reps = reps if np.ndim(reps) else (reps,)
    made = np.array(A, ndmin=len(reps))
    for axis, times in enumerate(reps, -len(reps)):
        assert times >= 0
        made = made[on_axis(made.ndim, axis, np.arange(made.shape[axis] * operator.index(times)) % made.shape[axis])]
    return made


@written_as(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    array, pair = np.asarray(array), pad_width if np.ndim(pad_width) else (pad_width, pad_width)
    widths = pad_width if np.ndim(pad_width) > 1 else [pair] * array.ndim
    assert len(widths) == array.ndim and np.min(pad_width) >= 0 and np.asarray(pad_width).dtype.kind == "i"
    assert mode in ("constant", "edge", "wrap")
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
