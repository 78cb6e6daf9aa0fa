"""The loops behind NumPy's arrays: going over their entries, copying them, and making them from Python's sequences."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.containers import is_sequence, item_at, iterate, known_items, length, wrapped
from upswing.compiler.env_frontend.data.scalars import FLOAT, INT, as_index, as_number, cast, converted, entry_at
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.flow import count, each, each_of, switch
from upswing.compiler.env_frontend.emit.ir import (
    Bit,
    Int,
    Local,
    Reg,
    code,
    equal,
    is_exactly,
    less,
    select,
    unsupported,
)
from upswing.compiler.env_frontend.emit.rules import call
from upswing.compiler.env_frontend.emit.temporaries import is_small, new_array
from upswing.compiler.env_frontend.emit.values import (
    DTYPES,
    NONE,
    Array,
    Const,
    Number,
    Record,
    Ref,
    Union,
    Value,
    integer,
)
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state.kinds import MOST_NESTING, ArrayKind, ListKind, NumberKind, RecordKind

Shape = Sequence[Int]
MOST_DTYPES = 4  # Of a list's items, that may or may not be in it.

# Entries and views


@contextmanager
def each_index(shape: Shape) -> Iterator[list[Int]]:
    with ExitStack() as loops:
        yield [loops.enter_context(code.count_to(size)) for size in shape]


def address_in(array: Array, index: Sequence[Int]) -> Int:
    return sum((k * stride for k, stride in zip(index, array.strides, strict=False)), array.data)


def entry(operand: Value, index: Sequence[Int]) -> Value:
    """Of an array that has been broadcast. A number is the same everywhere."""
    return entry_at(address_in(operand, index), operand.dtype) if isinstance(operand, Array) else operand


@functools.singledispatch
def unwrapped(array: Array) -> Value:
    """Its entry, if it has no axes."""
    return array if array.shape else entry_at(array.data, array.dtype)


def class_of_entries(operand: Value) -> type:
    return operand.dtype.type if isinstance(operand, Array) else operand.cls


def row_of(array: Array, index: Int) -> Array:
    return array.view(array.shape[1:], array.strides[1:], index * array.strides[0])


def transposed(array: Array, axes: Sequence[int]) -> Array:
    return array.view([array.shape[axis] for axis in axes], [array.strides[axis] for axis in axes])


def same_shape(a: Shape, b: Shape) -> Bit:
    same: Bit = len(a) == len(b)
    for one, other in zip(a, b, strict=False):
        same = same & equal(one, other)
    return same


def spacing(array: Array) -> tuple[Int, Bit]:
    """The bytes from its first entry to its second, and whether all its entries lie so far apart."""
    axes = [(size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if not is_exactly(size, 1)]
    is_even = same_shape([stride for _, stride in axes[:-1]], [size * stride for size, stride in axes[1:]])
    return axes[-1][1] if axes else array.dtype.itemsize, is_even


def is_contiguous(array: Array) -> Bit:
    step, is_even = spacing(array)
    return is_even & equal(step, array.dtype.itemsize)


def common_shape(operands: Sequence[Value]) -> list[Int]:
    """`broadcast` checks that they all fit it."""
    shapes = [operand.shape for operand in operands if isinstance(operand, Array)]
    common = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = [size for size in sizes if not is_exactly(size, 1)] or [1]
        common.append(min(longer, key=lambda size: isinstance(size, Reg)))
    return common[::-1]


def broadcast(operand: Value, shape: Shape) -> Value:
    if not isinstance(operand, Array):
        return operand
    reason, extra = "arrays whose shapes do not fit together", len(shape) - len(operand.shape)
    code.guard(extra >= 0, reason)
    strides: list[Int] = [0] * extra
    for size, stride, wanted in zip(operand.shape, operand.strides, shape[extra:], strict=True):
        fits = not is_exactly(size, 1) and equal(size, wanted)
        code.guard(fits is True or fits | equal(size, 1), reason)
        strides.append(select(fits, stride, 0))
    return operand.view(shape, strides)


# Writing entries


def changeable(value: Value) -> Array:
    if value.sources is not None:
        cells.refuse_change(value.sources, "changing an array")
    return value


def map_into(target: Array, function: Callable[..., Value], operands: Sequence[Value]) -> Array:
    """Set each entry to `function` of the operands' entries. Those must be `apart_from` the target."""
    operands = [broadcast(operand, target.shape) for operand in operands]
    with each_index(target.shape) as index:
        result = function(*(entry(operand, index) for operand in operands))
        code.store(address_in(target, index), cast(result, target.dtype))
    return target


