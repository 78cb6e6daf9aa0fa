"""`array[key]` and `array[key] = value`, and the functions that pick or put entries by their places."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.arrays import (
    Shape,
    address_in,
    apart_from,
    as_array,
    broadcast,
    each_index,
    entry,
)
from upswing.compiler.env_frontend.data.containers import is_sequence, length, sealed, span, unpacked, wrapped
from upswing.compiler.env_frontend.data.scalars import (
    BOOL,
    INT,
    as_index,
    as_number,
    cast,
    converted,
    entry_at,
    is_nonzero,
    number_from,
)
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.flow import each, each_of, switch
from upswing.compiler.env_frontend.emit.ir import Int, Local, Reg, code, is_exactly, select, unsupported
from upswing.compiler.env_frontend.emit.rules import rule, written_as
from upswing.compiler.env_frontend.emit.temporaries import new_array
from upswing.compiler.env_frontend.emit.values import (
    NONE,
    Array,
    Const,
    Number,
    Record,
    Ref,
    Value,
    is_none,
    is_number,
    is_tuple,
)
from upswing.compiler.env_frontend.library.numpy_shapes import both, flat_unless


class Pick(NamedTuple):
    """An array of indexes, and the axis that they are on."""

    indexes: Array
    size: Int
    stride: Int


@rule(np.ndarray.__getitem__)
def _get(array: Value, key: Value) -> Value:
    def take(*parts: Value) -> Value:
        view, picks, place = _select(array, parts)
        if not picks:
            return view if any(map(_is_ellipsis, parts)) else arrays.unwrapped(view)
        shape, address = _picked(view, picks, place)
        made = new_array(view.dtype, shape)
        with each_index(shape) as index:
            code.store(address_in(made, index), entry_at(address(index), view.dtype).reg)
        return made

    array = as_array(array)
    return _with_parts(array, key, take)


@rule(np.ndarray.__setitem__, splits=2)
def _set(array: Value, key: Value, value: Value) -> Value:
    def put(*parts: Value) -> Value:
        is_masked = len(parts) == 1 and isinstance(mask := parts[0], Array) and mask.dtype == BOOL
        if is_masked and len(mask.shape) == len(array.shape) and is_number(value):
            return _write_where(array, mask, converted(value, array.dtype))
        return each(value, partial(_write, *_select(array, parts)))

    return _with_parts(arrays.changeable(array), key, put)


def _write_where(array: Array, mask: Array, number: Reg) -> Value:
    """`grid[grid == 1] = 0`, with no list of places."""
    code.guard(arrays.same_shape(mask.shape, array.shape), "a mask of another shape")
    mask = apart_from(array, mask)
    with each_index(array.shape) as index:
        code.store(address_in(array, index), select(entry(mask, index).reg, number, entry(array, index).reg))
    return NONE


def _write(view: Array, picks: Sequence[Pick], place: int, value: Value) -> Value:
    is_one_entry = value.cls is np.ndarray and not (view.shape or picks)
    if number := number_from(value) if is_one_entry else as_number(value):
        source: Value = Number(converted(number, view.dtype), view.dtype.type)
    else:
        source = as_array(value, view.dtype if is_sequence(value) else None)
    while value.cls is np.ndarray and not (picks or number) and 0 < len(view.shape) < len(source.shape):
        code.guard(is_exactly(source.shape[0], 1), "arrays whose shapes do not fit together")
        source = arrays.row_of(source, 0)
    if not picks:
        arrays.assign(view, source)
        return NONE
    shape, address = _picked(view, [pick._replace(indexes=apart_from(view, pick.indexes)) for pick in picks], place)
    source = broadcast(apart_from(view, source), shape)
    with each_index(shape) as index:
        code.store(address(index), cast(entry(source, index), view.dtype))
    return NONE


def _is_ellipsis(part: Value) -> bool:
    return isinstance(part, Const) and part.value is Ellipsis


def _with_parts(array: Array, key: Value, then: Callable[..., Value]) -> Value:
    """`then` of the key's parts, with no `Union` among them or in their slices."""
    key = cells.as_record(key)
    if isinstance(key, Ref) and key.cls is tuple:  # As `tuple(position)` gives.

        def of_length(number: int) -> Value:
            return _with_parts(array, Record(tuple(unpacked(key, number))), then)

        return switch(length(key), {k: partial(of_length, k) for k in range(1, len(array.shape) + 1)})
    parts = [cells.as_record(part) for part in (key.items if is_tuple(key) else [key])]
    is_slice = [isinstance(part, Record) and part.cls is slice for part in parts]

    def regroup(*flat: Value) -> Value:
        rest = iter(flat)
        return then(*(Record(tuple(itertools.islice(rest, 3)), slice) if is_one else next(rest) for is_one in is_slice))

    groups = (part.items if is_one else [part] for part, is_one in zip(parts, is_slice, strict=True))
    return each_of([inner for group in groups for inner in group], regroup)


def _as_indexes(part: Value) -> Value:
    """A list of whole numbers serves even if it is empty."""
    if is_sequence(part):
        is_whole = is_exactly(length(part), 0) or all(dtype.kind == "i" for dtype in arrays.dtypes_in(part)[1])
        return as_array(part, INT if is_whole else None)
    return as_number(part) or (as_array(part) if part.cls is np.ndarray else part)


