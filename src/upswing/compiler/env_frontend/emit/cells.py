"""Compiled code that makes blocks in the heap, and puts values into cells and takes them out."""

import enum
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, NoneType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.emit.ir import (
    Bit,
    Int,
    Reg,
    as_reg,
    code,
    equal,
    is_below,
    less,
    negated,
    unsupported,
)
from upswing.compiler.env_frontend.emit.values import (
    DTYPES,
    Array,
    Closure,
    Const,
    Literal,
    Number,
    Record,
    Ref,
    Union,
    Value,
    foreign,
    from_payload,
    is_number,
    llvm_type,
    register,
    to_payload,
)
from upswing.compiler.env_frontend.emit.walk import read, walk
from upswing.compiler.env_frontend.state.kinds import (
    CELL,
    MISSING,
    POINTER,
    TEXT,
    ArrayKind,
    ConstantKind,
    InnerKind,
    NumberKind,
    RecordKind,
    Slot,
    Sources,
    TableKind,
)
from upswing.compiler.env_frontend.state.objects import is_immutable, is_storable, parts_of_record
from upswing.compiler.kernels.heaps import HEADER

IS_SHARED = "that is shared with the world outside the env"


def allocate(size: Int, cells: Int = 0) -> Reg:
    """A block of `size` bytes, which begins with that many cells. Each must be written before the step ends."""
    size = size + (HEADER + 7) & -8
    top = walk.top.get()
    code.guard(is_below(size, walk.limit - top), "more memory than a compiled env has")
    walk.top.set(top + size)
    code.store(top, size)
    code.store(top + 8, cells)
    return top + HEADER


def new_array(dtype: np.dtype, shape: Sequence[Int]) -> Array:
    if dtype.type not in DTYPES or not dtype.isnative:
        unsupported(f"an array of {dtype}")
    strides, size = [], dtype.itemsize
    for length in reversed(shape):
        code.guard(is_below(length, 2**24) & less(size, 2**36), "an array of a negative or huge size")
        strides.append(size)
        size = size * length
    block = allocate(size)
    return Array(dtype, tuple(shape), tuple(reversed(strides)), block, block)


def constant_array(constant: Const) -> Array:
    """The array's own memory, for reading."""
    array = constant.value
    if not is_storable(array):
        unsupported(f"an array of {array.dtype}, or one whose memory belongs to a library")
    base, offset = walk.constants.locate(array)
    block = code.link(("array", base), lambda: base)
    return Array(array.dtype, array.shape, array.strides, block + offset, block, constant.sources)


def constant_container(constant: Const) -> Ref:
    """A constant list or dict in memory, for when it is indexed at run time."""
    kind, address = walk.constants.freeze(constant.value, constant.sources)
    return Ref(kind, code.link(("container", address), lambda: address))


def refuse_change(sources: Sources, what: str) -> None:
    """Something read-only is changed. If it is the env's own, it is a part of the state from the next walk on.

    This walk then goes on, though its code will be thrown away, to find out what else it can.
    """
    code.guard(_thaw(sources), f"{what} {IS_SHARED}")


def _thaw(sources: Sources) -> bool:
    if has_thawed := any([source.thaw() for source in sources]):  # noqa: C419
        walk.inference.changed()
    return has_thawed


def move_to_heap(literal: Literal) -> Ref:
    """From the next walk on. What it gives stands in for it in this one."""
    kind, stand_in = literal.kind_in_heap.find(), as_reg(0)
    walk.inference.changed()
    if literal.site not in walk.in_heap:
        walk.in_heap.add(literal.site)
        contents = read(literal)
        outline = len(contents) if literal.cls is list else kind.outline_of(contents)
        kind.note_outline(outline if len(contents) == len(literal.first) else None)
        for item in contents:
            store(stand_in, kind.items, item if literal.cls is list else Const(item))
        for key, value in () if literal.cls is list else contents.items():
            store(stand_in, kind.values(key), value)
    return Ref(kind, stand_in)


