"""Tuples, ranges, lists and deques: making them, reaching into them and going over them."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.scalars import as_index
from upswing.compiler.env_frontend.data.storage import (
    add_cell_in_front,
    add_cells,
    cell_at,
    cells_in_use,
    changeable,
    count_unchanged,
    in_memory,
    kind_made_here,
    new_container,
    remove_cells,
)
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.exceptions import catching, require
from upswing.compiler.env_frontend.emit.flow import Join, count, each, each_of, loop, read, switch
from upswing.compiler.env_frontend.emit.ir import (
    Int,
    Local,
    clamp,
    code,
    equal,
    is_below,
    is_exactly,
    less,
    negated,
    select,
)
from upswing.compiler.env_frontend.emit.rules import call, is_unknown_text, primitive, rule, tuple_of
from upswing.compiler.env_frontend.emit.values import (
    NONE,
    Array,
    Const,
    Generator,
    Literal,
    Record,
    Ref,
    Union,
    Value,
    integer,
    is_none,
    is_number,
    is_tuple,
)
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state.kinds import (
    DictKind,
    ListKind,
    Marker,
    NumberKind,
    RecordKind,
)
from upswing.compiler.env_frontend.state.objects import SHORT

UNROLLED = 4  # The longest range, array or list in memory whose loop is written out.
MOST_UNROLLED_CODE = 2500  # Instructions.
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


def new_list(items: Sequence[Value] = (), *, is_draft: bool = False) -> Value:
    """A draft is filled and then copied, so that it need not go to the heap just because the finished list does."""
    if (site := walk.site(is_draft)) not in walk.in_heap:
        return Literal(list, tuple(items), site, kind_made_here(list))
    made = new_container(list, room=len(items), outline=len(items))
    for k, item in enumerate(items):
        cells.store(cell_at(made, k), made.kind.items, item)
    return made


def length(sequence: Value) -> Int:
    if isinstance(sequence, Const):
        return len(sequence.value)
    if isinstance(sequence, Array):
        return sequence.shape[0]
    if sequence.cls is range:
        return steps_between(*map(as_index, sequence.items))
    if isinstance(sequence, Ref) and isinstance(sequence.kind, ListKind):
        if (outline := sequence.kind.outline) is not None:
            return outline if isinstance(outline, int) else len(outline)
        return cells_in_use(sequence) // (2 if isinstance(sequence.kind, DictKind) else 1)
    return len(read(sequence) if isinstance(sequence, Literal) else sequence.items)


def steps_between(start: Int, stop: Int, step: Int) -> Int:
    code.guard(negated(equal(step, 0)), "a step of 0")
    is_huge = any(isinstance(each, int) and abs(each) > 2**62 for each in (start, stop, step))
    code.guard(not is_huge or all(isinstance(each, int) for each in (start, stop, step)), "such a long range")
    is_down = less(step, 0)
    gap, stride = select(is_down, start - stop, stop - start), select(is_down, 0 - step, step)
    return select(less(gap, 0), 0, gap + (stride - 1)) // stride


def wrapped(index: Int, size: Int, *, raises: bool = False) -> Int:
    """Counted from the end if it is negative. With `raises`, the user's own code may catch an `IndexError`."""
    index = select(less(index, 0), index + size, index)
    if raises and walk.frames[-1].package != "upswing":
        require(is_below(index, size), IndexError, "an index out of range")
    else:
        code.guard(is_below(index, size), "an index out of range")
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


def item_of(sequence: Value, key: Value) -> Value:
    if key.cls is slice:
        return each_of(cells.as_record(key).items, lambda *parts: _part_of(sequence, Record(parts, slice)))
    return item_at(sequence, wrapped(as_index(key), length(sequence), raises=True))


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
    code.guard(sequence.cls is not deque, "a slice of a deque")
    start, size, step = span(piece, length(sequence))
    if sequence.cls is range:
        first, _, stride = map(as_index, cells.as_record(sequence).items)
        return Record(
            tuple(map(integer, (first + stride * start, first + stride * (start + step * size), stride * step))), range
        )
    if all(isinstance(each, int) for each in (start, size, step)) and size <= 4 * SHORT:
        items = [item_at(sequence, start + step * k) for k in range(size)]
        return new_list(items) if sequence.cls is list else tuple_of(items)
    made = new_container(list if sequence.cls is list else tuple, room=size)
    count(lambda: size, lambda k: append(made, item_at(sequence, start + step * k)))
    return made


