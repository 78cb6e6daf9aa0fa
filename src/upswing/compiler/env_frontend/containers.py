"""Tuples, ranges, lists and deques: making them, reaching into them and going over them."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from upswing.compiler.env_frontend import cells
from upswing.compiler.env_frontend.flow import count, each, each_of, read, switch
from upswing.compiler.env_frontend.ir import Int, clamp, code, equal, less, negated, select, unsupported
from upswing.compiler.env_frontend.kinds import CELL, POINTER, DictKind, ListKind, Marker
from upswing.compiler.env_frontend.objects import DICTS, SETS, SHORT
from upswing.compiler.env_frontend.rules import call, primitive, rule, tuple_of
from upswing.compiler.env_frontend.scalars import as_index
from upswing.compiler.env_frontend.values import (
    NONE,
    Array,
    Const,
    Generator,
    Literal,
    Record,
    Ref,
    Value,
    integer,
    is_none,
    is_tuple,
)
from upswing.compiler.env_frontend.walk import walk

ITEMS, COUNT, ROOM = 8, 16, 24  # The words of a container's block.
UNROLLED = 4  # The longest range that is written out.
Body = Callable[[Value], Any]


def is_sequence(value: Value) -> bool:
    return issubclass(value.cls, tuple) or value.cls in (list, deque, range)


def known_items(value: Value, most: int = SHORT) -> Sequence[Value] | None:
    """The items of a sequence whose length is known now."""
    if is_tuple(value):
        return value.items
    if isinstance(value, Literal) and value.cls is list:
        return read(value)
    if isinstance(value, Const) and is_sequence(value) and len(value.value) <= most:
        return [Const(item, value.sources) for item in value.value]
    return None


def new_list(items: Sequence[Value] = ()) -> Value:
    if walk.site() not in walk.in_heap:
        return Literal(list, tuple(items), walk.site())
    made = new_container(list, room=len(items))
    for item in items:
        append(made, item)
    return made


def new_container(cls: type, option: Any = None, room: Int = 0) -> Ref:
    make = DictKind if cls in DICTS or cls in SETS else ListKind
    kind = walk.inference.at(walk.site(cls, option), lambda: make(walk.inference, cls, option))
    address, items = cells.allocate(2 * CELL, 1), cells.allocate(CELL * room, room)
    code.clear(items, CELL * room)
    for offset, word in ((0, POINTER), (ITEMS, items), (COUNT, 0), (ROOM, room)):
        code.store(address + offset, word)
    return Ref(kind, address)


def in_memory(container: Value) -> Ref:
    """For reading at a place that is known only at run time."""
    if isinstance(container, Literal):
        cells.move_to_heap(container)
        unsupported("a list or a dict that must be in memory")
    return cells.constant_container(container) if isinstance(container, Const) else container


def changeable(container: Value) -> Ref:
    sources = container.sources if isinstance(container, Const) else in_memory(container).kind.sources
    if sources is not None:
        cells.refuse_change(sources, f"changing a {container.cls.__name__}")
    return container


def length(sequence: Value) -> Int:
    if isinstance(sequence, Const):
        return len(sequence.value)
    if isinstance(sequence, Array):
        return sequence.shape[0]
    if sequence.cls is range:
        return steps_between(*map(as_index, sequence.items))
    if isinstance(sequence, Ref) and isinstance(sequence.kind, ListKind):
        return code.load(sequence.address + COUNT) // (2 if isinstance(sequence.kind, DictKind) else 1)
    return len(read(sequence) if isinstance(sequence, Literal) else sequence.items)


def steps_between(start: Int, stop: Int, step: Int) -> Int:
    code.guard(negated(equal(step, 0)), "a step of 0")
    is_down = less(step, 0)
    gap, stride = select(is_down, start - stop, stop - start), select(is_down, 0 - step, step)
    return select(less(gap, 0), 0, gap + (stride - 1)) // stride


def wrapped(index: Int, size: Int) -> Int:
    """Counted from the end if it is negative."""
    index = select(less(index, 0), index + size, index)
    code.guard(less(-1, index) & less(index, size), "an index out of range")
    return index


def span(piece: Value, size: Int) -> tuple[Int, Int, Int]:
    """The first index, the number of items and the step of a slice whose parts are no `Union`."""
    start, stop, step = cells.as_record(piece).items
    step = 1 if is_none(step) else as_index(step)
    is_down = less(step, 0)
    least, most = select(is_down, -1, 0), select(is_down, size - 1, size)

    def bound(given: Value, default: Int) -> Int:
        if is_none(given):
            return default
        index = as_index(given)
        return clamp(select(less(index, 0), index + size, index), least, most)

    start, stop = bound(start, select(is_down, most, least)), bound(stop, select(is_down, least, most))
    return start, steps_between(start, stop, step), step


def cell_at(container: Ref, index: Int) -> Int:
    return code.load(container.address + ITEMS) + CELL * index


def item_of(sequence: Value, key: Value) -> Value:
    if key.cls is slice:
        return each_of(cells.as_record(key).items, lambda *parts: _part_of(sequence, Record(parts, slice)))
    return item_at(sequence, wrapped(as_index(key), length(sequence)))


def item_at(sequence: Value, index: Int) -> Value:
    if sequence.cls is range:
        start, _, step = map(as_index, cells.as_record(sequence).items)
        return integer(start + step * index)
    if isinstance(sequence, Const) and isinstance(index, int):
        return Const(sequence.value[index], sequence.sources)
    if (items := known_items(sequence, UNROLLED)) is None:
        sequence = in_memory(sequence)
        return cells.load(cell_at(sequence, index), sequence.kind.items)
    if isinstance(index, int):
        return items[index]
    return switch(index, {k: partial(items.__getitem__, k) for k in range(len(items))})


def _part_of(sequence: Value, piece: Record) -> Value:
    start, size, step = span(piece, length(sequence))
    if isinstance(start, int) and isinstance(size, int) and isinstance(step, int) and not isinstance(sequence, Ref):
        items = [item_at(sequence, start + step * k) for k in range(size)]
        return new_list(items) if sequence.cls is list else tuple_of(items)
    if sequence.cls not in (list, tuple):
        unsupported(f"a slice of a {sequence.cls.__name__}")
    made = new_container(sequence.cls, room=size)
    count(lambda: size, lambda k: append(made, item_at(sequence, start + step * k)))
    return made


def set_item(sequence: Value, key: Value, item: Value) -> Value:
    index = wrapped(as_index(key), length(sequence))
    if isinstance(sequence, Literal) and isinstance(index, int):
        walk.variables[sequence] = (*read(sequence)[:index], item, *read(sequence)[index + 1 :])
    else:
        cells.store(cell_at(changeable(sequence), index), sequence.kind.items, item)
    return NONE


@rule(list.append, splits=1)
def append(sequence: Value, item: Value) -> Value:
    if isinstance(sequence, Literal):
        walk.variables[sequence] = (*read(sequence), item)
    else:
        cells.store(add_cells(changeable(sequence), 1), sequence.kind.items, item)
    return NONE


@rule(deque.append, splits=1)
def _append_to_deque(queue: Value, item: Value) -> Value:
    append(queue, item)
    if (most := queue.kind.option) is not None:
        with code.when(less(most, length(queue))):
            remove_cells(queue, 0, 1)
    return NONE


def add_cells(container: Ref, more: int) -> Int:
    """The address of the first."""
    address = container.address
    size, room = code.load(address + COUNT), code.load(address + ROOM)
    with code.when(less(room, size + more)):
        larger = 2 * size + 4
        items = cells.allocate(CELL * larger, larger)
        code.clear(items, CELL * larger)
        code.move(items, code.load(address + ITEMS), CELL * size)
        code.store(address + ITEMS, items)
        code.store(address + ROOM, larger)
    code.store(address + COUNT, size + more)
    return cell_at(container, size)


def remove_cells(container: Ref, first: Int, number: Int) -> None:
    left = code.load(container.address + COUNT) - number
    code.move(cell_at(container, first), cell_at(container, first + number), CELL * (left - first))
    code.store(container.address + COUNT, left)


def delete_item(sequence: Value, key: Value) -> Value:
    if key.cls is slice:
        first, number, step = span(key, length(sequence))
        code.guard(equal(step, 1), "deleting a slice that has a step")
    else:
        first, number = wrapped(as_index(key), length(sequence)), 1
    if isinstance(sequence, Literal) and isinstance(first, int) and isinstance(number, int):
        walk.variables[sequence] = (*read(sequence)[:first], *read(sequence)[first + number :])
    else:
        remove_cells(changeable(sequence), first, number)
    return NONE


@primitive()
def new_deque(maxlen: Value) -> Value:
    return new_container(deque, maxlen.value)


@primitive()
def sealed(items: Value) -> Value:
    """A tuple with the items of a list that nothing else refers to."""
    if isinstance(items, Literal):
        return tuple_of(read(items))
    kind = walk.inference.at(walk.site(tuple), lambda: ListKind(walk.inference, tuple))
    kind.find().items.absorb(items.kind.items)
    return Ref(kind, items.address)


def iterate(iterable: Value, body: Body) -> None:
    """Compile `body(item)` for each item: written out if they are few and known, and otherwise as a loop."""
    each(iterable, lambda one: _iterate(one, body))


def _iterate(iterable: Value, body: Body) -> Value:
    if isinstance(iterable, Const) and isinstance(iterable.value, (*DICTS, *SETS, str, type)):
        items = walk.inference.at(("members", id(iterable.value)), lambda: (tuple(iterable.value), iterable.value))[0]
        iterable = Const(items, iterable.sources)
    if isinstance(iterable, Generator):
        if not iterable.is_view and (iterable.is_used or iterable.depth != walk.loop_depth):
            unsupported("a generator that is used more than once")
        iterable.is_used = True
        iterable.run(body)
    elif iterable.cls in DICTS:
        iterate(call(dict.keys, iterable), body)
    elif iterable.cls in SETS:
        unsupported("going over a set, whose order only Python knows: sort it first")
    elif known_items(iterable, UNROLLED if iterable.cls is range else SHORT) is not None:
        k = 0
        while k < length(iterable):  # The body may change a list.
            body(item_at(iterable, k))
            k += 1
    elif is_sequence(iterable):
        count(lambda: length(iterable), lambda k: body(item_at(iterable, k)))
    elif hasattr(iterable.cls, "__array_interface__"):
        count(lambda: length(iterable), lambda k: body(call(operator.getitem, iterable, integer(k))))
    elif isinstance(iterable, Const) and isinstance(iterable.value, Marker):
        unsupported(f"going over {iterable.value}")
    else:
        iterate(call(iterable.cls.__iter__, iterable), body)
    return NONE


def unpacked(value: Value, number: int) -> Sequence[Value]:
    """For `a, b = value`."""

    def take(one: Value) -> Value:
        if not (is_sequence(one) or hasattr(one.cls, "__array_interface__")):
            return each(call(list, one), take)
        code.guard(equal(length(one), number), "another number of values than there are names for")
        return Record(tuple(call(operator.getitem, one, Const(k)) for k in range(number)))

    return each(value, take).items


def spread(value: Value) -> Sequence[Value]:
    """For `f(*value)`, which needs their number now."""
    if hasattr(value, "cls") and hasattr(value.cls, "__array_interface__") and isinstance(length(value), int):
        return unpacked(value, length(value))
    items = known_items(value, 4 * SHORT) if hasattr(value, "cls") else None
    items = known_items(call(list, value)) if items is None else items
    return unsupported("a * before values whose number is not known") if items is None else items
