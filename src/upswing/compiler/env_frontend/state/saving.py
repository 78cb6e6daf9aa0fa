"""An env's state as JSON, for a checkpoint. It names no tag and no address, so any later version can read it.

What compiled code cannot move, such as the env, its wrappers and its generator, is known by its path from the env. Of
that only the parts that compiled code sets are kept, so an env that is given again with other settings keeps those.
All else is kept whole. Classes and constants are found among those that the env has already, and nothing is imported.
"""

import base64
import enum
import functools
import random
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.emit.values import DTYPES, from_payload, to_payload
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.exporter import blank, empty_container, fill_container
from upswing.compiler.env_frontend.state.hash_tables import table_of
from upswing.compiler.env_frontend.state.heap import Importer
from upswing.compiler.env_frontend.state.kinds import MISSING, ConstantKind, Inference, ListKind, ObjectKind
from upswing.compiler.env_frontend.state.objects import CONTAINERS, DICTS, GENERATORS, SETS, base_of, field_of

Path = tuple[Any, ...]  # The names of fields, and the numbers of parts.
RECORDS, TEXTS = (tuple, range, slice, MethodType), (np.str_, bytes, np.bytes_)
BIT_GENERATORS = np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64
ALWAYS_KNOWN = *CONTAINERS, *RECORDS, *DTYPES, *GENERATORS, *BIT_GENERATORS, *TEXTS, MISSING


class NotPortableError(Exception):
    """The state cannot be saved or put back, so the envs start new episodes."""


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_old = isinstance(generator, np.random.RandomState)
    return _listed(generator.get_state(legacy=False) if is_old else generator.bit_generator.state)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _parts(value: Any) -> Sequence[Any]:
    """Of a container, a record or an array. A dict's are each key and then its value."""
    if type(value) in DICTS:
        return [part for pair in value.items() for part in pair]
    if type(value) is np.ndarray:
        return [base_of(value)]
    return (
        objects.parts_of_record(value)
        if isinstance(value, RECORDS)
        else list(value)
        if type(value) in CONTAINERS
        else ()
    )


def _fields(value: Any) -> dict[str, Any]:
    names = objects.field_names(value) if objects.is_plain(type(value)) and not objects.is_immutable(value) else ()
    return {name: field_of(value, name) for name in names}


def _name_of(thing: Any) -> str:
    """Objects of one class, such as the cards in a shared deck, are told apart by their plain fields."""
    if isinstance(thing, enum.Enum):
        return f"{type(thing).__qualname__}.{thing.name}"
    if isinstance(thing, FunctionType) and thing.__name__ == "<lambda>":
        return f"{thing.__qualname__} at {[*thing.__code__.co_positions()][-2:]}"
    if callable(thing) and hasattr(thing, "__qualname__"):
        return f"{getattr(thing, '__module__', '')}.{thing.__qualname__}".removeprefix("__main__.")
    plain = {name: part for name, part in _fields(thing).items() if isinstance(part, int | float | str | enum.Enum)}
    return f"a {type(thing).__qualname__} {plain}"


class _Names:
    """The classes and constants that compiled code has met, or the env holds. A name of two finds neither."""

    def __init__(self, inference: Inference, env: Any) -> None:
        self._found: dict[str, dict[int, Any]] = defaultdict(dict)
        self._env, self.constants = env, {id(kind.value) for kind in inference.tagged if isinstance(kind, ConstantKind)}
        for thing in ALWAYS_KNOWN:
            self._add(thing)
        for kind in inference.tagged:
            for thing in (getattr(kind, "value", None), kind.cls, getattr(kind, "option", None)):
                self._add(thing)

    def find(self, name: str) -> Any:
        if not self._found[name]:
            self._add_all_of_env()
        if len(self._found[name]) != 1:
            raise NotPortableError
        return next(iter(self._found[name].values()))

    def name(self, thing: Any) -> str:
        if self.find(name := _name_of(thing)) is not thing:
            raise NotPortableError
        return name

    def _add(self, thing: Any) -> None:
        for each in (thing, *(thing if isinstance(thing, enum.EnumType) else ())):
            self._found[_name_of(each)][id(each)] = each

    def _add_all_of_env(self) -> None:
        waiting, seen = [self._env], dict[int, Any]()
        while waiting:
            if type(part := waiting.pop()) not in DTYPES and id(part) not in seen:
                seen[id(part)] = part
                self._add(part)
                waiting += [type(part), getattr(part, "default_factory", None) if type(part) in DICTS else None]
                waiting += [*_parts(part), *_fields(part).values()]


