"""What each place in an env's state may hold. It only ever grows, so repeating the walk comes to an end.

A cell is two words: a tag, which names a family of values, and a payload. A `Slot` describes one place, such as an
attribute or a list's items, by a `Kind` for each family that it has met. Kinds that meet in a slot become one.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, Self, cast

import numpy as np

CELL = 16
POINTER = 1  # The lowest bit of a tag says that the payload is a block's address. This tag says no more than that.
MOST_KINDS, MOST_NESTING, FEW_KEYS = 256, 8, 16
CHANGES, ITEMS, COUNT, ROOM, TABLE, GAPS = 0, 8, 16, 24, 40, 48  # In the block of a container.
BY_VALUE = str, bytes, int, np.dtype  # Constants whose equal copies are one.


class CannotCompileError(Exception):
    """The whole env stays in Python. The message says why."""


class Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Text:
    """The class of a record with a function and some numbers, which make a text once Python wants it."""


MISSING = Marker("nothing")  # An attribute or a variable that is not set.
TEXT = Marker("text made at run time")  # From more than numbers, so that it cannot be kept.
Sources = frozenset[Any]  # The slots whose tables a constant is a part of. A shared constant has none.
SHARED: Sources = frozenset()


class Inference:
    """The state of all slots together. `version` rises whenever code or a heap made so far no longer fits them."""

    def __init__(self) -> None:
        self.version = self.walk = 0
        self.is_stale = False  # Whether this walk has used something that has changed since.
        self.tagged: list[Any] = []  # The first kind of each family, in the order of their tags.
        self._tags: dict[Hashable, int] = {}
        self.layouts: list[list[tuple[str, Slot]]] = []
        self._sites: dict[Hashable, Any] = {}

    def changed(self, used_in: int | None = None) -> None:
        self.version += 1
        self.is_stale |= used_in in (None, self.walk)

    def tag(self, kind: "Kind") -> int:
        if kind.family not in self._tags:
            self.tagged.append(kind)
            self._tags[kind.family] = 2 * len(self.tagged) + kind.is_pointer
        return self._tags[kind.family]

    def kind_tagged(self, tag: int) -> Any:
        return self.tagged[tag // 2 - 1]

    def at(self, site: Hashable, make: Callable[[], Any]) -> Any:
        """What belongs to a place in the code, and is kept from one walk to the next."""
        if site not in self._sites:
            self._sites[site] = make()
        return self._sites[site]


class _Mergeable:
    _into: Any = None

    def find(self) -> Self:
        while self._into is not None:
            self = self._into
        return self


class Kind(_Mergeable):
    family: Hashable
    cls: Any
    is_pointer = True
    sources: Sources | None = None  # Not None for what is read-only.

    def absorb(self, other: Any) -> None:
        """Cover `other` too, which is of the same family."""


class Slot(_Mergeable):
    """`name` is for messages. A local slot is a variable's: no heap holds it, and its owner sees to its changes."""

    def __init__(self, inference: Inference, name: str = "", *, is_local: bool = False, depth: int = 0) -> None:
        self.inference, self.name, self.is_local, self.depth = inference, name, is_local, depth
        self._kinds: dict[Hashable, Kind] = {}
        self.is_thawed = False  # Whether a list, a dict or an array in it is state, rather than a constant table.
        self.is_written = False  # By compiled code.
        self._used_in = -1

    def kinds(self) -> list[Kind]:
        """Asking is using: if they change later in this walk, it must be repeated."""
        self = self.find()
        self._used_in = self.inference.walk
        return [kind.find() for kind in self._kinds.values()]

    @property
    def has_kinds(self) -> bool:
        return bool(self.find()._kinds)

    @property
    def holds_state(self) -> bool:
        """Whether compiled code may change it, or something that it holds."""
        self = self.find()
        return self.is_written or any(kind.is_pointer and kind.sources is None for kind in self._kinds.values())

    @property
    def holds_text(self) -> bool:
        return any(kind.cls is Text for kind in self.find()._kinds.values())

    def get(self, family: Any) -> Any:
        kind = self.find()._kinds.get(family)
        return kind and kind.find()

    def admit(self, kind: Any) -> Any:
        """Let it hold `kind` too, and give the kind that it then has for that family."""
        self, kind = self.find(), kind.find()
        own = self.get(kind.family)
        if isinstance(kind, RecordKind):  # Nothing can change one, so each slot keeps a description of its own.
            own = own or self.record(kind.cls, len(kind.slots))
            for mine, theirs in zip(own.slots, kind.slots, strict=True) if own is not kind else ():
                for each in theirs.kinds():
                    mine.admit(each)
        elif own is None:
            self._put(kind)
        elif isinstance(own, NumberKind):
            if own.constant is not None and own.constant != kind.constant:
                self._put(NumberKind(own.cls))
        elif isinstance(own, ArrayKind):
            if not own.covers(kind):
                self._put(own.widened(kind))
        elif own is not kind and isinstance(own, ListKind | ObjectKind):
            kind._into = own
            own.absorb(kind)
        return self.get(kind.family)

    def record(self, cls: type, size: int) -> "RecordKind":
        self = self.find()
        if (cls, size) not in self._kinds:
            if self.depth == MOST_NESTING:
                raise CannotCompileError("tuples that are nested ever deeper")
            if cls is Text:  # Once Python has made it, it comes back as this.
                self.admit(HandleKind(Text))
            self._put(RecordKind(cls, [Slot(self.inference, depth=self.depth + 1) for _ in range(size)]))
        return cast(RecordKind, self._kinds[cls, size])

    def absorb(self, other: "Slot") -> None:
        self, other = self.find(), other.find()
        if self is not other:
            for slot in (self, other):
                slot.thaw()
            for mine, theirs in ((self, other), (other, self)):  # Each may have been used as what it was.
                for kind in list(theirs.find()._kinds.values()):
                    mine.admit(kind)
            self, other = self.find(), other.find()
        if self is not other:
            other._into, self._used_in = self, max(self._used_in, other._used_in)
            self.is_written |= other.is_written
            has_records = any(isinstance(kind, RecordKind) for kind in other._kinds.values())
            self.inference.changed(other._used_in if has_records else -1)  # Their slots are dropped.

    def thaw(self) -> bool:
        """Make its table a part of the state. False if it has none that a heap can hold."""
        self = self.find()
        self.is_thawed, table = True, self._kinds.get(TableKind.family)
        if not isinstance(table, TableKind) or table.is_foreign:
            return False
        del self._kinds[TableKind.family]
        self.inference.changed(self._used_in)
        for importer, value in table.samples:
            importer.write(value, self)
        return True

    def _put(self, kind: Kind) -> None:
        self._kinds[kind.family] = kind
        if len(self._kinds) > MOST_KINDS:
            raise CannotCompileError(f"{self.name or 'a variable'} takes over {MOST_KINDS} different forms")
        if not self.is_local:
            self.inference.changed(self._used_in)


