"""Copies an env's objects into its heap, and back into the same objects. `kernels/heaps.py` has the layout."""

import ctypes
import gc
import mmap
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from upswing.compiler.env_frontend import objects
from upswing.compiler.env_frontend.hash_tables import refill, table_of
from upswing.compiler.env_frontend.kinds import (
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
    RecordKind,
    Slot,
    Sources,
    TableKind,
    Text,
    container_kind,
)
from upswing.compiler.env_frontend.objects import CONTAINERS, DICTS, GENERATORS, SETS, SHORT, are_equal, is_immutable
from upswing.compiler.env_frontend.values import DTYPES, from_payload, to_payload
from upswing.compiler.kernels.heaps import COLLECT_AT, FIRST_BLOCK, HEADER, LEAST_GARBAGE, LIMIT, ROOT, TOP

if TYPE_CHECKING:
    from upswing.compiler.env_frontend.constants import Constants

UNCHANGED = object()  # A table, which stays with its Python object.
MOST_SAMPLES, MOST_DEPTH = 4, 40
HOLDERS = CONTAINERS | {np.ndarray}
SPARE_NORMAL = 1  # A stream's words from this one say whether it has a spare normal number, and that number.


class Arenas:
    """Room for `count` heaps. The system gives memory only to the pages that are touched."""

    def __init__(self, count: int, capacity: int) -> None:
        self.capacity = capacity
        stride = capacity + 17 * 64  # Heaps a power of two apart would compete for the same lines of the cache.
        self.bytes = np.frombuffer(mmap.mmap(-1, count * stride), np.uint8)
        self.words = memoryview(self.bytes.view(np.int64).data).cast("B").cast("q")
        self.first = objects.address_of(self.bytes)
        self.addresses = self.first + stride * np.arange(count)


class Stream:
    """A generator that compiled code draws from, through NumPy's own `bitgen_t`.

    Python's `Random` has none, so a NumPy twin stands in for it between `lend` and `take_back`.
    """

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        if isinstance(generator, random.Random):
            self.bits: Any = np.random.MT19937()
        else:
            self.bits = (
                generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
            )
        self.words = np.array([self.bits.ctypes.bit_generator.value, 0, 0], np.int64)
        self.lend()

    def lend(self) -> None:
        """Take in what Python has drawn."""
        if isinstance(self.generator, random.Random):
            _, key, spare = self.generator.getstate()
            self.bits.state = {"bit_generator": "MT19937", "state": {"key": key[:-1], "pos": key[-1]}}
            self.words[SPARE_NORMAL:] = spare is not None, to_payload(spare or 0.0)
        elif isinstance(self.generator, np.random.RandomState):
            state: Any = self.generator.get_state(legacy=False)
            self.words[SPARE_NORMAL:] = state["has_gauss"], to_payload(state["gauss"])

    def take_back(self) -> None:
        """Let Python go on from what compiled code has drawn."""
        has_spare, spare = int(self.words[SPARE_NORMAL]), from_payload(int(self.words[SPARE_NORMAL + 1]), float)
        if isinstance(self.generator, random.Random):
            state = self.bits.state["state"]
            self.generator.setstate((3, (*state["key"].tolist(), state["pos"]), spare if has_spare else None))
        elif isinstance(self.generator, np.random.RandomState):
            self.generator.set_state(self.bits.state | {"has_gauss": has_spare, "gauss": spare})


class Streams:
    """The generators that all envs draw from, such as NumPy's global one."""

    def __init__(self) -> None:
        self.by_id: dict[int, Stream] = {}

    def of(self, generator: Any) -> Stream:
        if id(generator) not in self.by_id:
            self.by_id[id(generator)] = Stream(generator)
        return self.by_id[id(generator)]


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