class Writer:
    """`importer` has just read the env. Each node is a list that begins with what it is."""

    def __init__(self, inference: Inference, importer: Importer) -> None:
        self._inference, self._importer = inference, importer
        self._paths: dict[int, Path] = {}
        self._numbers: dict[int, int] = {}

    def write(self, env: Any, *, stays: bool = True) -> list[Any]:
        """The path and the contents of each thing that stays where it is, and may have changed."""
        self._names = _Names(self._inference, env)
        return [[path, contents] for path, value in list(self._staying(env)) if (contents := self._changes(value))]

    def _staying(self, env: Any) -> Iterator[tuple[Path, Any]]:
        waiting: list[tuple[Path, Any]] = [((), env)]
        for path, value in waiting:
            if value is MISSING or objects.is_immutable(value) or id(value) in self._paths:
                continue
            self._paths[id(value)], kind = path, self._importer.kind_of(value)
            yield path, value
            if isinstance(kind, ObjectKind):
                written = [name for name, slot in kind.fields.items() if slot.find().is_written]
                names = [name for name in {**kind.fields, **_fields(value)} if name not in written]
                waiting += [((*path, name), field_of(value, name)) for name in names]
            elif type(value) not in SETS and (
                not kind.is_changed if isinstance(kind, ListKind) else type(value) not in CONTAINERS
            ):
                waiting += [((*path, k), part) for k, part in enumerate(_parts(value))]

    def _changes(self, value: Any) -> Any:
        if isinstance(kind := self._importer.kind_of(value), ObjectKind):
            return {
                name: self._node(field_of(value, name)) for name, slot in kind.fields.items() if slot.find().is_written
            }
        is_state = kind.is_changed if isinstance(kind, ListKind) else self._importer.is_state(value)
        return [self._contents(value)] if is_state else None

    def _node(self, value: Any) -> Any:
        cls = type(value)
        if value is None or cls in (str, bool, int):
            return value
        if cls in DTYPES:
            return ["number", self._names.name(cls), to_payload(value)]
        if cls in TEXTS:
            return ["text", self._names.name(cls), str(value) if cls is np.str_ else value.hex()]
        if id(value) in self._paths:
            return ["at", self._paths[id(value)]]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if isinstance(value, RECORDS) or cls is frozenset:
            return ["record", self._names.name(cls), [self._node(part) for part in _parts(value)]]
        if cls is np.ndarray and (base := base_of(value)) is not value:
            offset = objects.address_of(value) - objects.address_of(base)
            return ["view", self._node(base), value.dtype.str, value.shape, offset, value.strides]
        is_own = objects.is_plain(cls) and not objects.is_immutable(value) and id(value) not in self._names.constants
        if not (is_own or cls in (*CONTAINERS, *GENERATORS, np.ndarray)):
            return ["constant", self._names.name(value)]
        self._numbers[id(value)] = len(self._numbers)
        return [
            "new",
            self._names.name(cls) if cls is not np.ndarray else None,
            self._details(value),
            self._contents(value),
        ]

    def _details(self, value: Any) -> Any:
        """What it takes to make an empty one."""
        if type(value) is np.ndarray:
            return [value.dtype.str, value.shape, "F" if np.isfortran(value) else "C"]
        if type(value) is np.random.Generator:
            return self._node(type(value.bit_generator))
        return self._node(
            value.maxlen if type(value) is deque else value.default_factory if type(value) is defaultdict else None
        )

    def _contents(self, value: Any) -> Any:
        cls = type(value)
        if cls in GENERATORS:
            return generator_state(value)
        if cls is np.ndarray and value.dtype != object:
            return base64.b64encode(value.tobytes()).decode()
        if cls is np.ndarray or cls in CONTAINERS:
            items = [self._node(part) for part in (value.flat if cls is np.ndarray else _parts(value))]
            return [items, table_of(value)] if cls is set else items
        return {name: self._node(part) for name, part in _fields(value).items()}


