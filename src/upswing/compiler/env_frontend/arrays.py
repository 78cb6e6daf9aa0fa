"""The loops behind NumPy's arrays: making them, indexing them, mapping them and reducing them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import cells
from upswing.compiler.env_frontend.containers import is_sequence, item_at, known_items, length, span, wrapped
from upswing.compiler.env_frontend.flow import branch, count, each, each_of
from upswing.compiler.env_frontend.ir import Bit, Int, Local, Reg, code, equal, is_exactly, less, select, unsupported
from upswing.compiler.env_frontend.kinds import MOST_NESTING, ArrayKind, ListKind, NumberKind, RecordKind
from upswing.compiler.env_frontend.objects import is_frame
from upswing.compiler.env_frontend.rules import call
from upswing.compiler.env_frontend.scalars import (
    FLOAT,
    INT,
    as_index,
    as_number,
    compute,
    converted,
    entry_at,
    in_numpy,
    loop_of,
)
from upswing.compiler.env_frontend.values import (
    DTYPES,
    NONE,
    Array,
    Const,
    Number,
    Record,
    Ref,
    Union,
    Value,
    is_none,
    is_tuple,
    llvm_type,
)
from upswing.compiler.env_frontend.walk import walk

Shape = Sequence[Int]
MOST_CASES = 16  # Of the kinds of a list's items together, for each to get an array of its own dtype.


@contextmanager
def each_index(shape: Shape) -> Iterator[list[Int]]:
    with ExitStack() as loops:
        yield [loops.enter_context(code.count_to(size)) for size in shape]


def address_in(array: Array, index: Sequence[Int]) -> Int:
    return sum((k * stride for k, stride in zip(index, array.strides, strict=False)), array.data)


def entry(operand: Value, index: Sequence[Int]) -> Value:
    """Of an array that has been broadcast. A number is the same everywhere."""
    return entry_at(address_in(operand, index), operand.dtype) if isinstance(operand, Array) else operand


def unwrapped(array: Array) -> Value:
    return array if array.shape else entry_at(array.data, array.dtype)


def as_operand(value: Value) -> Value:
    """A number or an array."""
    return as_number(value) or as_array(value)


def as_array(value: Value, dtype: np.dtype | None = None) -> Array:
    """As `np.asarray`. Where its items may be of several dtypes, it has the one that holds them all."""
    if isinstance(value, Const) and (is_frame(value.value) or is_sequence(value)):
        made = walk.inference.at(("array", id(value.value)), lambda: (np.array(value.value), value.value))[0]
        return copy_of(cells.constant_array(Const(made)), dtype)
    if isinstance(value, Const) and value.cls is np.ndarray:
        value = cells.constant_array(value)
    if isinstance(value, Array):
        return value if dtype is None or dtype == value.dtype else copy_of(value, dtype)
    if dtype is None:
        dtype = np.result_type(*dtypes_in(value) or [FLOAT])
    made = cells.new_array(dtype, _shape_of(value))
    _fill(made, value)
    return made


def with_exact_dtype(value: Value, then: Callable[[Value], Value]) -> Value:
    """`then` of a short list, once for each choice of its items' kinds if the dtype depends on that."""
    items = known_items(value) or ()
    choices = [
        [_dtypes_of(kind) for kind in item.kinds] if isinstance(item, Union) else [dtypes_in(item)] for item in items
    ]
    if not 1 < math.prod(map(len, choices)) <= MOST_CASES:
        return then(value)
    dtypes = {np.result_type(*set().union(*case) or [FLOAT]) for case in itertools.product(*choices)}
    return then(value) if len(dtypes) == 1 else each_of(items, lambda *chosen: then(Record(chosen)))


def dtypes_in(value: Value) -> set[np.dtype]:
    if isinstance(value, Union):
        return set().union(*map(_dtypes_of, value.kinds))
    if isinstance(value, Ref):
        return _dtypes_of(value.kind)
    if number := as_number(value):
        return {DTYPES[number.cls]}
    if isinstance(value, Array | Const):
        return {value.dtype if isinstance(value, Array) else np.asarray(value.value).dtype}
    return {INT} if value.cls is range else set().union(*map(dtypes_in, known_items(value) or ()))


