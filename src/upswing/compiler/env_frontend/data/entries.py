"""The entries of a dict or a set in memory: a list of each key and then its value, and a hash table over that.

`hash_tables` has the table's layout. A few texts are found sooner by their tags, and then the table is left alone.
With a table, an entry that is removed leaves a gap, whose tags are 0.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from upswing.compiler.env_frontend.data.containers import Body, length
from upswing.compiler.env_frontend.data.keys import can_hash, has_hash, hash_of, same_key
from upswing.compiler.env_frontend.data.storage import (
    add_cells,
    add_to_word,
    cell_at,
    count_unchanged,
    kind_made_here,
    new_container,
    note_change,
    remove_cells,
    word,
)
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.flow import branch
from upswing.compiler.env_frontend.emit.ir import Bit, Int, Local, Reg, as_reg, code, equal, less, negated, select
from upswing.compiler.env_frontend.emit.values import Const, Ref, Union, Value
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state.hash_tables import (
    EMPTY,
    FILL,
    FINGER,
    LEAST_SLOTS,
    MASK,
    NEIGHBOURS,
    PERTURB_SHIFT,
    REMOVED,
    SLOT,
    SLOTS,
)
from upswing.compiler.env_frontend.state.kinds import CELL, COUNT, FEW_KEYS, GAPS, ITEMS, POINTER, TABLE, DictKind, Slot
from upswing.compiler.env_frontend.state.objects import SETS

PLACE = 8  # Its offset in a slot.


class Found(NamedTuple):
    """`place` is the entry's number, or -1. With a table, `slot` is the one that the key has or would get."""

    place: Int
    slot: Int = None
    hashed: Int = None

    @property
    def is_there(self) -> Bit:
        return less(-1, self.place)


def is_hashed(mapping: Ref) -> bool:
    return _needs_table(mapping.kind)


def _needs_table(kind: Any) -> bool:
    keys = kind.items.kinds()
    are_few = kind.cls not in SETS and len(keys) <= FEW_KEYS and all(map(cells.is_token, keys))
    return not are_few and all(map(can_hash, keys))


def new_mapping(cls: type, option: Any = None) -> Ref:
    made = new_container(cls, option)
    if cls in SETS or is_hashed(made):
        _new_table(made, LEAST_SLOTS)
    return made


def new_record(pairs: dict[Any, Value]) -> Ref | None:
    """A dict with a few texts for keys, written straight out. None if it is not one, or must have a table."""
    if (outline := DictKind.outline_of(pairs)) is None or _needs_table(kind_made_here(dict)):
        return None
    made = new_container(dict, room=2 * len(pairs), outline=outline)
    for place, (key, value) in enumerate(pairs.items()):
        cells.store(cell_at(made, 2 * place), made.kind.items, Const(key))
        set_value(made, place, Const(key), value)
    return made


def key_at(mapping: Ref, place: Int) -> Value:
    return cells.load(cell_at(mapping, 2 * place), mapping.kind.items)


def value_at(mapping: Ref, place: Int, key: Value) -> Value:
    either = Slot(walk.inference, is_local=True)
    for slot in (slots := _slots_for(mapping, key)):
        for kind in slot.kinds() if len(slots) > 1 else ():
            either.admit(kind)
    return cells.load(cell_at(mapping, 2 * place + 1), slots[0] if len(slots) == 1 else either)


def set_value(mapping: Ref, place: Int, key: Value, value: Value) -> None:
    slots = [] if mapping.cls in SETS else _slots_for(mapping, key)
    if len(slots) > 1:  # Its block is made only once.
        tag, payload = cells.box(value, either := Slot(walk.inference, is_local=True))
        value = Union(either.kinds(), tag, payload)
    for slot in slots:
        cells.store(cell_at(mapping, 2 * place + 1), slot, value)


def _slots_for(mapping: Ref, key: Value) -> list[Slot]:
    known = [getattr(each, "value", None) for each in (key.kinds if isinstance(key, Union) else [key])]
    return list(dict.fromkeys(mapping.kind.values(each).find() for each in known))