class Reader:
    def __init__(self, inference: Inference) -> None:
        self._inference, self._made = inference, list[Any]()

    def read(self, state: Sequence[Any], env: Any) -> None:
        """Into an env that has been made and reset as the saved one was."""
        self._names, self._env = _Names(self._inference, env), env
        try:
            for value, contents in [(self._at(path), contents) for path, contents in state]:
                self._fill(value, contents if isinstance(contents, dict) else contents[0])
        except (LookupError, TypeError, ValueError, AttributeError) as error:  # Its code has changed.
            raise NotPortableError from error

    def _at(self, path: Path) -> Any:
        found = functools.reduce(
            lambda at, step: field_of(at, step) if isinstance(step, str) else _parts(at)[step], path, self._env
        )
        if found is MISSING:
            raise NotPortableError
        return found

    def _value(self, node: Any) -> Any:
        match node:
            case None | str() | int():
                return node
            case ["number", name, payload]:
                return from_payload(payload, self._names.find(name))
            case ["text", name, text] if (cls := self._names.find(name)) in TEXTS:
                return cls(text if cls is np.str_ else bytes.fromhex(text))
            case ["at", path]:
                return self._at(path)
            case ["again", number]:
                return self._made[number]
            case ["constant", name]:
                return self._names.find(name)
            case ["record", name, parts] if issubclass(cls := self._names.find(name), (*RECORDS, frozenset)):
                parts = [self._value(part) for part in parts]
                return frozenset(parts) if cls is frozenset else objects.record_from(parts, cls)
            case ["view", base, dtype, shape, offset, strides]:
                return _view(self._value(base), np.dtype(dtype), shape, offset, strides)
            case ["new", name, details, contents]:
                self._made.append(made := self._empty(name, details))
                self._fill(made, contents)
                return made
        raise NotPortableError

    def _empty(self, name: str | None, details: Any) -> Any:
        if name is None:
            dtype, shape, order = details
            return np.empty(shape, dtype, order)
        cls, option = self._names.find(name), self._value(details)
        if cls in GENERATORS:
            return cls(option()) if option in BIT_GENERATORS else cls()
        return empty_container(cls, option) if cls in CONTAINERS else blank(cls)

    def _fill(self, value: Any, contents: Any) -> None:
        cls = type(value)
        if cls in GENERATORS:
            set_generator_state(value, contents)
        elif cls is np.ndarray and value.dtype != object:
            value[...] = np.frombuffer(base64.b64decode(contents), value.dtype).reshape(value.shape)
        elif cls is np.ndarray:
            for index, node in zip(np.ndindex(value.shape), contents, strict=True):
                value[index] = self._value(node)
        elif cls in CONTAINERS:
            nodes, table = contents if cls is set else (contents, ())
            parts = [self._value(node) for node in nodes]
            items = zip(parts[::2], parts[1::2], strict=True) if cls in DICTS else parts
            fill_container(value, dict(enumerate(items)), table)
        else:
            for name, node in contents.items():
                if (part := self._value(node)) is not field_of(value, name):
                    objects.set_field(value, name, part)


def _view(base: np.ndarray, dtype: np.dtype, shape: Sequence[int], offset: int, strides: Sequence[int]) -> np.ndarray:
    """NumPy checks that it lies within `base`. Numbers must never be taken for the addresses of objects."""
    is_aligned = not any(each % dtype.itemsize for each in (offset, *strides))
    if (dtype.hasobject or base.dtype.hasobject) and not (dtype == base.dtype and is_aligned):
        raise NotPortableError
    return (
        np.empty(shape, dtype) if 0 in shape else np.ndarray(shape, dtype, base.reshape(-1, order="A"), offset, strides)
    )
