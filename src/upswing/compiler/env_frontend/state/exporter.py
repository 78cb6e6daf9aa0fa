"""Copies an env's heap back into the objects that it came from."""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from upswing.compiler.env_frontend.emit.values import from_payload
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.hash_tables import refill
from upswing.compiler.env_frontend.state.kinds import (
    TABLE,
    ArrayKind,
    ConstantKind,
    DictKind,
    ListKind,
    NumberKind,
    ObjectKind,
    RecordKind,
    Slot,
)
from upswing.compiler.env_frontend.state.objects import (
    DICTS,
    SETS,
)
from upswing.compiler.kernels.heaps import HEADER, ROOT

if TYPE_CHECKING:
    from upswing.compiler.env_frontend.state.constants import Constants

from upswing.compiler.env_frontend.state.heap import Arenas

UNCHANGED = object()  # A table, which stays with its Python object.
MOST_DEPTH = 40


def empty_container(cls: Any, option: Any) -> Any:
    return deque(maxlen=option) if cls is deque else cls(option) if cls is defaultdict else cls()


def fill_container(container: Any, items: dict[int, Any], table: Sequence[int] = ()) -> None:
    """`items` are by their places, which a set's hash `table` refers to. A dict's are pairs."""
    container.clear()
    if type(container) is set:
        refill(container, items, table)
    elif type(container) in DICTS:
        for key, value in items.values():  # A Counter's `update` would count them.
            container[key] = value
    else:
        container.extend(items.values())


def blank(cls: Any) -> Any:
    return cls() if cls is SimpleNamespace else object.__new__(cls)