def box(value: Value, slot: Slot) -> tuple[Int, Int]:
    """The tag and the payload of `value`, which `slot` may hold from now on."""
    if isinstance(value, Union):
        for kind in value.kinds:
            _admit(slot, kind, value.tag)
        return value.tag, value.payload
    value = as_record(value)
    if is_number(value):
        is_fixed = isinstance(value, Const)
        kind = NumberKind(value.cls, to_payload(value.value) if is_fixed else None)
        payload = to_payload(value.value) if is_fixed else _widened(value)
    elif isinstance(value, Const) and value.cls is np.ndarray:
        return box(constant_array(value), slot)
    elif isinstance(value, Const):
        kind, payload = ConstantKind(value.value, value.sources), 0
    elif isinstance(value, Record):
        return _box_record(value, slot)
    elif isinstance(value, Array):
        sizes = (*value.shape, *value.strides)
        kind = ArrayKind(value.dtype, (size if isinstance(size, int) else None for size in sizes), value.sources)
        words = POINTER, value.block, value.data - value.block, *sizes
        payload = allocate(8 * len(words), 1)
        for k, word in enumerate(words):
            code.store(payload + 8 * k, word)
    elif isinstance(value, Ref):
        kind, payload = value.kind, value.address
    elif isinstance(value, Literal):
        return box(move_to_heap(value), slot)
    elif isinstance(value, Closure):
        return box(plain_function(value), slot)
    else:
        unsupported("a generator that is kept")
    return walk.inference.tag(_admit(slot, kind)), payload


def unbox(kind: Any, payload: Reg) -> Value:
    """It never branches, so it may be added to any block."""
    kind = kind.find()
    if isinstance(kind, InnerKind):
        return kind.inner
    if isinstance(kind, TableKind) and kind.value is MISSING:
        return Const(foreign(kind.cls), kind.sources)
    if isinstance(kind, ConstantKind | TableKind):
        return Const(kind.value, kind.sources)
    if isinstance(kind, NumberKind):
        return _narrowed(payload, kind.cls) if kind.constant is None else Const(from_payload(kind.constant, kind.cls))
    if isinstance(kind, RecordKind):
        return Record(tuple(load(payload + CELL * k, slot) for k, slot in enumerate(kind.slots)), kind.cls)
    if isinstance(kind, ArrayKind):
        sizes = [code.load(payload + 8 * k) if size is None else size for k, size in enumerate(kind.sizes, 3)]
        block, axes = code.load(payload + 8), len(sizes) // 2
        data = block + code.load(payload + 16)
        return Array(kind.dtype, tuple(sizes[:axes]), tuple(sizes[axes:]), data, block, kind.sources)
    return Ref(kind, payload)


def unboxed(slot: Slot, tag: Callable[[], Reg], payload: Callable[[], Reg]) -> Value:
    """The two words are read only if they are needed."""
    kinds = slot.kinds()
    has_payload = any(kind.is_pointer or getattr(kind, "constant", 0) is None for kind in kinds)
    word = payload() if has_payload or len(kinds) > 1 else as_reg(0)
    return unbox(kinds[0], word) if len(kinds) == 1 else Union(kinds, tag(), word)


def load(address: Int, slot: Slot) -> Value:
    return unboxed(slot, lambda: code.load(address), lambda: code.load(address + 8))


def store(address: Int, slot: Slot, value: Value) -> None:
    slot.thaw()
    slot.find().is_written = True
    tag, payload = box(value, slot)
    code.store(address, tag)
    code.store(address + 8, payload)


