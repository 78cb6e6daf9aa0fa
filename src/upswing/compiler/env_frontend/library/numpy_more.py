"""NumPy's other functions, in plain Python over those of `numpy_core`. A failed assertion leaves the step to NumPy."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.containers import sealed
from upswing.compiler.env_frontend.library.builtins import indexable
from upswing.compiler.env_frontend.library.numpy_core import both, common_dtype
from upswing.compiler.env_frontend.rules import written_as

# Making arrays


@written_as(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    made = np.empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype)
    made[...] = fill_value
    return made


@written_as(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    a = np.asarray(a)
    return np.full(a.shape, fill_value, a.dtype if dtype is None else dtype)


written_as(np.ones)(lambda shape, dtype=None: np.full(shape, 1, float if dtype is None else dtype))
written_as(np.zeros_like, np.empty_like)(lambda a, dtype=None: np.full_like(a, 0, dtype))
written_as(np.ones_like)(lambda a, dtype=None: np.full_like(a, 1, dtype))


@written_as(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    made = np.empty(
        max(0, int(np.ceil((stop - start) / step))),
        type(0 if dtype else start + stop + step) if dtype is None else dtype,
    )
    for k in range(len(made)):
        made[k] = start + k * step
    return made


@written_as(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    assert num > 1 and np.ndim(start) == np.ndim(stop) == 0
    made = np.arange(num) * ((float(stop) - float(start)) / (num - endpoint)) + start
    if endpoint:
        made[-1] = stop
    return made


written_as(np.eye, np.identity)(lambda n, *, dtype=float: (np.arange(n)[:, None] == np.arange(n)).astype(dtype))


@written_as(np.ndarray.fill)
def _fill(a: Any, value: Any) -> None:
    a[...] = value


@written_as(np.copyto)
def _copy_to(dst: Any, src: Any) -> None:
    dst[...] = src


@written_as(np.ndarray.tolist)
def _to_list(a: Any) -> Any:
    return [row.tolist() for row in a] if a.ndim else a.item()


# Moving entries about

written_as(np.ndarray.flatten)(lambda a: a.ravel().copy())
written_as(np.atleast_1d)(lambda a: np.array(a, copy=None, ndmin=1))
written_as(np.atleast_2d)(lambda a: np.array(a, copy=None, ndmin=2))


def _on_axis(ndim: int, axis: int, index: Any) -> Any:
    """The key that applies `index` to one axis."""
    assert -ndim <= axis < ndim
    return (slice(None),) * (axis % ndim) + (index,)


@written_as(np.expand_dims)
def _expand_dims(a: Any, axis: int) -> Any:
    a = np.asarray(a)
    return a[_on_axis(a.ndim + 1, axis, None)]


@written_as(np.moveaxis)
def _move_axis(a: Any, source: int, destination: int) -> Any:
    others, place = [axis for axis in range(a.ndim) if axis != source % a.ndim], destination % a.ndim
    return a.transpose(others[:place] + [source] + others[place:])  # noqa: RUF005


@written_as(*both("swapaxes"))
def _swap_axes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return a.transpose(order)


@written_as(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    m, backward = np.asarray(m), slice(None, None, -1)
    return m[(backward,) * m.ndim if axis is None else _on_axis(m.ndim, axis, backward)]


written_as(np.fliplr)(lambda m: np.flip(m, 1))
written_as(np.flipud)(lambda m: np.flip(m, 0))


@written_as(np.rot90)
def _rot90(m: Any, k: int = 1) -> Any:
    k %= 4
    if k % 2:
        return np.swapaxes(np.flip(m, 1), 0, 1) if k == 1 else np.flip(np.swapaxes(m, 0, 1), 1)
    return np.flip(np.flip(m, 0), 1) if k else m[:]


@written_as(*both("take"))
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    return np.copy(a.ravel()[indices] if axis is None else a[_on_axis(a.ndim, axis, indices)])[()]


@written_as(np.roll)
def _roll(a: Any, shift: int, axis: Any = None) -> Any:
    a = np.asarray(a)
    if axis is None and a.ndim != 1:
        return np.roll(a.ravel(), shift).reshape(a.shape)
    made = np.empty(a.shape, a.dtype)
    source, target = np.moveaxis(a, axis or 0, 0), np.moveaxis(made, axis or 0, 0)
    for k in range(len(source)):
        target[(k + shift) % len(source)] = source[k]
    return made


@written_as(np.concatenate)
def _concatenate(parts: Any, axis: Any = 0, dtype: Any = None) -> Any:
    parts = [np.ravel(part) if axis is None else np.asarray(part) for part in parts]
    shape, axis, end = list(parts[0].shape), axis or 0, 0
    shape[axis] = sum(part.shape[axis] for part in parts)
    made = np.empty(shape, common_dtype(parts) if dtype is None else dtype)
    for part in parts:
        target = made[_on_axis(made.ndim, axis, slice(end, end + part.shape[axis]))]
        assert target.shape == part.shape
        target[...] = part
        end += part.shape[axis]
    return made


written_as(np.append)(lambda arr, values, axis=None: np.concatenate((arr, values), axis))
written_as(np.stack)(
    lambda arrays, axis=0, dtype=None: np.concatenate([np.expand_dims(a, axis) for a in arrays], axis, dtype)
)
written_as(np.vstack)(lambda tup, dtype=None: np.concatenate([np.atleast_2d(a) for a in tup], 0, dtype))
written_as(np.column_stack)(
    lambda tup: np.concatenate([np.asarray(a) if np.ndim(a) > 1 else np.array(a, ndmin=2).T for a in tup], 1)
)


@written_as(np.hstack)
def _hstack(tup: Any, dtype: Any = None) -> Any:
    parts = [np.atleast_1d(part) for part in tup]
    return np.concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype)


@written_as(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr = np.ravel(arr) if axis is None else np.asarray(arr)
    kept = np.ones(arr.shape[axis or 0], bool)
    kept[obj] = False
    return arr[_on_axis(arr.ndim, axis or 0, kept)]


@written_as(np.insert)
def _insert(arr: Any, obj: int, values: Any) -> Any:
    arr = np.ravel(arr)
    assert np.ndim(obj) == 0 and -len(arr) <= obj <= len(arr)
    return np.concatenate((arr[:obj], np.ravel(values), arr[obj:]), dtype=arr.dtype)


@written_as(*both("repeat"))
def _repeat(a: Any, repeats: int, axis: Any = None) -> Any:
    a = np.ravel(a) if axis is None else np.asarray(a)
    return np.take(a, np.arange(a.shape[axis or 0] * int(repeats)) // repeats, axis or 0)


@written_as(np.tile)
def _tile(a: Any, reps: Any) -> Any:
    reps = (reps,) if np.ndim(reps) == 0 else tuple(reps)
    a = np.array(a, ndmin=len(reps))
    for k, times in enumerate(reps):
        axis = k - len(reps)
        a = np.take(a, np.arange(a.shape[axis] * times) % a.shape[axis], axis)
    return a


@written_as(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    array = np.asarray(array)
    assert mode == "constant" and np.ndim(constant_values) == 0
    if np.ndim(pad_width) < 2:
        pad_width = [(pad_width, pad_width) if np.ndim(pad_width) == 0 else pad_width] * array.ndim
    shape = [size + before + after for size, (before, after) in zip(array.shape, pad_width, strict=True)]
    made = np.full(shape, constant_values, array.dtype)
    made[sealed([slice(before, before + size) for size, (before, _) in zip(array.shape, pad_width, strict=True)])] = (
        array
    )
    return made


@written_as(*both("diagonal"))
def _diagonal(a: Any) -> Any:
    assert np.ndim(a) == 2
    places = np.arange(min(a.shape))
    return a[places, places]


written_as(np.diag)(lambda v: np.diagonal(v) if np.ndim(v) == 2 else np.where(np.eye(len(v), dtype=bool), v, 0))
written_as(*both("trace"))(lambda a: np.diagonal(a).sum())

# Arithmetic


@written_as(*both("clip"))
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    least, most = a_min if min is None else min, a_max if max is None else max
    a = np.asarray(a)[()] if isinstance(a, int | float) else a
    a = a if least is None else np.maximum(a, least)
    a = a if most is None else np.minimum(a, most)
    return a if out is None else np.positive(a, out)


@written_as(*both("round"), np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    assert decimals >= 0
    if np.asarray(a).dtype.kind != "f":
        return np.positive(a)
    return np.rint(np.multiply(a, 10.0**decimals)) / 10.0**decimals if decimals else np.rint(a)


@written_as(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = np.asarray(x)
    if x.dtype.kind != "f":
        return x.copy()[()]
    most = np.finfo(x.dtype).max
    x = np.where(x == np.inf, most if posinf is None else posinf, np.where(np.isnan(x), nan, x))
    return np.where(x == -np.inf, -most if neginf is None else neginf, x)[()]


@written_as(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return (np.abs(np.subtract(a, b)) <= atol + rtol * np.abs(b)) & np.isfinite(b) | np.equal(a, b)


written_as(np.allclose)(lambda a, b, rtol=1e-5, atol=1e-8: bool(np.isclose(a, b, rtol, atol).all()))
written_as(np.array_equal)(lambda a1, a2: np.shape(a1) == np.shape(a2) and bool(np.equal(a1, a2).all()))
written_as(np.outer)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))
written_as(np.divmod)(lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)))


@written_as(np.cross)
def _cross(a: Any, b: Any) -> Any:
    assert np.shape(a) == np.shape(b) == (3,)
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


@written_as(np.diff)
def _diff(a: Any, *, axis: int = -1) -> Any:
    a = np.asarray(a)
    return a[_on_axis(a.ndim, axis, slice(1, None))] - a[_on_axis(a.ndim, axis, slice(-1))]


@written_as(np.interp)
def _interp(x: Any, xp: Any, fp: Any) -> Any:
    if np.ndim(x):
        return np.array([np.interp(each, xp, fp) for each in x], float)
    k = np.searchsorted(xp, x, "right") - 1
    if k < 0 or k == len(xp) - 1:
        return np.float64(fp[max(k, 0)])
    return np.float64((float(fp[k + 1]) - fp[k]) / (float(xp[k + 1]) - xp[k]) * (float(x) - xp[k]) + fp[k])


# Statistics


@written_as(*both("mean"))
def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    assert a.size
    total = a.sum(axis, None if a.dtype.kind == "f" else float, keepdims=keepdims)
    return total / (a.size // total.size)


@written_as(*both("var"))
def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    total = np.square(a - a.mean(axis, keepdims=True)).sum(axis, keepdims=keepdims)
    return total / max(a.size // total.size - ddof, 0)


written_as(*both("std"))(lambda a, axis=None, **options: np.sqrt(np.var(a, axis, **options)))
written_as(np.average)(
    lambda a, *, weights=None: np.mean(a) if weights is None else np.dot(a, weights) / np.sum(weights)
)
written_as(np.ptp)(lambda a, axis=None: np.max(a, axis) - np.min(a, axis))
written_as(np.count_nonzero)(lambda a, axis=None: np.not_equal(a, 0).sum(axis))


@written_as(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    x = x if x.dtype.kind == "f" else x.astype(float)
    assert ord is None or x.ndim == 1 or isinstance(axis, int)
    if ord is None or ord == 2:
        return np.sqrt(np.square(x).sum(axis, keepdims=keepdims))
    assert ord in (1, np.inf)
    return (np.sum if ord == 1 else np.max)(np.abs(x), axis, keepdims=keepdims)


@written_as(*both("cumsum"))
def _cumsum(a: Any, axis: Any = None) -> Any:
    a = np.ravel(a) if axis is None else np.asarray(a)
    made = a.astype(np.zeros(1, a.dtype).sum().dtype)
    rows = np.moveaxis(made, axis or 0, 0)
    for k in range(1, len(rows)):
        rows[k] += rows[k - 1]
    return made


@written_as(np.median)
def _median(a: Any) -> Any:
    ordered = np.sort(np.ravel(a))
    return ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean()


@written_as(np.bincount)
def _bincount(x: Any, *, minlength: int = 0) -> Any:
    counts = np.zeros(max(minlength, np.max(x) + 1 if len(x) else 0), int)
    for each in x:
        assert each >= 0
        counts[each] += 1
    return counts


# Searching and sorting


def _place_of_best(a: Any, axis: Any, beats: Any) -> Any:
    a = np.asarray(a)
    if axis is not None and a.ndim > 1:
        return np.array([_place_of_best(row, -1, beats) for row in np.moveaxis(a, axis, -1)], np.int64)
    a, best = a.ravel(), 0
    assert len(a) and not np.isnan(a).any()
    for k in range(1, len(a)):
        if beats(a[k], a[best]):
            best = k
    return np.int64(best)


written_as(*both("argmax"))(lambda a, axis=None: _place_of_best(a, axis, np.greater))
written_as(*both("argmin"))(lambda a, axis=None: _place_of_best(a, axis, np.less))
written_as(np.flatnonzero)(lambda a: np.nonzero(np.ravel(a))[0])
written_as(np.argwhere)(lambda a: np.stack(np.nonzero(a), 1))


@written_as(*both("argsort"))
def _argsort(a: Any, axis: int = -1, kind: Any = None) -> Any:
    """Where NumPy's sort is not stable, only it knows the order of ties."""
    a = np.asarray(a)
    assert a.ndim == 1 and axis in (0, -1) and not np.isnan(a).any()
    order = np.arange(len(a))
    for k in range(1, len(a)):
        place = k
        while place and a[k] < a[order[place - 1]]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = k
        assert kind in ("stable", "mergesort") or not place or a[k] != a[order[place - 1]]
    return order