def search(mapping: Ref, key: Value) -> Found:
    if (keys := mapping.kind.outline) is not None and isinstance(key, Const):
        return Found(keys.index(key.value) if isinstance(key.value, str) and key.value in keys else -1)
    if not has_hash(key) and is_hashed(mapping):  # It then does without a table.
        cells.box(key, mapping.kind.items)
    place = Local(first=-1)
    if not is_hashed(mapping):
        index = Local(first=end_of(mapping))
        with code.repeat() as go_on_if:
            place.set(here := index.get() - 1)
            go_on_if(less(-1, here))
            go_on_if(negated(same_key(key_at(mapping, here), key)))
            index.set(here)
        return Found(place.get())

    hashed, chosen = hash_of(key), Local(first=0)
    with _probing(_table(mapping), hashed) as (slot, go_on_if):
        number = code.load(slot + PLACE)
        is_empty = equal(number, EMPTY)
        is_taken = equal(number, REMOVED) | (is_empty & equal(chosen.get(), 0))
        chosen.set(select(is_taken, slot, chosen.get()))
        go_on_if(negated(is_empty))
        with code.when(less(0, number) & equal(code.load(slot), hashed)):
            with code.when(same_key(key_at(mapping, number - 1), key)):
                place.set(number - 1)
                chosen.set(slot)
            go_on_if(less(place.get(), 0))
    return Found(place.get(), chosen.get(), hashed)


def add(mapping: Ref, key: Value, found: Found) -> None:
    """At `end_of` it. Its value must be set next."""
    cells.store(add_cells(mapping, 2), mapping.kind.items, key)
    if found.slot is not None:
        table, used = _table(mapping), length(mapping)
        fill = code.load(table + FILL) + select(equal(code.load(found.slot + PLACE), EMPTY), 1, 0)
        code.store(table + FILL, fill)
        code.store(found.slot, found.hashed)
        code.store(found.slot + PLACE, end_of(mapping))
        resize_if(mapping, is_crowded(mapping), used * select(less(50_000, used), 2, 4))


def end_of(mapping: Ref) -> Int:
    return word(mapping, COUNT) // 2


def place_at_end(mapping: Ref, is_last: Bit) -> Int:
    """Of one that is not empty."""
    place = Local(first=select(is_last, end_of(mapping) - 1, 0))
    with code.repeat() as go_on_if:
        go_on_if(_is_gap(mapping, place.get()))
        place.set(place.get() + select(is_last, -1, 1))
    return place.get()


def remove(mapping: Ref, found: Found) -> None:
    if found.slot is None:
        remove_cells(mapping, 2 * found.place, 2)
        return
    code.store(found.slot + PLACE, REMOVED)
    code.clear(cell_at(mapping, 2 * found.place), 2 * CELL)
    add_to_word(mapping, GAPS, 2)
    note_change(mapping)
    with code.when(less(word(mapping, COUNT), 2 * word(mapping, GAPS))):
        _close_gaps(mapping)


def _close_gaps(mapping: Ref) -> None:
    places, kept = cells.allocate(8 * end_of(mapping)), Local(first=0)
    with code.count_to(end_of(mapping)) as place, code.when(negated(_is_gap(mapping, place))):
        code.move(cell_at(mapping, 2 * kept.get()), cell_at(mapping, 2 * place), 2 * CELL)
        kept.set(kept.get() + 1)
        code.store(places + 8 * place, kept.get())
    with _each_slot(_table(mapping)) as slot, code.when(less(0, number := code.load(slot + PLACE))):
        code.store(slot + PLACE, code.load(places + 8 * (number - 1)))
    code.store(mapping.address + COUNT, 2 * kept.get())
    code.store(mapping.address + GAPS, 0)


def _is_gap(mapping: Ref, place: Int) -> Bit:
    return equal(code.load(cell_at(mapping, 2 * place)), 0)


def clear(mapping: Ref) -> None:
    note_change(mapping)
    for offset in (COUNT, GAPS):
        code.store(mapping.address + offset, 0)
    if is_hashed(mapping):
        _replace_table(mapping, LEAST_SLOTS)


def each_place(mapping: Ref, body: Body) -> None:
    """In Python's order. For a set with no table there is none that could be known."""

    def visit_slot(k: Int) -> None:
        number = code.load(_slot_at(table, k) + PLACE)
        branch(less(0, number), lambda: body(number - 1))

    if not is_hashed(mapping):
        count_unchanged(mapping, length(mapping), body)
    elif mapping.cls in SETS:
        count_unchanged(mapping, code.load((table := _table(mapping)) + MASK) + 1, visit_slot)
    else:
        count_unchanged(mapping, end_of(mapping), lambda k: branch(negated(_is_gap(mapping, k)), lambda: body(k)))


# What only sets need, to fill their tables as CPython does.


