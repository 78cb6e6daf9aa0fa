"""Copies an env's objects into its heap. `kernels/heaps.py` has the layout."""

import gc
import mmap
from collections import defaultdict, deque
from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from upswing.compiler.env_frontend.emit.values import DTYPES, to_payload
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.hash_tables import table_of
from upswing.compiler.env_frontend.state.kinds import (
    CELL,
    MISSING,
    POINTER,
    SHARED,
    TABLE,
    ArrayKind,
    CannotCompileError,
    ConstantKind,
    DictKind,
    HandleKind,
    ListKind,
    NumberKind,
    ObjectKind,
    Slot,
    Sources,
    TableKind,
    Text,
    container_kind,
)
from upswing.compiler.env_frontend.state.objects import (
    CONTAINERS,
    DICTS,
    GENERATORS,
    SETS,
    SHORT,
    are_equal,
    is_immutable,
)
from upswing.compiler.kernels.heaps import COLLECT_AT, FIRST_BLOCK, HEADER, LEAST_GARBAGE, LIMIT, ROOT, TOP

if TYPE_CHECKING:
    from upswing.compiler.env_frontend.state.constants import Constants

from upswing.compiler.env_frontend.state.streams import Stream

MOST_SAMPLES = 4
HOLDERS = CONTAINERS | {np.ndarray}


class Arenas:
    """Room for `count` heaps. The system gives memory only to the pages that are touched."""

    def __init__(self, count: int, capacity: int) -> None:
        self.capacity = capacity
        stride = capacity + 17 * 64  # Heaps a power of two apart would compete for the same lines of the cache.
        self.bytes = np.frombuffer(mmap.mmap(-1, count * stride), np.uint8)
        self.words = memoryview(self.bytes.view(np.int64).data).cast("B").cast("q")
        self.first = objects.address_of(self.bytes)
        self.addresses = self.first + stride * np.arange(count)