@written_as(np.sort)
def _sort(a: Any, axis: int = -1) -> Any:
    made = np.array(a)
    made.sort(axis)
    return made


@written_as(np.ndarray.sort)
def _sort_in_place(a: Any, axis: int = -1) -> None:
    if a.ndim == 1:
        a[:] = a[np.argsort(a, kind="stable")]
        return
    for row in np.moveaxis(a, axis, -1):
        row.sort()


@written_as(np.unique)
def _unique(ar: Any, *, return_counts: bool = False) -> Any:
    ordered = np.sort(np.ravel(ar))
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    if return_counts:
        return ordered[is_first], np.diff(np.append(np.flatnonzero(is_first), len(ordered)))
    return ordered[is_first]


@written_as(*both("searchsorted"))
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if np.ndim(v):
        return np.array([np.searchsorted(a, each, side) for each in v], np.int64)
    assert v == v
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) // 2
        if a[middle] <= v if side == "right" else a[middle] < v:
            low = middle + 1
        else:
            high = middle
    return np.int64(low)


@written_as(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    assert bins[0] <= bins[-1]
    return np.searchsorted(bins, x, "left" if right else "right")


written_as(np.isin)(lambda element, test_elements: (np.asarray(element)[..., None] == np.ravel(test_elements)).any(-1))


@written_as(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    places, rest = [], np.asarray(indices, np.int64)[()]
    for size in reversed(shape):
        places, rest = [rest % size, *places], rest // size
    assert not np.any(rest)
    return sealed(places)


@written_as(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    flat = np.int64(0)
    for size, place in zip(dims, indexable(multi_index), strict=True):
        assert np.all((place >= 0) & (place < size))
        flat = flat * size + place
    return flat


@written_as(np.ndindex)
def _ndindex(*shape: Any) -> Iterator[Any]:
    yield from itertools.product(*[range(size) for size in (shape if np.ndim(shape[0]) == 0 else shape[0])])


written_as(np.ndenumerate)(lambda arr: ((index, arr[index]) for index in np.ndindex(arr.shape)))