def mapped(function: Callable[..., Value], dtype: np.dtype, operands: Sequence[Value]) -> Array:
    return map_into(new_array(dtype, common_shape(operands)), function, operands)


def apart_from(target: Array, operand: Value) -> Value:
    """`operand`, or a copy of it if writing to `target` could change it. NumPy reads all before it writes."""
    if not isinstance(operand, Array) or operand.sources is not None:
        return operand
    if is_small(operand.dtype, operand.shape):
        return copy_of(operand)
    data = Local(first=operand.data)
    with code.when(less(0, operand.size) & equal(operand.block, target.block)):
        first, last = 0, operand.dtype.itemsize
        for size, stride in zip(operand.shape, operand.strides, strict=True):
            is_down, reach = less(stride, 0), (size - 1) * stride
            first, last = first + select(is_down, reach, 0), last + select(is_down, 0, reach)
        code.move(spare := cells.allocate(last - first), operand.data + first, last - first)
        data.set(spare - first)
    return replace(operand, data=data.get())


def assign(target: Array, source: Value, *, is_new: bool = False) -> Array:
    """From a number or an array. A target that `is_new` cannot overlap that."""
    if not isinstance(source, Array):
        source = Number(converted(source, target.dtype), target.dtype.type)
    elif source.dtype == target.dtype and _have_one_layout(source, target):
        code.move(target.data, source.data, target.size * target.dtype.itemsize)
        return target
    return map_into(target, lambda number: number, [source if is_new else apart_from(target, source)])


def _have_one_layout(a: Array, b: Array) -> bool:
    return all(bit is True for bit in (same_shape(a.shape, b.shape), is_contiguous(a), is_contiguous(b)))


def copy_of(array: Array, dtype: np.dtype | None = None) -> Array:
    return assign(new_array(array.dtype if dtype is None else dtype, array.shape), array, is_new=True)


# From Python's sequences


def as_array(value: Value, dtype: np.dtype | None = None) -> Array:
    """As `np.asarray`, but a constant gives a read-only one. Only `with_arrays` covers a dtype that varies."""
    if isinstance(value, Const) and is_sequence(value):
        key, items = ("array", id(value.value), dtype), value.value
        value = Const(walk.inference.at(key, lambda: (np.array(items, dtype), items))[0])
    if isinstance(value, Const) and value.cls is np.ndarray:
        value = cells.constant_array(value)
    if isinstance(value, Array):
        return value if dtype is None or dtype == value.dtype else copy_of(value, dtype)
    if _converts_itself(value):
        return as_array(call(value.cls.__array__, value, *[] if dtype is None else [Const(dtype)]), dtype)
    if dtype is None:
        dtypes, choice = dtypes_for(value)
        code.guard(equal(choice, 0), "a list whose items change their types")
        return _made_from(value, dtypes[0], is_inferred=True)
    return _made_from(value, dtype)


def as_operand(value: Value) -> Value:
    """A number or an array. NumPy lets pandas' objects, for one, make results of their own class."""
    if _converts_itself(value):
        unsupported(f"arithmetic on a {value.cls.__name__}")
    if isinstance(value, Const) and issubclass(value.cls, int) and value.cls not in DTYPES:
        return Const(np.int64(value.value))  # A member of an IntEnum does not give way as an int does.
    return as_number(value) or as_array(value)


def with_arrays(values: Sequence[Value], then: Callable[..., Value]) -> Value:
    """`then` of the values, with an array for each list or tuple: once for each dtype that it may have."""

    def convert(value: Value) -> Value:
        if isinstance(value, Const) or not is_sequence(value):
            return value
        return with_dtype_for(value, lambda dtype: _made_from(value, dtype, is_inferred=True))

    return each_of([convert(value) for value in values], then)


def with_dtype_for(value: Value, then: Callable[[np.dtype], Value]) -> Value:
    dtypes, choice = dtypes_for(value)
    if len(dtypes) == 1:
        return then(dtypes[0])
    return switch(choice, {k: functools.partial(then, dtype) for k, dtype in enumerate(dtypes)})


def dtypes_for(value: Value) -> tuple[list[np.dtype], Int]:
    """Those that an array made from `value` may have, the widest first, and the number of the one that it has."""
    certain, possible = dtypes_in(value)
    doubtful = sorted(possible - certain, key=str)
    code.guard(len(doubtful) <= MOST_DTYPES, "a list whose items have many types")
    outcomes = {  # By a word with a bit for each doubtful one that is there.
        bits: np.result_type(*found)
        for bits in reversed(range(2 ** len(doubtful)))
        if (found := [*certain, *(dtype for k, dtype in enumerate(doubtful) if bits >> k & 1)])
    }
    dtypes = list(dict.fromkeys(outcomes.values())) or [FLOAT]
    if len(dtypes) == 1:
        return dtypes, 0
    seen, choice = Local(first=0), 0

    def look_at(one: Value) -> None:
        if is_sequence(one) and not isinstance(one, Const):
            return iterate(one, lambda item: each(item, look_at))
        bits = sum(1 << k for k, dtype in enumerate(doubtful) if dtype in dtypes_in(one)[0])
        return seen.set(code.binary("or", seen.get(), bits))

    look_at(value)
    for bits, dtype in outcomes.items():
        choice = select(equal(seen.get(), bits), dtypes.index(dtype), choice)
    return dtypes, choice