class Importer:
    """Writes objects into heap `number`, and widens the slots that they do not fit.

    With `sources` it writes constants, which are then read-only.
    """

    sources: Sources | None = None

    def __init__(self, constants: "Constants", arenas: Arenas, number: int, *, is_sample: bool = False) -> None:
        self._constants, self._inference, self._arenas = constants, constants.inference, arenas
        self._heap, self._is_sample = int(arenas.addresses[number]), is_sample
        self._top = self._heap + FIRST_BLOCK
        self._written: dict[int, tuple[Any, int]] = {}  # By id: the kind and the address.
        self._bases: dict[int, int] = {}  # The addresses of arrays' data, by the ids of their bases.
        self.originals: list[Any] = [None]  # By the numbers in their blocks' headers.
        self._tables: list[tuple[Any, Slot]] = []
        self.streams: list[Stream] = []

    @property
    def tables(self) -> list[int]:
        """The ids of the env's constant tables."""
        return [id(objects.base_of(table) if type(table) is np.ndarray else table) for table, _ in self._tables]

    def write_root(self, env: Any, slot: Slot) -> None:
        try:
            self._put(self._heap + ROOT, *self.write(env, slot))
        except RecursionError:
            raise CannotCompileError("a very long chain of objects") from None
        self._thaw_aliased_tables()
        used = self._top - self._heap
        self._put(self._heap + TOP, self._top)
        self._put(self._heap + LIMIT, self._heap + self._arenas.capacity)
        self._put(self._heap + COLLECT_AT, self._heap + 2 * used + LEAST_GARBAGE)

    def write(self, value: Any, slot: Slot) -> tuple[int, int]:
        """The tag and the payload of its cell."""
        cls, kind, payload = type(value), None, 0
        if cls in DTYPES and (cls is not int or -(2**63) <= value < 2**63):
            payload, kind = to_payload(value), slot.get(cls)
            if kind is not None and kind.constant in (None, payload):  # By far the commonest case.
                return self._inference.tag(kind), payload
            kind = NumberKind(cls, payload)
        elif id(value) in self._written:
            kind, payload = self._written[id(value)]
        elif id(value) in self._constants.frozen:
            kind, payload, _ = self._constants.frozen[id(value)]
        elif (
            cls is tuple and slot.get(ListKind.family_of(tuple, None, self.sources)) and not slot.get((cls, len(value)))
        ):
            kind, payload = self.write_container(value, slot)  # Compiled code makes some of any length.
        elif objects.record_class(value) and not (cls is np.ndarray and self._is_constant(value)):
            kind, payload = self._write_record(value, slot)
        elif cls is np.ndarray and objects.is_storable(value):
            kind, payload = self._write_array(value)
        elif isinstance(value, str) and slot.holds_text and not slot.get(ConstantKind(value).family):
            kind, payload = slot.get(Text) or HandleKind(Text), self._allocate(0, 0, value)
        elif self._is_constant(value):
            self._constants.watch(value)
            kind = ConstantKind(self._like(value), self.sources or SHARED)
        elif cls in CONTAINERS or cls is tuple:
            kind, payload = self.write_container(value, slot)
        elif cls in GENERATORS:
            self.streams.append(stream := Stream(value))
            kind, payload = self._written[id(value)] = slot.get(cls) or HandleKind(cls), self._allocate(8, 0, value)
            self._put(payload, objects.address_of(stream.words))
        elif cls is FunctionType or objects.is_plain(cls):
            kind, payload = self._write_object(value, slot)
        else:
            kind = self._foreign(value, slot)
        return self._inference.tag(slot.admit(kind)), payload

    def kind_of(self, value: Any) -> Any:
        """None unless it is an object, a container or a generator of the env's own."""
        return self._written[id(value)][0].find() if id(value) in self._written else None

    def is_state(self, value: Any) -> bool:
        """Whether it is a generator, or the base of an array, that compiled code may change."""
        return id(value) in self._bases or (type(value) in GENERATORS and id(value) in self._written)

    def _thaw_aliased_tables(self) -> None:
        """A table, or a part of it, can be changed by another name."""
        kinds = ((key, kind.find()) for key, (kind, _) in self._written.items())
        changing = {*self._bases, *(key for key, kind in kinds if isinstance(kind, ListKind) and kind.is_changed)}
        for table, slot in self._tables:
            if id(table) in self._written or (changing and not changing.isdisjoint(_mutable_parts(table))):
                slot.thaw()

    def write_field(self, owner: Any, name: str, slot: Slot) -> tuple[int, int]:
        """A list, a dict or an array is taken for a constant table, until it is seen to differ or to be changed."""
        value, slot = objects.field_of(owner, name), slot.find()
        cls = type(value)
        could_be_table = cls in CONTAINERS or cls is np.ndarray or (cls is tuple and len(value) > SHORT)
        if slot.is_thawed or not could_be_table or self._is_shared(value):
            return self.write(value, slot)
        table = slot.get(TableKind.family)
        if table is None and not slot.has_kinds and objects.is_data(value):
            table = slot.admit(TableKind(objects.copied(value), slot, is_foreign=False))
        if table is None or not are_equal(table.value, value):
            slot.thaw()
            return self.write(value, slot)
        self._tables.append((value, slot))
        if self._is_sample and len(table.samples) < MOST_SAMPLES:
            table.samples.append((self, value))
        return self._inference.tag(table), 0

    def write_container(self, value: Any, slot: Slot) -> tuple[Any, int]:
        cls, is_mapping = type(value), type(value) in DICTS
        option = value.maxlen if cls is deque else value.default_factory if cls is defaultdict else None
        count = len(value) * (2 if is_mapping or cls in SETS else 1)
        kind = container_kind(self._inference, cls, self._like(option), self.sources, slot.name)
        kind = slot.get(kind.family) or slot.admit(kind)
        kind.note_outline(None if cls in SETS else DictKind.outline_of(value) if is_mapping else len(value))
        address, items = self._allocate(8 * kind.words, kind.cells, value), self._allocate(CELL * count, count)
        self._put(address, *(POINTER, items, count, count, 0, 0, 0)[: kind.words])
        if isinstance(kind, DictKind):
            words = table_of(value)
            self._put(table := self._allocate(8 * len(words), 0), *words)
            self._put(address + TABLE - 8, POINTER, table)
        self._written[id(value)] = kind, address
        if self.sources is not None:
            self._constants.frozen[id(value)], self._constants.at[address] = (kind, address, value), value
        for k, item in enumerate(value):
            if isinstance(kind, DictKind):
                entry = self.write(value[item] if is_mapping else None, kind.find().values(item))
                self._put(items + 2 * CELL * k, *self.write(item, kind.find().items), *entry)
            else:
                self._put(items + CELL * k, *self.write(item, kind.find().items))
        return kind, address

    def _is_shared(self, value: Any) -> bool:
        return id(objects.base_of(value) if type(value) is np.ndarray else value) in self._constants.shared

    def _is_constant(self, value: Any) -> bool:
        if type(value) in CONTAINERS or type(value) is tuple:
            return self.sources is None and self._is_shared(value)
        return self.sources is not None or is_immutable(value) or self._is_shared(value)

    def _like(self, value: Any) -> Any:
        """One function for all those that the envs have each made from the same source."""
        if not isinstance(value, FunctionType) or value.__closure__:
            return value
        known = self._inference.at(("functions", value.__code__), list)
        if not any(are_equal(each, value) for each in known):
            known.append(value)
        return next(each for each in known if are_equal(each, value))

    def _foreign(self, value: Any, slot: Slot) -> TableKind:
        table = slot.get(TableKind.family)
        if table is not None and not table.is_foreign:
            slot.thaw()
        elif table is not None:
            if table.value is not MISSING and not are_equal(table.value, value):
                table.value = MISSING
                self._inference.changed()
            return table
        table = TableKind(objects.copied(value) if objects.is_readable(value) else MISSING, slot, is_foreign=True)
        table.cls = type(value)
        return table

    def _write_record(self, value: Any, slot: Slot) -> tuple[Any, int]:
        parts = objects.parts_of_record(value)
        if type(value) is np.ndarray:  # Of texts or of objects, whose entries are among its parts.
            self._bases[id(objects.base_of(value))] = 0
        kind = slot.record(objects.record_class(value) or type(value), len(parts))
        address = self._allocate(CELL * len(parts), len(parts))
        for k, part in enumerate(parts):
            self._put(address + CELL * k, *self.write(part, kind.slots[k]))
        return kind, address

    def _write_array(self, array: np.ndarray) -> tuple[Any, int]:
        base, sizes = objects.base_of(array), (*array.shape, *array.strides)
        sources = SHARED if self.sources is None and self._is_shared(array) else self.sources
        if sources is not None:
            block = self._constants.locate(array)[0]
        elif id(base) in self._bases:
            block = self._bases[id(base)]
        else:
            block = self._bases[id(base)] = self._allocate(base.nbytes, 0, base)
            first = block - self._arenas.first
            self._arenas.bytes[first : first + base.nbytes] = base.reshape(-1, order="A").view(np.uint8)
        address = self._allocate(8 * (3 + len(sizes)), 1)
        self._put(
            address,
            POINTER,
            block,
            0 if base is array else objects.address_of(array) - objects.address_of(base),
            *sizes,
        )
        return ArrayKind(array.dtype, sizes, sources), address

    def _write_object(self, value: Any, slot: Slot) -> tuple[Any, int]:
        function = value if isinstance(value, FunctionType) else None
        family = type(value), function and function.__code__
        kind = slot.get(family) or slot.admit(ObjectKind(self._inference, type(value), function))
        if self._is_sample and len(kind.samples) < MOST_SAMPLES:
            kind.samples.append((self, value))
        fields = list(kind.fields.items())
        address = self._allocate(CELL * len(fields) + 8, len(fields), value)
        self._put(address + CELL * len(fields), kind.layout())
        self._written[id(value)] = kind, address
        for k, (name, field) in enumerate(fields):
            self._put(address + CELL * k, *self.write_field(value, name, field))
        return kind, address

    def _allocate(self, size: int, cells: int, original: Any = None) -> int:
        size, block = (size + HEADER + 7) // 8 * 8, self._top
        self._top += size
        if self._top - self._heap > self._arenas.capacity // 4:
            raise CannotCompileError(
                f"a state of over {self._arenas.capacity // 4:,} bytes, as when a history only grows"
            )
        if original is not None:
            cells |= len(self.originals) << 32
            self.originals.append(original)
        self._put(block, size, cells)
        return block + HEADER

    def _put(self, address: int, *words: int) -> None:
        memory = self._arenas.words
        for k, word in enumerate(words, (address - self._arenas.first) // 8):
            memory[k] = word


def _mutable_parts(table: Any) -> Iterator[int]:
    """Their ids, level by level, which the collector finds much sooner than a loop would."""
    level = [table]
    while level:
        yield from (id(objects.base_of(part) if type(part) is np.ndarray else part) for part in level)
        inner = gc.get_referents(*level)
        level = [part for part in inner if type(part) in HOLDERS or isinstance(part, tuple)]