def set_item(sequence: Value, key: Value, item: Value) -> Value:
    index = wrapped(as_index(key), length(sequence), raises=True)
    if isinstance(sequence, Literal) and isinstance(index, int):
        walk.variables[sequence] = (*read(sequence)[:index], item, *read(sequence)[index + 1 :])
    else:
        cells.store(cell_at(stored := changeable(sequence), index), stored.kind.items, item)
    return NONE


@rule(list.append, splits=1)
def append(sequence: Value, item: Value) -> Value:
    if isinstance(sequence, Literal) and len(read(sequence)) < 4 * SHORT:
        walk.variables[sequence] = (*read(sequence), item)
    else:
        cells.store(add_cells(stored := changeable(sequence), 1), stored.kind.items, item)
    return NONE


@rule(deque.append, splits=1)
def _append_to_deque(queue: Value, item: Value) -> Value:
    append(queue := changeable(queue), item)
    if (most := queue.kind.option) is not None:
        with code.when(less(most, length(queue))):
            remove_cells(queue, 0, 1)
    return NONE


@rule(deque.appendleft, splits=1)
def _append_in_front(queue: Value, item: Value) -> Value:
    cells.store(add_cell_in_front(queue := changeable(queue)), queue.kind.items, item)
    if (most := queue.kind.option) is not None:
        with code.when(less(most, length(queue))):
            remove_cells(queue, most, 1)
    return NONE


def delete_item(sequence: Value, key: Value) -> Value:
    if key.cls is not slice:
        return _delete_items(sequence, wrapped(as_index(key), length(sequence), raises=True), 1)

    def delete(*parts: Value) -> Value:
        first, number, step = span(Record(parts, slice), length(sequence))
        if is_exactly(step, 1):
            return _delete_items(sequence, first, number)
        highest, stride = (
            select(less(step, 0), first, first + step * (number - 1)),
            select(less(step, 0), step, 0 - step),
        )
        count(lambda: number, lambda k: _delete_items(sequence, highest + stride * k, 1))
        return NONE

    return each_of(cells.as_record(key).items, delete)


def _delete_items(sequence: Value, first: Int, number: Int) -> Value:
    if isinstance(sequence, Literal) and isinstance(first, int) and isinstance(number, int):
        walk.variables[sequence] = (*read(sequence)[:first], *read(sequence)[first + number :])
    else:
        remove_cells(changeable(sequence), first, number)
    return NONE


@primitive()
def new_deque(maxlen: Value) -> Value:
    code.guard(is_none(maxlen) or (isinstance(maxlen, Const) and maxlen.value >= 0), "a deque whose maxlen varies")
    return new_container(deque, None if is_none(maxlen) else as_index(maxlen))


@primitive()
def sealed(items: Value) -> Value:
    """A tuple with the items of a list that nothing else refers to."""
    if isinstance(size := length(items), int) and (size <= SHORT or isinstance(items, Literal)):
        return tuple_of([item_at(items, k) for k in range(size)])
    (kind := kind_made_here(tuple)).note_outline(None)
    kind.items.absorb(items.kind.items)
    return Ref(kind, items.address)


def iterate(iterable: Value, body: Body) -> None:
    """Compile `body(item)` for each item: written out if they are few and known, and otherwise as a loop."""
    each(iterable, lambda one: _iterate(one, body))


def _iterate(iterable: Value, body: Body) -> Value:
    if isinstance(iterable, Const) and isinstance(iterable.value, str | bytes | type):
        items = walk.inference.at(("members", id(iterable.value)), lambda: (tuple(iterable.value), iterable.value))[0]
        iterable = Const(items, iterable.sources)
    if isinstance(iterable, Generator):
        is_fresh = not iterable.is_used and iterable.born >= walk.loop_head
        code.guard(is_fresh or iterable.is_view or iterable.can_resume, "a generator that is used more than once")
        iterable.is_used = True
        iterable.run(body)
    elif isinstance(iterable, Ref) and iterable.cls is deque:
        count_unchanged(iterable, length(iterable), lambda k: body(item_at(iterable, k)))
    elif _is_indexed(iterable):
        _go_by_index(iterable, body)
    elif is_unknown_text(iterable):
        iterate(call(str.__iter__, iterable), body)
    elif hasattr(iterable.cls, "__iter__"):
        each(call(iterable.cls.__iter__, iterable), lambda one: _follow(one, body))
    else:
        what = iterable.value if iterable.cls is Marker else f"a {iterable.cls.__name__}"
        code.guard(hasattr(iterable.cls, "__getitem__"), f"going over {what}")
        position = Local(first=-1)

        def following() -> Value:
            position.set(index := position.get() + 1)
            return call(iterable.cls.__getitem__, iterable, integer(index))

        _until(IndexError, following, body)
    return NONE