def _dtypes_of(kind: Any, depth: int = 0) -> set[np.dtype]:
    kind = kind.find()
    if isinstance(kind, NumberKind | ArrayKind):
        return {kind.dtype if isinstance(kind, ArrayKind) else DTYPES[kind.cls]}
    if isinstance(getattr(kind, "value", None), int):  # A member of an IntEnum.
        return {INT}
    slots = kind.slots if isinstance(kind, RecordKind) else [kind.items] if isinstance(kind, ListKind) else []
    inner = [each for slot in slots for each in slot.kinds()] if depth < MOST_NESTING else []
    return set().union(*(_dtypes_of(each, depth + 1) for each in inner))


def _shape_of(value: Value) -> tuple[Int, ...]:
    if isinstance(value, Union):
        found = each(value, lambda one: Record(tuple(_as_value(size) for size in _shape_of(one))))
        return tuple(map(as_index, cells.as_record(found).items))
    if as_number(value):
        return ()
    if value.cls is np.ndarray:
        return as_array(value).shape
    if not is_sequence(value):
        unsupported(f"an array made from a {value.cls.__name__}")
    size = length(value)
    is_flat = isinstance(value, Ref) and not any(kind.is_pointer for kind in value.kind.items.kinds())
    if is_flat or is_exactly(size, 0):
        return (size,)
    return (size, *_shape_of(item_at(value, wrapped(0, size))))


def _as_value(size: Int) -> Value:
    return Number(size, int) if isinstance(size, Reg) else Const(size)


def _fill(array: Array, value: Value) -> Value:
    def fill(one: Value) -> Value:
        if not array.shape or one.cls is np.ndarray:
            source = as_operand(one)
            shape = source.shape if isinstance(source, Array) else ()
            code.guard(len(shape) == len(array.shape) and same_shape(shape, array.shape), "a ragged array")
            return assign(array, source, may_overlap=False)
        size = length(one)
        code.guard(equal(size, array.shape[0]), "a ragged array")
        if known_items(one) is None:
            count(lambda: size, lambda k: _fill(row_of(array, k), item_at(one, k)))
        else:
            for k in range(size):
                _fill(row_of(array, k), item_at(one, k))
        return NONE

    return each(value, fill)


def row_of(array: Array, index: Int) -> Array:
    return array.view(array.shape[1:], array.strides[1:], index * array.strides[0])


def same_shape(a: Shape, b: Shape) -> Bit:
    same: Bit = True
    for one, other in zip(a, b, strict=True):
        same = same & equal(one, other)
    return same


def copy_of(array: Array, dtype: np.dtype | None = None) -> Array:
    made = cells.new_array(array.dtype if dtype is None else dtype, array.shape)
    assign(made, array, may_overlap=False)
    return made


def common_shape(operands: Sequence[Value]) -> list[Int]:
    shapes = [operand.shape for operand in operands if isinstance(operand, Array)]
    common = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = [size for size in sizes if not is_exactly(size, 1)] or [1]
        common.append(min(longer, key=lambda size: isinstance(size, Reg)))
    return common[::-1]


def broadcast(operand: Value, shape: Shape) -> Value:
    if not isinstance(operand, Array):
        return operand
    extra, strides = len(operand.shape) - len(shape), [0] * len(shape)
    for axis, (size, stride) in enumerate(zip(operand.shape, operand.strides, strict=True), -extra):
        if not is_exactly(size, 1):
            fits = equal(size, shape[axis]) if axis >= 0 else False
            code.guard(fits | equal(size, 1), "arrays whose shapes do not fit together")
            if axis >= 0:
                strides[axis] = select(fits, stride, 0)
    return operand.view(shape, strides)


def mapped(function: Callable[..., Value], dtype: np.dtype, operands: Sequence[Value]) -> Array:
    """A new array with `function` of the operands' entries."""
    made = cells.new_array(dtype, common_shape(operands))
    operands = [broadcast(operand, made.shape) for operand in operands]
    with each_index(made.shape) as index:
        result = function(*(entry(operand, index) for operand in operands))
        code.store(address_in(made, index), converted(result, dtype))
    return made


def elementwise(ufunc: Any, *values: Value) -> Value:
    operands = [as_operand(value) for value in values]
    if not any(isinstance(operand, Array) for operand in operands):
        return in_numpy(ufunc, *operands)
    result = loop_of(ufunc, tuple(class_of_entries(operand) for operand in operands))[1]
    return mapped(lambda *numbers: in_numpy(ufunc, *numbers), result, operands)