def plain_function(value: Value) -> Value:
    """An inner function as Python would make it, so that it can be kept. It must use none of the variables around."""
    if not isinstance(value, Closure):
        return value
    outer, node = value.frame.function, value.node
    codes = (each for each in constants_in(outer.__code__) if isinstance(each, CodeType))
    found = [
        each
        for each in codes
        if (each.co_firstlineno, each.co_name) == (node.lineno, getattr(node, "name", "<lambda>"))
    ]
    code.guard(len(found) == 1 and not (found[0].co_freevars or value.defaults), "an inner function that is kept")
    known = walk.inference.at(("functions", found[0]), list)  # The importer keeps those that Python has made there.
    known += [] if known else [FunctionType(found[0], outer.__globals__)]
    return Const(known[0])


def constants_in(compiled: CodeType) -> Iterator[Any]:
    for constant in compiled.co_consts:
        yield constant
        yield from constants_in(constant) if isinstance(constant, CodeType) else ()


def kinds_in(value: Value) -> list[Any]:
    """Those of a `Union`, or the one of a constant that is no number. Anything else has none."""
    if isinstance(value, Union):
        return value.kinds
    return [ConstantKind(value.value)] if isinstance(value, Const) and not is_number(value) else []


def is_token(kind: Any) -> bool:
    """Whether it is a value that is equal to no other token: a text, None, or a member of a plain enum."""
    is_member = issubclass(kind.cls, enum.Enum) and kind.cls.__eq__ is object.__eq__
    return isinstance(kind, ConstantKind) and (kind.cls in (str, NoneType) or is_member)


def same_token(a: Value, b: Value) -> Bit | None:
    """`a == b` by their tags alone, or None unless both are tokens."""
    if not all(kinds and all(map(is_token, kinds)) for kinds in map(kinds_in, (a, b))):
        return None
    if not {kind.family for kind in kinds_in(a)} & {kind.family for kind in kinds_in(b)}:
        return False
    return equal(*(each.tag if isinstance(each, Union) else walk.inference.tag(*kinds_in(each)) for each in (a, b)))


def as_record(value: Value) -> Value:
    """A constant tuple, method, slice or range in its parts. Anything else stays as it is."""
    if not (isinstance(value, Const) and isinstance(value.value, tuple | slice | range | MethodType)):
        return value
    return Record(tuple(Const(part, value.sources) for part in parts_of_record(value.value)), value.cls)


def _admit(slot: Slot, kind: Any, tag: Int = None) -> Any:
    """`tag` is given if the value may be of other kinds too, which need not be left to Python with this one."""
    if isinstance(kind, InnerKind):
        return code.guard(
            negated(equal(tag, walk.inference.tag(kind))), "a generator or an inner function that is kept"
        )
    is_constant = isinstance(kind, ConstantKind)
    is_text, is_own_table = (
        is_constant and kind.value is TEXT,
        kind.sources and not (is_constant and is_immutable(kind.value)),
    )
    if slot.is_local or not (is_text or is_own_table):  # Each env must point to its own copy of a table.
        return slot.admit(kind)
    reason = "text that is made at run time and kept" if is_text else f"keeping a table {IS_SHARED}"
    _thaw(kind.sources)
    return code.guard(tag is not None and negated(equal(tag, walk.inference.tag(kind))), reason)


def _box_record(record: Record, slot: Slot) -> tuple[Int, Int]:
    size = len(record.items)
    kind = slot.record(record.cls, size)
    block = allocate(CELL * size, size)
    for k, item in enumerate(record.items):
        store(block + CELL * k, kind.slots[k], item)
    return walk.inference.tag(kind), block


def _widened(number: Number) -> Reg:
    kind = DTYPES[number.cls].kind
    if kind == "f":
        return code.convert("bitcast", code.convert("fpext", register(number), "double"), "i64")
    return code.convert("sext" if kind == "i" else "zext", register(number), "i64")


def _narrowed(payload: Int, cls: type) -> Number:
    kind = llvm_type(DTYPES[cls])
    if DTYPES[cls].kind == "f":
        return Number(code.convert("fptrunc", code.convert("bitcast", as_reg(payload), "double"), kind), cls)
    return Number(code.convert("trunc", as_reg(payload), kind), cls)