class Exporter:
    """Reads heap `number` of `arenas`, which is played at `home`, into the `originals` that it came from."""

    def __init__(self, constants: "Constants", arenas: Arenas, number: int, home: int, originals: list[Any]) -> None:
        self._constants, self._arenas, self._home, self._originals = constants, arenas, home, originals
        self._shift = int(arenas.addresses[number]) - arenas.first - home
        self._inference, self._read = constants.inference, dict[int, Any]()
        self._depth, self._waiting = 0, list[Callable[[], None]]()

    def read_root(self, slot: Slot) -> Any:
        root = self._read_cells(self._home + ROOT, [slot])[0]
        while self._waiting:
            self._waiting.pop()()
        return root

    def _fill_in(self, fill: Callable[[], None]) -> None:
        """A long chain of objects is read piece by piece, since Python's stack would not hold it."""
        if self._depth == MOST_DEPTH:
            self._waiting.append(fill)
            return
        self._depth += 1
        fill()
        self._depth -= 1

    def _read_cells(self, address: int, slots: Sequence[Slot]) -> list[Any]:
        words = self._words(address, 2 * len(slots))
        return list(map(self._value, words[::2], words[1::2], slots))

    def _value(self, tag: int, payload: int, slot: Slot) -> Any:
        if isinstance(kind := self._inference.kind_tagged(tag), NumberKind):
            return from_payload(payload, kind.cls)
        if not kind.is_pointer:
            return kind.value if isinstance(kind, ConstantKind) else UNCHANGED
        if payload in self._read or payload in self._constants.at:
            return self._read[payload] if payload in self._read else self._constants.at[payload]
        kind = slot.get(kind.family)
        if isinstance(kind, ObjectKind):
            return self._read_object(payload, kind)
        if isinstance(kind, ListKind):
            return self._read_container(payload, kind)
        if isinstance(kind, ArrayKind):
            return self._read_array(payload, kind)
        if isinstance(kind, RecordKind):
            return objects.record_from(self._read_cells(payload, kind.slots), kind.cls)
        return self._original(payload)

    def _read_object(self, address: int, kind: ObjectKind) -> Any:
        number, count = divmod(self._words(address - 8, 1)[0], 2**32)
        owner = self._read[address] = self._originals[number] if number else blank(kind.cls)
        words = self._words(address, 2 * count + 1)

        def fill() -> None:
            for k, name, slot in self._fields_to_read(words[-1], is_new=not number):
                value = self._value(words[k], words[k + 1], slot)
                if value is not UNCHANGED and objects.field_of(owner, name) is not value:
                    objects.set_field(owner, name, value)

        self._fill_in(fill)
        return owner

    def _fields_to_read(self, layout: int, *, is_new: bool) -> Any:
        """With the place of each among the block's words. Most are settings, which compiled code cannot change."""

        def find() -> list[tuple[int, str, Slot]]:
            fields = enumerate(inference.layouts[layout])
            return [(2 * k, name, slot) for k, (name, slot) in fields if is_new or slot.holds_state]

        inference = self._inference
        return inference.at(("fields to read", layout, is_new, inference.walk, inference.version), find)

    def _read_container(self, address: int, kind: Any) -> Any:
        cls, original = kind.cls, self._original(address)
        if cls is tuple or (cls is frozenset and original is not None):
            made = cls(self._items(address, kind).values())  # Also with an original, whose items may have changed.
            return made if original is None else original
        if cls is frozenset:
            refill(members := set[Any](), self._items(address, kind), self._table(address))
            return frozenset(members)
        container = self._read[address] = empty_container(cls, kind.option) if original is None else original
        table = self._table(address) if cls is set else ()
        self._fill_in(lambda: fill_container(container, self._items(address, kind), table))
        return container

    def _items(self, address: int, kind: Any) -> dict[int, Any]:
        """By their places. A dict's are pairs."""
        _, first, count, *rest = self._words(address, kind.words)
        words, value, items = self._words(first, 2 * count), self._value, kind.items
        if not isinstance(kind, DictKind):
            start = rest[-1] if kind.cls is deque else 0  # Its gaps.
            return {k: value(words[2 * k], words[2 * k + 1], items) for k in range(start, count)}
        keys = {k: value(words[4 * k], words[4 * k + 1], items) for k in range(count // 2) if words[4 * k]}
        if kind.cls in SETS:
            return keys
        return {k: (key, value(words[4 * k + 2], words[4 * k + 3], kind.values(key))) for k, key in keys.items()}

    def _table(self, address: int) -> list[int]:
        table = self._words(address + TABLE, 1)[0]
        return self._words(table, (self._words(table - HEADER, 1)[0] - HEADER) // 8)

    def _read_array(self, address: int, kind: ArrayKind) -> np.ndarray:
        _, block, offset, *sizes = self._words(address, 3 + len(kind.sizes))
        shape, strides = tuple(sizes[: len(sizes) // 2]), tuple(sizes[len(sizes) // 2 :])
        base = self._read.get(block) if kind.sources is None else self._constants.at[block]
        if base is None:
            base, room = self._original(block), self._words(block - HEADER, 1)[0] - HEADER
            if base is None:
                base = np.empty(shape, kind.dtype)
                if offset or base.strides != strides or room - base.nbytes not in range(8):
                    base = np.empty(room, np.uint8)
            data = self._arenas.bytes[block + self._shift :][: base.nbytes]
            if base.flags.writeable:
                base.reshape(-1, order="A").view(np.uint8)[:] = data
            self._read[block] = base
        if not offset and (base.dtype, base.shape, base.strides) == (kind.dtype, shape, strides):
            return base
        if 0 in shape:  # Its offset may lie outside the base.
            return np.empty(shape, kind.dtype)
        return np.ndarray(shape, kind.dtype, base.reshape(-1, order="A"), offset, strides)

    def _original(self, address: int) -> Any:
        return self._originals[self._words(address - 8, 1)[0] >> 32]

    def _words(self, address: int, count: int) -> list[int]:
        if address - self._home not in range(self._arenas.capacity):  # A tuple out of a constant table.
            return list((ctypes.c_int64 * count).from_address(address))
        first = (address + self._shift) // 8
        return self._arenas.words[first : first + count].tolist()
