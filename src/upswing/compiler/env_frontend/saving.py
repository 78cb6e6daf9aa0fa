"""An env's state as JSON, for a checkpoint. It names no tag and no address, so any later version can read it.

Of the objects that stay where they are, such as the env and its wrappers, only the attributes that compiled code sets
are kept, so an env that is given again with other settings keeps those. Classes and constants are found by name among
the ones that the compiled code uses, and nothing is imported.
"""

import base64
import enum
import random
from collections import defaultdict, deque
from typing import Any, Literal

import numpy as np

from upswing.compiler.env_frontend import objects
from upswing.compiler.env_frontend.hash_tables import refill, table_of
from upswing.compiler.env_frontend.heap import Importer, empty_container
from upswing.compiler.env_frontend.kinds import MISSING, ConstantKind, Inference, ObjectKind, TableKind
from upswing.compiler.env_frontend.objects import CONTAINERS, DICTS, GENERATORS, SETS
from upswing.compiler.env_frontend.values import DTYPES, from_payload, to_payload

BUILT_IN = {cls.__name__: cls for cls in (*CONTAINERS, tuple)} | {
    f"{cls.__module__}.{cls.__name__}": cls for cls in DTYPES
}


class NotPortableError(Exception):
    """The state cannot be saved or put back, so the envs start new episodes."""


def _name_of(thing: Any) -> str:
    if isinstance(thing, enum.Enum):
        return f"{type(thing).__qualname__}.{thing.name}"
    return str(getattr(thing, "__qualname__", None) or f"a {type(thing).__qualname__}")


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


class _Names:
    """The classes and constants that compiled code has met. A name that two of them share finds neither."""

    def __init__(self, inference: Inference) -> None:
        self._found: dict[str, dict[int, Any]] = defaultdict(dict)
        for kind in inference.tagged:
            for thing in (kind.value if isinstance(kind, ConstantKind) else kind.cls, getattr(kind, "option", None)):
                self._found[_name_of(thing)][id(thing)] = thing

    def find(self, name: str) -> Any:
        if name in BUILT_IN:
            return BUILT_IN[name]
        if len(self._found[name]) != 1:
            raise NotPortableError
        return next(iter(self._found[name].values()))

    def name(self, thing: Any) -> str:
        if self.find(name := _name_of(thing)) is not thing:
            raise NotPortableError
        return name


class Writer:
    """`importer` has just read the env. Each node is a list that begins with what it is."""

    def __init__(self, inference: Inference, importer: Importer) -> None:
        self._names, self._importer, self._numbers = _Names(inference), importer, dict[int, int]()
        self._own = {id(each) for each in importer.originals}

    def write(self, value: Any, *, stays: bool = False) -> Any:
        cls = type(value)
        if value is None or cls is str:
            return value
        if cls in DTYPES:
            return ["number", f"{cls.__module__}.{cls.__name__}", to_payload(value)]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if isinstance(value, tuple | range | slice) or cls.__name__ == "method":
            return [
                "record",
                self._names.name(cls),
                [self.write(part, stays=stays) for part in objects.parts_of_record(value)],
            ]
        if cls is np.ndarray:
            return self._array(value)
        if id(value) not in self._own:
            return ["constant", self._names.name(value)]
        self._numbers[id(value)] = len(self._numbers)
        if cls in GENERATORS:
            return ["generator", generator_state(value)]
        if cls in CONTAINERS:
            items = [part for pair in value.items() for part in pair] if cls in DICTS else value
            option = getattr(value, "maxlen", None) if cls is deque else getattr(value, "default_factory", None)
            option = table_of(value) if cls in SETS else self.write(option)
            return ["container", cls.__name__, option, [self.write(item) for item in items]]
        return self._object(value, self._importer.kind_of(value), stays)

    def _array(self, array: np.ndarray) -> Any:
        base = objects.base_of(array)
        if id(base) not in self._own:
            raise NotPortableError
        if base is not array:
            offset = objects.address_of(array) - objects.address_of(base)
            return ["view", self.write(base), array.dtype.str, array.shape, offset, array.strides]
        self._numbers[id(array)] = len(self._numbers)
        order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
        return ["array", array.dtype.str, array.shape, order, base64.b64encode(array.tobytes(order)).decode()]

    def _object(self, value: Any, kind: ObjectKind, stays: bool) -> Any:
        if not stays and (kind.function or not getattr(value, "__dict__", {}).keys() <= kind.fields.keys()):
            raise NotPortableError
        fields = {}
        for name, slot in kind.fields.items():
            part, is_set = objects.field_of(value, name), slot.find().is_written
            if not stays and any(isinstance(each, TableKind) for each in slot.kinds()):
                raise NotPortableError
            if slot.holds_state or not stays:
                fields[name] = self.write(part, stays=stays and not is_set)
        return ["object", _name_of(type(value)) if stays else self._names.name(type(value)), stays, fields]


class Reader:
    def __init__(self, inference: Inference) -> None:
        self._names, self._made = _Names(inference), list[Any]()

    def read(self, node: Any, present: Any = MISSING) -> Any:
        """`present` is what the fresh env has in that place."""
        match node:
            case None | str():
                return node
            case ["number", name, payload]:
                return from_payload(payload, BUILT_IN[name])
            case ["again", number]:
                return self._made[number]
            case ["constant", name]:
                return self._names.find(name)
            case ["record", name, parts]:
                cls = self._names.find(name)
                there = objects.parts_of_record(present) if type(present) is cls else ()
                there = there if len(there) == len(parts) else [MISSING] * len(parts)
                return objects.record_from(list(map(self.read, parts, there)), cls)
            case ["view", base, dtype, shape, offset, strides]:
                return np.ndarray(shape, np.dtype(dtype).type, self.read(base).reshape(-1, order="A"), offset, strides)
            case ["array", dtype, shape, order, data]:
                return self._kept(np.frombuffer(base64.b64decode(data), dtype).reshape(shape, order=order).copy(order))
            case ["generator", state] if type(present) in GENERATORS:
                set_generator_state(present, state)
                return self._kept(present)
            case ["container", name, option, items]:
                return self._container(BUILT_IN[name], option, items, present)
            case ["object", name, stays, fields] if not stays or _name_of(type(present)) == name:
                made = self._kept(present if stays else object.__new__(self._names.find(name)))
                for key, field in fields.items():
                    if (value := self.read(field, objects.field_of(made, key))) is not objects.field_of(made, key):
                        objects.set_field(made, key, value)
                return made
        raise NotPortableError

    def _container(self, cls: Any, option: Any, items: list[Any], present: Any) -> Any:
        place = len(self._made)
        made = self._kept(present if type(present) is cls and cls is not frozenset else None)  # The user may hold it.
        option, parts = option if cls in SETS else self.read(option), [self.read(item) for item in items]
        made = empty_container(set if cls is frozenset else cls, option) if made is None else made
        made.clear()
        if cls in SETS:  # In place of an option it has its hash table, which keeps its order.
            refill(made, parts, option)
            made = made if cls is set else frozenset(made)
        elif cls in DICTS:
            for key, value in zip(parts[::2], parts[1::2], strict=True):
                made[key] = value
        else:
            made.extend(parts)
        self._made[place] = made
        return made

    def _kept(self, made: Any) -> Any:
        self._made.append(made)
        return made