def dtypes_in(value: Value) -> tuple[set[np.dtype], set[np.dtype]]:
    """Of its numbers: those that are there for sure, and all that may be."""
    if isinstance(value, Union | Ref):
        kinds = value.kinds if isinstance(value, Union) else [value.kind]
        return set(), set().union(*map(_dtypes_of, kinds))
    if items := not isinstance(value, Const) and known_items(value):
        certain, possible = zip(*map(dtypes_in, items), strict=True)
        return set().union(*certain), set().union(*possible)
    if number := as_number(value):
        dtype = DTYPES[number.cls]
    elif is_sequence(value) and not isinstance(value, Const):
        dtype = INT if value.cls is range else FLOAT
    else:
        dtype = _as_part(value).dtype
    return {dtype}, {dtype}


def _dtypes_of(kind: Any, depth: int = 0) -> set[np.dtype]:
    kind = kind.find()
    if isinstance(kind, NumberKind | ArrayKind):
        return {kind.dtype if isinstance(kind, ArrayKind) else DTYPES[kind.cls]}
    if isinstance(constant := getattr(kind, "value", None), int | list | tuple):  # An int is a member of an IntEnum.
        return {np.asarray(constant).dtype}
    slots = kind.slots if isinstance(kind, RecordKind) else [kind.items] if isinstance(kind, ListKind) else []
    inner = [each for slot in slots for each in slot.kinds()] if depth < MOST_NESTING else []
    return set().union(*(_dtypes_of(each, depth + 1) for each in inner))


def shape_of(value: Value) -> tuple[Int, ...]:
    """A list goes by its first item. If that may be a number or a row, the number is taken for a placeholder."""
    if isinstance(value, Union):
        has_rows = any(kind.is_pointer for kind in value.kinds)

        def sizes(one: Value) -> Value:
            code.guard(not (has_rows and as_number(one)), "a list whose items change their types")
            return Record(tuple(map(integer, shape_of(one))))

        return tuple(map(as_index, cells.as_record(each(value, sizes)).items))
    if as_number(value):
        return ()
    if isinstance(value, Const) or not is_sequence(value):
        return _as_part(value).shape
    size = length(value)
    is_flat = isinstance(value, Ref) and not any(kind.is_pointer for kind in value.kind.items.kinds())
    return (size,) if is_flat or is_exactly(size, 0) else (size, *shape_of(item_at(value, wrapped(0, size))))


def _converts_itself(value: Value) -> bool:
    return hasattr(value.cls, "__array__") and not issubclass(value.cls, np.ndarray | np.generic)


def _as_part(value: Value) -> Array:
    if not (is_sequence(value) or hasattr(value.cls, "__array__")):
        unsupported(f"an array made from a {value.cls.__name__}")
    return as_array(value)


def _made_from(value: Value, dtype: np.dtype, *, is_inferred: bool = False) -> Array:
    made = new_array(dtype, shape_of(value))
    if is_inferred and dtype != FLOAT and isinstance(value, Ref):  # With no items it would be of float64.
        code.guard(less(0, made.size), "an array made from an empty list: give it a dtype")
    fill(made, value)
    return made


def fill(array: Array, value: Value) -> Value:
    """A new array, from a sequence or an array of the very same shape."""

    def fill_from(one: Value) -> Value:
        if not array.shape:
            code.store(array.data, converted(as_number(one) or unsupported("a ragged array"), array.dtype))
        elif isinstance(one, Const) or not is_sequence(one):
            part = as_array(one, array.dtype) if is_sequence(one) else _as_part(one)
            code.guard(same_shape(part.shape, array.shape), "a ragged array")
            assign(array, part, is_new=True)
        else:
            code.guard(equal(size := length(one), array.shape[0]), "a ragged array")
            if (items := known_items(one)) is None:
                count(lambda: size, lambda k: fill(row_of(array, k), item_at(one, k)))
            for k, item in enumerate(items or ()):
                fill(row_of(array, k), item)
        return NONE

    return each(value, fill_from)