def class_of_entries(operand: Value) -> type:
    return operand.dtype.type if isinstance(operand, Array) else operand.cls


def changeable(value: Value) -> Array:
    if value.sources is not None:
        cells.refuse_change(value.sources, "changing an array")
    return value


def assign(target: Array, source: Value, *, may_overlap: bool = True) -> Value:
    _scatter(target.shape, lambda index: address_in(target, index), target, source, may_overlap)
    return NONE


def _scatter(shape: Shape, address: Callable[..., Int], target: Array, source: Value, may_overlap: bool) -> None:
    if isinstance(source, Array) and may_overlap and source.dtype == target.dtype and source.sources is None:
        data = Local(first=source.data)
        with code.when(equal(source.block, target.block)):
            size = code.load(source.block - cells.HEADER) - cells.HEADER
            code.move(spare := cells.allocate(size), source.block, size)
            data.set(spare + (source.data - source.block))
        source = Array(source.dtype, source.shape, source.strides, data.get(), source.block)
    source = broadcast(source, shape)
    with each_index(shape) as index:
        code.store(address(index), converted(entry(source, index), target.dtype))


def reshaped(array: Array, shape: Shape) -> Value:
    """A view if the entries lie evenly, and otherwise a copy."""
    if any(is_exactly(size, -1) for size in shape):
        others = math.prod(size for size in shape if not is_exactly(size, -1))
        code.guard(less(0, others), "a shape that does not fit")
        shape = [array.size // others if is_exactly(size, -1) else size for size in shape]
    code.guard(equal(math.prod(shape), array.size), "a shape that does not fit")
    axes = [(size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if not is_exactly(size, 1)]
    is_even: Bit = True
    for (_, outer), (size, inner) in itertools.pairwise(axes):
        is_even = is_even & equal(outer, size * inner)

    def view(source: Array, stride: Int) -> Array:
        return source.view(shape, [stride * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    step = axes[-1][1] if axes else array.dtype.itemsize
    return branch(is_even, lambda: view(array, step), lambda: view(copy_of(array), array.dtype.itemsize))


def transposed(array: Array, axes: Sequence[int]) -> Array:
    return array.view([array.shape[axis] for axis in axes], [array.strides[axis] for axis in axes])


def reduced(ufunc: Any, array: Array, axes: Sequence[int], dtype: np.dtype, *, keepdims: bool = False) -> Value:
    """Long float32 sums are taken in float64, which is closer to NumPy's pairwise ones than a running sum is."""
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(array.shape) if keepdims or axis in kept]
    array = transposed(array, [*kept, *axes])
    inner, number = array.shape[len(kept) :], math.prod(array.shape[len(kept) :])
    is_long_sum = ufunc is np.add and dtype.kind == "f" and not (isinstance(number, int) and number < 8)
    working = FLOAT if is_long_sum else dtype
    code.guard(ufunc.identity is not None or less(0, number), "the extreme of an empty array")
    made = cells.new_array(dtype, array.shape[: len(kept)]) if shape else None
    with each_index(array.shape[: len(kept)]) as outer:
        first = entry(array, outer) if ufunc.identity is None else Const(ufunc.identity)
        total = Local(llvm_type(working), converted(first, working))
        with each_index(inner) as index:
            total.set(compute(ufunc.__name__, working, [total.get(), converted(entry(array, outer + index), working)]))
        result = Number(converted(Number(total.get(), working.type), dtype), dtype.type)
        if made:
            code.store(address_in(made, outer), result.reg)
    return reshaped(made, shape) if made else result


def nonzero(array: Array) -> list[Array]:
    found, places = Local(first=0), [cells.new_array(INT, [array.size]) for _ in array.shape]
    with each_index(array.shape) as index, code.when(converted(entry(array, index), np.dtype(bool))):
        for axis, k in zip(places, index, strict=True):
            code.store(address_in(axis, [found.get()]), k)
        found.set(found.get() + 1)
    number = found.get()
    return [axis.view([number], axis.strides) for axis in places]


def item_of(array: Value, key: Value) -> Value:
    def take(*parts: Value) -> Value:
        view, picks, place = _select(as_array(array), parts)
        if not picks:
            return view if any(part.cls is type(Ellipsis) for part in parts) else unwrapped(view)
        shape, address = _picked(view, picks, place)
        made = cells.new_array(view.dtype, shape)
        with each_index(shape) as index:
            code.store(address_in(made, index), entry_at(address(index), view.dtype).reg)
        return made

    return _with_parts(key, take)


def set_item(array: Value, key: Value, value: Value) -> Value:
    def put(*parts: Value) -> Value:
        view, picks, place = _select(changeable(array), parts)
        shape, address = _picked(view, picks, place)

        def write(one: Value) -> Value:
            source = as_number(one) or as_array(one, view.dtype if is_sequence(one) else None)
            _scatter(shape, address, view, source, may_overlap=True)
            return NONE

        return each(value, write)

    return _with_parts(key, put)


def _with_parts(key: Value, then: Callable[..., Value]) -> Value:
    """`then` of the key's parts, with no `Union` among them or in their slices."""
    key = cells.as_record(key)
    if isinstance(key, Ref) and key.cls is tuple:
        unsupported("an index that is a tuple of unknown length")
    parts = [cells.as_record(part) for part in (key.items if is_tuple(key) else [key])]

    def is_slice(part: Value) -> bool:
        return isinstance(part, Record) and part.cls is slice

    def regroup(*flat: Value) -> Value:
        rest = iter(flat)
        return then(
            *(Record(tuple(itertools.islice(rest, 3)), slice) if is_slice(part) else next(rest) for part in parts)
        )

    return each_of([inner for part in parts for inner in (part.items if is_slice(part) else [part])], regroup)


def _select(array: Array, parts: Sequence[Value]) -> tuple[Array, list[tuple[Array, Int, Int]], int]:
    """The view that numbers and slices leave; each index array with its axis's size and stride; and where they go."""
    parts = [
        as_operand(part) if as_number(part) or part.cls is np.ndarray or is_sequence(part) else part for part in parts
    ]
    is_mask = [isinstance(part, Array) and part.dtype.kind == "b" for part in parts]
    taken = sum(
        len(part.shape) if mask else not (is_none(part) or part.cls is type(Ellipsis))
        for part, mask in zip(parts, is_mask, strict=True)
    )
    code.guard(taken <= len(array.shape), "more indexes than axes")
    axes = list(zip(array.shape, array.strides, strict=True))
    kept, picks, places, offset = list[tuple[Int, Int]](), [], set(), 0
    for part, mask in zip(parts, is_mask, strict=True):
        if is_none(part):
            kept.append((1, 0))
        elif part.cls is type(Ellipsis):
            kept += [axes.pop(0) for _ in range(len(array.shape) - taken)]
        elif part.cls is slice:
            size, stride = axes.pop(0)
            start, number, step = span(part, size)
            kept.append((number, stride * step))
            offset += start * stride
        elif isinstance(part, Array):
            own = [axes.pop(0) for _ in range(len(part.shape) if mask else 1)]
            code.guard(not mask or same_shape(part.shape, [size for size, _ in own]), "a mask of another shape")
            picks += [(index, *axis) for index, axis in zip(nonzero(part) if mask else [part], own, strict=True)]
            places.add(len(kept))
        else:
            code.guard(DTYPES[part.cls].kind != "b", "True or False as an array's index")
            size, stride = axes.pop(0)
            offset += wrapped(as_index(part), size) * stride
            places.add(len(kept))
    kept += axes
    view = array.view([size for size, _ in kept], [stride for _, stride in kept], offset)
    return view, picks, places.pop() if len(places) == 1 else 0


def _picked(view: Array, picks: Sequence[tuple[Array, Int, Int]], place: int) -> tuple[Shape, Callable[..., Int]]:
    """The shape of what is selected, and the address of its entry at an index."""
    common = common_shape([index for index, _, _ in picks])
    picks = [(broadcast(index, common), size, stride) for index, size, stride in picks]

    def address(index: Sequence[Int]) -> Int:
        own, others = index[place : place + len(common)], [*index[:place], *index[place + len(common) :]]
        offsets = (wrapped(as_index(entry(chosen, own)), size) * stride for chosen, size, stride in picks)
        return sum(offsets, address_in(view, others))

    return [*view.shape[:place], *common, *view.shape[place:]], address


def in_place(ufunc: Any, array: Value, other: Value) -> Value:
    """`array += other`."""
    result = call(ufunc, changeable(array), other)
    if not np.can_cast(DTYPES[class_of_entries(result)], array.dtype, "same_kind"):
        unsupported(f"a result that does not fit an array of {array.dtype}")
    assign(array, result, may_overlap=False)
    return array
