"""Sums, extremes and statistics, over a whole array or some of its axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.arrays import address_in, as_array, each_index, entry
from upswing.compiler.env_frontend.data.containers import is_sequence, length
from upswing.compiler.env_frontend.data.scalars import as_number, cast, compute, converted
from upswing.compiler.env_frontend.emit.flow import branch, each
from upswing.compiler.env_frontend.emit.ir import Local, Reg, code, equal, is_exactly, less
from upswing.compiler.env_frontend.emit.rules import call, rule, written_as
from upswing.compiler.env_frontend.emit.temporaries import new_array
from upswing.compiler.env_frontend.emit.values import NONE, Array, Const, Number, Ref, Value, is_none, llvm_type
from upswing.compiler.env_frontend.library.numpy_arithmetic import entrywise
from upswing.compiler.env_frontend.library.numpy_creation import FALSE, ZERO, dtype_from
from upswing.compiler.env_frontend.library.numpy_shapes import axes_from, both, flat_unless, reshaped

LANES = 8
COUNT = type(np.count_nonzero(0))  # Python's int before NumPy 2.3.


def _reduce(
    ufunc: Any, a: Value, axis: Value = NONE, dtype: Value = NONE, *, keepdims: Value = FALSE, initial: Value = NONE
) -> Value:
    def reduce(one: Value) -> Value:
        array = as_array(one)
        result = ufunc.reduce(np.zeros(1, array.dtype), dtype=dtype_from(dtype)).dtype
        first = Const(ufunc.identity) if is_none(initial) else as_number(initial)
        return _reduced(ufunc, first, array, sorted(axes_from(axis, array)), result, keepdims.value)

    # A list with no items gives an array of float64, whatever it holds at other times.
    if isinstance(a, Ref) and is_sequence(a) and (ufunc.identity is not None or not is_none(initial)):
        return branch(equal(length(a), 0), lambda: reduce(Const(())), lambda: arrays.with_arrays([a], reduce))
    return arrays.with_arrays([a], reduce)


def _reduced(ufunc: Any, first: Value, array: Array, axes: Sequence[int], dtype: np.dtype, keepdims: bool) -> Value:
    """If `first` is None, each result starts from its first entry."""
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(array.shape) if keepdims or axis in kept]
    adds_rows = ufunc is np.add and dtype.kind == "f" and len(array.shape) - 1 in axes
    array = arrays.transposed(array, [*kept, *axes])
    outer, inner = array.shape[: len(kept)], array.shape[len(kept) :]
    code.guard(not is_none(first) or less(0, math.prod(inner)), "the extreme of an empty array")

    def total(index: Sequence[Any]) -> Value:
        offset = sum(k * stride for k, stride in zip(index, array.strides, strict=False))
        part = array.view(inner, array.strides[len(kept) :], offset)
        start = cast(entry(part, []), dtype) if is_none(first) else converted(first, dtype)
        if adds_rows:
            row = reshaped(part, [part.size])
            return each(row, lambda one: Number(compute("add", dtype, [start, _sum_in_lanes(one, dtype)]), dtype.type))
        return Number(_fold(ufunc.__name__, start, part, dtype), dtype.type)

    if not shape:
        return total([])
    made = new_array(dtype, outer)
    with each_index(outer) as index:
        code.store(address_in(made, index), total(index).reg)
    return reshaped(made, shape) if keepdims else made


def _fold(name: str, first: Reg, array: Array, dtype: np.dtype) -> Reg:
    total = Local(first.type, first)
    with each_index(array.shape) as index:
        total.set(compute(name, dtype, [total.get(), cast(entry(array, index), dtype)]))
    return total.get()


def _sum_in_lanes(row: Array, dtype: np.dtype) -> Reg:
    """In NumPy's own order for up to 128 entries, in which ten tenths make exactly 1."""

    def add(a: Reg, b: Reg) -> Reg:
        return compute("add", dtype, [a, b])

    (size,), (stride,) = row.shape, row.strides
    total, rounds = converted(ZERO, dtype), size // LANES
    if not is_exactly(rounds, 0):
        lanes = [Local(llvm_type(dtype), total) for _ in range(LANES)]
        with code.count_to(rounds) as k:
            for place, lane in enumerate(lanes):
                lane.set(add(lane.get(), cast(entry(row, [k * LANES + place]), dtype)))
        sums = [lane.get() for lane in lanes]
        while len(sums) > 1:
            sums = list(map(add, sums[::2], sums[1::2]))
        total = sums[0]
    return _fold("add", total, row.view([size - rounds * LANES], [stride], rounds * LANES * stride), dtype)


def _reduce_as_it_is(ufunc: Any, a: Value, axis: Value = NONE, **options: Value) -> Value:
    """For the functions whose third parameter is no dtype."""
    return _reduce(ufunc, a, axis, NONE, **options)


