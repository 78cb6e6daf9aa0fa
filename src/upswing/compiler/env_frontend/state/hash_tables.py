"""The hash table of a dict or a set in a heap, on its way from a Python object and back into one.

A set's order depends on its history, so its table is CPython's own, slot for slot. It is these words: the number of
slots less one, how many have ever been used, where `pop` goes on, and for each slot a hash and a place. The place is an
entry's number plus one, or `EMPTY`, or `REMOVED`.
"""

import ctypes
from collections.abc import Collection, Sequence
from typing import Any

MASK, FILL, FINGER, SLOTS, SLOT = 0, 8, 16, 24, 16  # Offsets, and the size of a slot.
EMPTY, REMOVED = 0, -1
LEAST_SLOTS, NEIGHBOURS, PERTURB_SHIFT = 8, 9, 5  # CPython's.
STAND_IN = 2**60  # This plus a slot's number is a key that lands in that slot.


class _SetObject(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask")),
        ("table", ctypes.POINTER(ctypes.c_ssize_t)),
        *((name, ctypes.c_ssize_t) for name in ("hash", "finger")),
    )


def table_of(container: Collection[Any]) -> list[int]:
    """Its entries are numbered in the order in which it gives them."""
    members = container if isinstance(container, set | frozenset) else set(container)
    numbers = {id(key): k for k, key in enumerate(container, 1)}
    inside = _SetObject.from_address(id(members))
    slots = inside.table[: 2 * (inside.mask + 1)]
    keys, slots[::2] = slots[::2], slots[1::2]
    slots[1::2] = [numbers.get(key, REMOVED) if key else EMPTY for key in keys]
    return [inside.mask, inside.fill, inside.finger, *slots]


def refill(members: set[Any], keys: Sequence[Any] | dict[int, Any], table: Sequence[int]) -> None:
    """Give `members` these keys, by their numbers, each in its slot. A table that is out of date is ignored."""
    keys = keys if isinstance(keys, dict) else dict(enumerate(keys))
    mask, _, finger, *slots = table
    used = {STAND_IN + k: (slots[2 * k], place) for k, place in enumerate(slots[1::2]) if place != EMPTY}
    members.clear()
    if {pair for pair in used.values() if pair[1] != REMOVED} != {(hash(key), k + 1) for k, key in keys.items()}:
        members.update(keys.values())
        return
    if mask >= LEAST_SLOTS:  # Taking most keys out leaves a table with eight slots for each of the others.
        extra = range(mask - (mask + 1) // 8)
        members.update(dict.fromkeys([*list(used)[: (mask + 1) // 8], *extra]))
        members.difference_update(extra)
    members.update(iter(used))
    for stand_in, (_, place) in used.items():
        if place != REMOVED:  # The key takes the one slot that is free on its way.
            members.remove(stand_in)
            members.add(keys[place - 1])
    for stand_in in used:
        members.discard(stand_in)
    _SetObject.from_address(id(members)).finger = finger