def _go_by_index(iterable: Value, body: Body) -> None:
    """A short loop is written out, so that its items are known, unless they are only numbers and its body is long."""
    k, site, size, rolled = 0, walk.site(), code.size, walk.inference.at("long loops", set)
    while _is_short(iterable) and not (site in rolled and _has_only_numbers(iterable)):
        if k >= (total := _count_of(iterable)):  # The body may change a list.
            return
        body(_entry_at(iterable, k))
        k += 1
        if k + 1 < total and (code.size - size) * total > MOST_UNROLLED_CODE * k:
            rolled.add(site)
    count(lambda: _count_of(iterable), lambda k: body(_entry_at(iterable, k)), Local(first=k))


def _has_only_numbers(value: Value) -> bool:
    if value.cls in (range, np.ndarray) or isinstance(value, Ref):
        return True
    if (items := known_items(value)) is None:
        return is_number(value)
    return all(not isinstance(item, Union) and _has_only_numbers(item) for item in items)


def _follow(iterator: Value, body: Body) -> None:
    if isinstance(iterator, Generator):
        iterate(iterator, body)
    else:
        _until(StopIteration, lambda: call(iterator.cls.__next__, iterator), body)


def _until(exception: type, following: Callable[[], Value], body: Body) -> None:
    def step(end: Join) -> None:
        body(catching(following, [(exception, end.jump)]))

    loop(step)


def _is_indexed(iterable: Value) -> bool:
    return is_sequence(iterable) or iterable.cls is np.ndarray


def _count_of(iterable: Value) -> Int:
    return length(iterable) if is_sequence(iterable) else as_index(call(len, iterable))


def _entry_at(iterable: Value, index: Int) -> Value:
    return item_at(iterable, index) if is_sequence(iterable) else call(operator.getitem, iterable, integer(index))


def _is_short(iterable: Value) -> bool:
    is_flat = isinstance(iterable, Ref) and all(isinstance(kind, NumberKind) for kind in iterable.kind.items.kinds())
    if is_flat or iterable.cls in (range, np.ndarray):
        return isinstance(size := _count_of(iterable), int) and size <= UNROLLED
    return known_items(iterable) is not None


@primitive()
def iterator(iterable: Value) -> Value:
    """`iter(iterable)`. That of a sequence can be left and taken up again, as by `next`."""
    if not _is_indexed(iterable) or iterable.cls is deque:
        return (
            iterable
            if isinstance(iterable, Generator) and not iterable.is_view
            else Generator(partial(iterate, iterable))
        )
    position = Local(first=0)

    def run(body: Body) -> None:
        count(lambda: _count_of(iterable), lambda k: body(_entry_at(iterable, k)), position)
        position.set(2**62)  # It stays used up, even if its list grows.

    return Generator(run, can_resume=True)


@primitive()
def has_known_length(sequence: Value) -> Value:
    return Const(isinstance(length(sequence), int))


def unpacked(value: Value, number: int) -> Sequence[Value]:
    """For `a, b = value`."""

    def take(one: Value) -> Value:
        if not _is_indexed(one):
            return each(call(list, one), take)
        code.guard(equal(_count_of(one), number), "another number of values than there are names for")
        return Record(tuple(_entry_at(one, k) for k in range(number)))

    return tuple(each(value, take).items)


def spread(value: Value) -> Sequence[Value]:
    """For `f(*value)`, which needs their number now."""
    size: Int
    if isinstance(value, Union):
        size = next((size for size in map(_length_of_kind, value.kinds) if size is not None), None)
    else:
        value = value if _is_indexed(value) else call(list, value)
        size = _count_of(value)
    code.guard(isinstance(size, int) and size <= 4 * SHORT, "a * before values whose number is not known")
    return unpacked(value, size)


def _length_of_kind(kind: Any) -> int | None:
    if isinstance(kind, RecordKind):
        return len(kind.slots)
    return kind.outline if isinstance(kind, ListKind) else next(iter(getattr(kind, "sizes", ())), None)