rule(*both("sum"))(partial(_reduce, np.add))
rule(*both("prod"))(partial(_reduce, np.multiply))
rule(*both("all"))(partial(_reduce_as_it_is, np.logical_and))
rule(*both("any"))(partial(_reduce_as_it_is, np.logical_or))
rule(*both("max"), np.amax)(partial(_reduce_as_it_is, np.maximum))
rule(*both("min"), np.amin)(partial(_reduce_as_it_is, np.minimum))


@rule(np.ufunc.reduce)
def _ufunc_reduce(ufunc: Value, array: Value, axis: Value = ZERO, **options: Value) -> Value:
    return _reduce(ufunc.value, array, axis, **options)


@written_as(np.ufunc.accumulate)
def _accumulate(ufunc: Any, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    array = np.asarray(array)
    made = array.astype(ufunc.reduce(np.zeros(1, array.dtype)).dtype if dtype is None else dtype)
    rows = made.swapaxes(0, axis)
    for k in range(1, len(rows)):
        rows[k] = ufunc(rows[k - 1], rows[k])
    return made


def _running(ufunc: Any, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return ufunc.accumulate(flat_unless(axis, a), axis or 0, dtype)


written_as(*both("cumsum"))(lambda a, axis=None, dtype=None: _running(np.add, a, axis, dtype))
written_as(*both("cumprod"))(lambda a, axis=None, dtype=None: _running(np.multiply, a, axis, dtype))
written_as(np.ptp)(lambda a, axis=None: np.max(a, axis) - np.min(a, axis))
written_as(*both("trace"))(lambda a, offset=0: np.diagonal(a, offset).sum())


@written_as(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None) -> Any:
    count = np.asarray(a, bool).sum(axis)
    return COUNT(count) if axis is None else count


@written_as(np.apply_along_axis)
def _by_rows(func1d: Any, axis: int, arr: Any) -> Any:
    rows = np.moveaxis(arr, axis, -1)
    if rows.ndim == 1:
        return np.asarray(func1d(rows))
    first = _by_rows(func1d, -1, rows[0])
    made = np.empty((len(rows), *first.shape), first.dtype)
    made[0] = first
    for k in range(1, len(rows)):
        made[k] = _by_rows(func1d, -1, rows[k])
    assert made.ndim <= rows.ndim
    return np.moveaxis(made, -1, axis) if made.ndim == rows.ndim else made


# Statistics


@written_as(*both("mean"))
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    total = a.sum(axis, float if dtype is None and a.dtype.kind != "f" else dtype, keepdims=keepdims)
    assert total.dtype.kind == "f"
    return total / (a.size // total.size)


@written_as(*both("var"))
def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    total = np.square(a - a.mean(axis, keepdims=True)).sum(axis, keepdims=keepdims)
    return total / max(a.size // total.size - int(ddof), 0)


written_as(*both("std"))(lambda a, axis=None, **options: np.sqrt(np.var(a, axis, **options)))


@written_as(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    a, weights = np.asarray(a), np.asarray(weights)
    assert a.shape == weights.shape
    dtype = np.result_type(a, weights) if a.dtype.kind == "f" else np.float64
    total = weights.sum(axis, dtype)
    assert np.all(total)
    return np.multiply(a, weights, dtype=dtype).sum(axis) / total


@written_as(np.median)
def _median(a: Any, axis: Any = None) -> Any:
    ordered = np.moveaxis(np.sort(a, axis), axis or 0, 0)
    return ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean(0)


@written_as(np.quantile)
def _quantile(a: Any, q: Any) -> Any:
    ordered = np.sort(a, None)
    assert ordered.dtype != bool and np.isfinite(ordered).all() and np.asarray(q).dtype == float

    def at(fraction: Any) -> Any:
        assert 0 <= fraction <= 1
        below = math.floor(place := (len(ordered) - 1) * fraction)
        low, high, share = ordered[below], ordered[min(below + 1, len(ordered) - 1)], place - below
        return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)

    return at(q) if type(q) is float else entrywise(at, float, q)


written_as(np.percentile)(lambda a, q: np.quantile(a, q / 100 if type(q) in (int, float) else np.divide(q, 100)))


def _without_nan(reduce: Any, a: Any) -> Any:
    flat = np.ravel(a)
    return reduce(flat[flat == flat])


for _name in ("sum", "mean", "std", "min", "max"):
    rule(getattr(np, f"nan{_name}"))(partial(call, _without_nan, Const(getattr(np, _name))))


@written_as(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    x = np.asarray(x)
    assert x.ndim == 1 and x.dtype.kind != "f" and minlength >= 0 and (weights is None or len(weights) == len(x) > 0)
    counts = np.zeros(max(minlength, int(x.max()) + 1 if len(x) else 0), int if weights is None else float)
    for k in range(len(x)):
        assert x[k] >= 0
        counts[int(x[k])] += 1 if weights is None else weights[k]
    return counts