class ConstantKind(Kind):
    """One value, such as None, a text, a member of an enum or an object that all envs share."""

    sources: Sources
    is_pointer = False

    def __init__(self, value: Any, sources: Sources = SHARED) -> None:
        self.value, self.cls, self.sources = value, type(value), sources
        self.family = "constant", self.cls, value if isinstance(value, BY_VALUE) else id(value)


class InnerKind(Kind):
    """An inner function or a generator that one of several paths brings. It means something only in this walk."""

    is_pointer = False

    def __init__(self, inner: Any) -> None:
        self.family, self.inner, self.cls = inner, inner, inner.cls


class TableKind(Kind):
    """What each env has a copy of and nothing changes. `value` is ours, or MISSING if the copies differ.

    A foreign one is an object of a library, which no heap can hold.
    """

    sources: Sources
    family, is_pointer = "table", False

    def __init__(self, value: Any, slot: Slot, *, is_foreign: bool) -> None:
        self.value, self.cls, self.sources, self.is_foreign = value, type(value), frozenset([slot]), is_foreign
        self.samples: list[tuple[Any, Any]] = []  # Importers, and the copies that they met.


class NumberKind(Kind):
    """`cls` is bool, int, float or one of NumPy's. `constant` is the only value so far, as its payload."""

    is_pointer = False

    def __init__(self, cls: type, constant: int | None = None) -> None:
        self.family, self.cls, self.constant = cls, cls, constant


class ArrayKind(Kind):
    """Its block holds a cell with the data's block, then an offset, the shape and the strides. None varies."""

    cls = np.ndarray

    def __init__(self, dtype: np.dtype, sizes: Iterable[int | None], sources: Sources | None) -> None:
        self.dtype, self.sizes, self.sources = dtype, tuple(sizes), sources
        self.family = np.ndarray, dtype, len(self.sizes), sources

    def covers(self, other: "ArrayKind") -> bool:
        return all(own is None or own == size for own, size in zip(self.sizes, other.sizes, strict=True))

    def widened(self, other: "ArrayKind") -> "ArrayKind":
        sizes = (own if own == size else None for own, size in zip(self.sizes, other.sizes, strict=True))
        return ArrayKind(self.dtype, sizes, self.sources)


class RecordKind(Kind):
    """A tuple, a bound method, a slice or a range. Its block is its cells."""

    def __init__(self, cls: type, slots: list[Slot]) -> None:
        self.family, self.cls, self.slots = (cls, len(slots)), cls, slots