def _select(array: Array, given: Sequence[Value]) -> tuple[Array, list[Pick], int]:
    """The view that numbers and slices leave, what arrays pick from it, and where among its axes the picks' go."""

    def axes_for(part: Value) -> int:
        if isinstance(part, Array) and part.dtype.kind == "b":
            return len(part.shape)
        return 0 if is_none(part) or _is_ellipsis(part) else 1

    parts = [_as_indexes(part) for part in given]
    spare = len(array.shape) - sum(map(axes_for, parts))
    code.guard(spare >= 0 and sum(map(_is_ellipsis, parts)) < 2, "more indexes than axes")
    axes = iter(zip(array.shape, array.strides, strict=True))
    kept, picks, places, offset = list[tuple[Int, Int]](), list[Pick](), set(), 0
    for part in parts:
        own = list(itertools.islice(axes, spare if _is_ellipsis(part) else axes_for(part)))
        if is_none(part) or _is_ellipsis(part):
            kept += [(1, 0)] if is_none(part) else own
        elif part.cls is slice:
            start, number, step = span(part, own[0][0])
            kept.append((number, own[0][1] * step))
            offset += start * own[0][1]
        elif isinstance(part, Array):
            is_mask = part.dtype.kind == "b"
            code.guard(
                not is_mask or arrays.same_shape(part.shape, [size for size, _ in own]), "a mask of another shape"
            )
            picks += [Pick(each, *axis) for each, axis in zip(_places(part) if is_mask else [part], own, strict=True)]
            places.add(len(kept))
        else:
            code.guard(part.cls is not bool, "True or False as an array's index")
            offset += wrapped(as_index(part), own[0][0], raises=True) * own[0][1]
            places.add(len(kept))
    kept += axes
    view = array.view([size for size, _ in kept], [stride for _, stride in kept], offset)
    return view, picks, places.pop() if len(places) == 1 else 0


def _picked(view: Array, picks: Sequence[Pick], place: int) -> tuple[Shape, Callable[..., Int]]:
    """The shape of what is selected, and the address of its entry at an index."""
    common = arrays.common_shape([pick.indexes for pick in picks])
    picks = [pick._replace(indexes=broadcast(pick.indexes, common)) for pick in picks]

    def address(index: Sequence[Int]) -> Int:
        own, others = index[place : place + len(common)], [*index[:place], *index[place + len(common) :]]
        offsets = (wrapped(as_index(entry(indexes, own)), size) * stride for indexes, size, stride in picks)
        return sum(offsets, address_in(view, others))

    return [*view.shape[:place], *common, *view.shape[place:]], address


def _places(array: Array) -> list[Array]:
    """Of the entries that are not zero, by axis."""
    if not array.shape:
        unsupported("the places in an array with no axes")
    found, places = Local(first=0), [new_array(INT, [array.size]) for _ in array.shape]
    with each_index(array.shape) as index, code.when(is_nonzero(entry(array, index))):
        for axis, k in zip(places, index, strict=True):
            code.store(address_in(axis, [found.get()]), k)
        found.set(found.get() + 1)
    number = found.get()
    return [axis.view([number], axis.strides) for axis in places]


rule(*both("nonzero"))(lambda a: arrays.with_arrays([a], lambda one: Record(tuple(_places(as_array(one))))))
written_as(np.flatnonzero)(lambda a: np.nonzero(np.ravel(a))[0])
written_as(np.argwhere)(lambda a: np.array(np.nonzero(a)).T)


def on_axis(ndim: int, axis: int, index: Any) -> Any:
    """The key that applies `index` to one axis."""
    assert -ndim <= axis < ndim
    return (slice(None),) * (axis % ndim) + (index,)


@written_as(*both("take"))
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a, indices = flat_unless(axis, a), np.asarray(indices)
    assert indices.dtype.kind in "iu"
    return a[on_axis(a.ndim, axis or 0, indices)].copy()


@written_as(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    assert arr.ndim == indices.ndim == 2 and indices.dtype.kind == "i" and -2 <= axis < 2
    return arr[np.arange(len(arr))[:, None], indices] if axis % 2 else arr[indices, np.arange(arr.shape[1])]


@written_as(np.ix_)
def _cross_product(rows: Any, columns: Any) -> Any:
    rows, columns = np.asarray(rows), np.asarray(columns)
    assert rows.ndim == columns.ndim == 1 and rows.dtype.kind == columns.dtype.kind == "i"
    return rows[:, None], columns[None]


@written_as(np.ndarray.fill)
def _fill(a: Any, value: Any) -> None:
    assert np.ndim(value) == 0
    a[...] = value


@written_as(np.copyto)
def _copy_to(dst: Any, src: Any) -> None:
    assert np.can_cast(np.result_type(dst, src) if np.isscalar(src) else np.asarray(src).dtype, dst.dtype, "same_kind")
    dst[...] = src


@written_as(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    a.diagonal()[...] = val


@written_as(np.ufunc.at)
def _apply_at(ufunc: Any, a: Any, indices: Any, b: Any) -> None:
    """An entry that is picked twice is changed twice."""
    places = np.arange(a.size).reshape(a.shape)[indices]
    for place, other in zip(np.ravel(places), np.broadcast_to(b, np.shape(places)).flatten(), strict=True):
        a.flat[place] = ufunc(a.flat[place], other)


@written_as(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    assert np.asarray(indices).dtype.kind == "i"
    places: list[Any] = []
    rest = np.asarray(indices, np.int64)[()]
    for size in reversed(shape):
        places, rest = [rest % size, *places], rest // size
    assert not np.any(rest)
    return sealed(places)


@written_as(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    places, flat = np.asarray(multi_index), np.int64(0)
    assert places.dtype.kind == "i" and len(places) == len(dims)
    for k, size in enumerate(dims):
        assert np.all((places[k] >= 0) & (places[k] < size))
        flat = flat * operator.index(size) + places[k]
    return flat


@written_as(np.ndindex)
def _ndindex(*shape: Any) -> Any:
    return itertools.product(*[range(size) for size in (shape if np.ndim(shape[0]) == 0 else shape[0])])


written_as(np.ndenumerate)(lambda arr: ((index, arr[index]) for index in np.ndindex(arr.shape)))