def is_crowded(members: Ref, more: Int = 0) -> Bit:
    table = _table(members)
    return negated(less((code.load(table + FILL) + more) * 5, code.load(table + MASK) * 3))


def is_full_of_gaps(members: Ref) -> Bit:
    table = _table(members)
    return less(code.load(table + MASK) // 4, code.load(table + FILL) - length(members))


def resize_if(mapping: Ref, bit: Bit, least: Int) -> None:
    with code.when(bit):
        size = Local(first=LEAST_SLOTS)
        with code.repeat() as go_on_if:
            go_on_if(negated(less(least, size.get())))
            size.set(size.get() * 2)
        old, new = _table(mapping), _replace_table(mapping, size.get())
        code.store(new + FILL, length(mapping))
        with (
            _each_slot(old) as source,
            code.when(less(0, code.load(source + PLACE))),
            _probing(new, code.load(source)) as (slot, go_on_if),
        ):
            with code.when(is_free := equal(code.load(slot + PLACE), EMPTY)):
                code.move(slot, source, SLOT)
            go_on_if(negated(is_free))


def can_mirror(members: Ref, other: Ref) -> Bit:
    """Whether CPython would copy the slots of `other` into the same slots."""
    own, table = _table(members), _table(other)
    is_as_large = equal(code.load(own + MASK), code.load(table + MASK))
    return is_as_large & equal(code.load(own + FILL), 0) & equal(code.load(table + FILL), length(other))


def mirror(members: Ref, other: Ref) -> None:
    """`members` has been given the keys of `other`, in their order."""
    own, table, number = _table(members), _table(other), Local(first=0)
    with _each_slot(table) as slot:
        is_used = less(0, code.load(slot + PLACE))
        number.set(number.get() + select(is_used, 1, 0))
        code.store(own + (slot - table), code.load(slot))
        code.store(own + (slot - table) + PLACE, select(is_used, number.get(), EMPTY))


def next_to_pop(members: Ref) -> Found:
    table = _table(members)
    with code.repeat() as go_on_if:
        k = code.load(table + FINGER) & code.load(table + MASK)
        code.store(table + FINGER, k + 1)
        go_on_if(less(number := code.load((slot := _slot_at(table, k)) + PLACE), 1))
    return Found(number - 1, slot)


def take_over(members: Ref, other: Ref) -> None:
    """`other` is new, and is not used again."""
    members.kind.items.absorb(other.kind.items)
    code.store(_table(other) + FINGER, code.load(_table(members) + FINGER))
    code.move(members.address + ITEMS, other.address + ITEMS, GAPS)
    note_change(members)


def _table(mapping: Ref) -> Reg:
    return code.load(mapping.address + TABLE)


def _new_table(mapping: Ref, slots: Int) -> Reg:
    code.clear(table := cells.allocate(size := SLOT * slots + SLOTS), size)
    code.store(table + MASK, slots - 1)
    code.store(mapping.address + (TABLE - 8), POINTER)
    code.store(mapping.address + TABLE, table)
    return table


def _replace_table(mapping: Ref, slots: Int) -> Reg:
    finger = code.load(_table(mapping) + FINGER)
    code.store((table := _new_table(mapping, slots)) + FINGER, finger)
    return table


def _slot_at(table: Reg, k: Int) -> Int:
    return table + SLOT * k + SLOTS


@contextmanager
def _each_slot(table: Reg) -> Iterator[Int]:
    with code.count_to(code.load(table + MASK) + 1) as k:
        yield _slot_at(table, k)


@contextmanager
def _probing(table: Reg, hashed: Int) -> Iterator[tuple[Int, Callable[[Bit], None]]]:
    """A slot and its neighbours, and then on to a slot that depends on more of the hash's bits."""
    mask = code.load(table + MASK)
    first, offset, perturb = Local(first=as_reg(hashed) & mask), Local(first=0), Local(first=hashed)
    with code.repeat() as go_on_if:
        start, k, bits = first.get(), offset.get(), perturb.get()
        yield _slot_at(table, start + k), go_on_if
        is_near, shifted = (
            less(k, NEIGHBOURS) & less(start + (NEIGHBOURS - 1), mask),
            code.binary("lshr", bits, PERTURB_SHIFT),
        )
        offset.set(select(is_near, k + 1, 0))
        perturb.set(select(is_near, bits, shifted))
        first.set(select(is_near, start, start * 5 + shifted + 1 & mask))