class ListKind(Kind):
    """A list, a deque or a long tuple. Its block begins with a cell that points to the block of its items.

    Only the lowest bit of that cell's tag matters, so the others count its `CHANGES`. `COUNT` of the cells are in use,
    out of `ROOM`, and in a deque or a dict `GAPS` of those hold nothing.
    """

    cells = 1  # That its own block begins with.

    def __init__(
        self, inference: Inference, cls: type, option: Any = None, sources: Sources | None = None, name: str = ""
    ) -> None:
        """`option` is a deque's `maxlen`, or a defaultdict's factory."""
        self.family, self.cls, self.option, self.sources = self.family_of(cls, option, sources), cls, option, sources
        self.items = Slot(inference, f"an item of {name or 'a container'}")
        self.words = (ROOM if cls in (list, tuple) else GAPS) // 8 + 1  # In its own block.
        self._outline: Any = MISSING
        self._used_in = -1

    @property
    def outline(self) -> Any:
        """What all of this kind have in common, or None: a list's length, or a dict's keys if they are a few texts."""
        self._used_in = self.items.inference.walk
        return None if self._outline is MISSING else self._outline

    @property
    def is_changed(self) -> bool:
        """By compiled code, leaving aside what its items hold."""
        return self.items.find().is_written

    def note_outline(self, outline: Any) -> None:
        if self._outline is MISSING:
            self._outline = outline
        elif self._outline not in (outline, None) and outline is not MISSING:
            self._outline = None
            self.items.inference.changed(self._used_in)

    @staticmethod
    def family_of(cls: type, option: Any, sources: Sources | None) -> Hashable:
        return cls, "items", option, sources

    def absorb(self, other: "ListKind") -> None:
        other.note_outline(self._outline)
        self.note_outline(other._outline)
        self._used_in = max(self._used_in, other._used_in)
        self.items.absorb(other.items)


class DictKind(ListKind):
    """A dict or a set, as a list of each key and then its value. The keys are the `items`.

    A third cell points to its hash `TABLE`. The count is even, so the collector takes the second for no pointer.
    """

    cells = 3

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._values: dict[str | None, Slot] = {}

    @staticmethod
    def outline_of(keys: Collection[Any]) -> Any:
        return tuple(keys) if len(keys) <= FEW_KEYS and all(type(key) is str for key in keys) else None

    @property
    def is_changed(self) -> bool:
        return super().is_changed or any(slot.find().is_written for slot in self._values.values())

    def values(self, key: Any) -> Slot:
        """Each text that is a key has a slot of its own, since such a dict is as a rule a record."""
        name = key if isinstance(key, str) else None
        if name not in self._values:
            self._values[name] = Slot(self.items.inference, f"the entry {name!r}" if name else "a dict's value")
        return self._values[name]

    def absorb(self, other: Any) -> None:
        super().absorb(other)
        for name, slot in list(other._values.items()):
            self.find().values(name).absorb(slot)


def container_kind(inference: Inference, cls: type, *details: Any) -> ListKind:
    return (DictKind if issubclass(cls, dict | set | frozenset) else ListKind)(inference, cls, *details)


class ObjectKind(Kind):
    """An instance, or a function with the variables that it closes over. Its block has a cell for each field.

    Only the fields that compiled code uses are there. The rest stay with the Python object.
    """

    def __init__(self, inference: Inference, cls: type, function: Any = None) -> None:
        self.inference, self.cls, self.function = inference, cls, function
        self.family = cls, function and function.__code__
        self.fields: dict[str, Slot] = {}
        self.samples: list[tuple[Any, Any]] = []  # Importers, and the objects that they met.
        self.made_in: int | None = None  # The latest walk in which compiled code makes one.

    def field(self, name: str) -> tuple[int, Slot]:
        """Its offset and its slot."""
        if name not in self.fields:
            self.fields[name] = slot = Slot(self.inference, f"{self.cls.__name__}.{name}")
            self.inference.changed(-1 if self.made_in is None else self.made_in)
            if self.made_in is not None:
                slot.admit(ConstantKind(MISSING))
            for importer, sample in list(self.samples):
                importer.write_field(sample, name, slot)
        return CELL * list(self.fields).index(name), self.fields[name]

    def layout(self) -> int:
        """The number of its fields as they are now. A block ends with it, so that it can be read after they change."""
        numbers = self.inference.at("layouts", dict)
        if (key := (self, len(self.fields))) not in numbers:
            numbers[key] = len(self.inference.layouts)
            self.inference.layouts.append(list(self.fields.items()))
        return int(numbers[key])

    def note_made(self) -> None:
        self.made_in = self.inference.walk
        for slot in self.fields.values():
            slot.admit(ConstantKind(MISSING))

    def absorb(self, other: "ObjectKind") -> None:
        for name in {**self.fields, **other.fields}:
            self.find().field(name)[1].absorb(other.field(name)[1])
        self.find().samples += other.samples
        if other.made_in is not None:
            self.find().note_made()
        self.inference.changed()  # The fields of `other` have moved.


class HandleKind(Kind):
    """What stays a Python object: a generator, whose block holds the address of its `Stream`'s words, or a `Text`."""

    def __init__(self, cls: type) -> None:
        self.family = self.cls = cls
