"""What sort of thing a Python object is to the compiler, and copying and comparing the constant ones."""

import enum
import functools
import gc
import logging
import marshal
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any, TypeVar

import gymnasium
import numpy as np

from upswing.compiler.env_frontend.emit.values import DTYPES
from upswing.compiler.env_frontend.state.hash_tables import refill, table_of
from upswing.compiler.env_frontend.state.kinds import MISSING, Marker, Text
from upswing.compiler.env_frontend.state.object_arrays import ObjectArray, StandIn, holds_objects, parts_of

Result = TypeVar("Result")
LISTS, DICTS, SETS = (list, deque), (dict, OrderedDict, defaultdict, Counter), (set, frozenset)
CONTAINERS = frozenset((*LISTS, *DICTS, *SETS))
GENERATORS = np.random.Generator, np.random.RandomState, random.Random
LIBRARIES = "pandas", "torch", "scipy", "jax", "tensorflow", "numpy", "multiprocessing", "threading"
NUMBERS = int, float, complex, np.generic
NAMED = type, enum.Enum, ModuleType, np.ufunc, logging.Logger, Marker  # There is one of each, which all envs share.
IMMUTABLE = *NUMBERS, *NAMED, str, bytes, range, np.dtype, UnionType
SMALL_BYTES, SHORT = 4096, 16  # An array that is worth computing with at once, and a tuple that is taken apart.
DEFAULT = "="  # A function's field with this after a parameter's name is the default of that.
MOST_OBJECTS = 2**16  # In an array.
SEALED_TYPE, HEAP_TYPE = 1 << 8, 1 << 9  # CPython's flags. A `class` statement sets only the second.
IN_C = BuiltinFunctionType, WrapperDescriptorType
C_FUNCTIONS = type(np.sum), type(np.random.Generator.random), MethodDescriptorType, WrapperDescriptorType


def _by_class(compute: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """`functools.cache`, whose annotations take no class for hashable."""
    return functools.cache(compute)


def is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    if isinstance(value, FunctionType):
        return value.__closure__ is None and all(map(is_immutable, defaults_of(value).values()))
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | type | None)
    return value is None or value is Ellipsis or isinstance(value, IMMUTABLE) or type(value) in C_FUNCTIONS


@_by_class
def is_plain(cls: Any) -> bool:
    """Whether its instances are nothing but their attributes, and its methods can be read."""
    return cls in (SimpleNamespace, functools.partial) or all(
        base.__flags__ & (SEALED_TYPE | HEAP_TYPE) == HEAP_TYPE
        and not any(isinstance(vars(base).get(name), IN_C) for name in ("__new__", "__call__", "__getattribute__"))
        and base.__module__.partition(".")[0] not in LIBRARIES
        for base in cls.__mro__[:-1]
    )


def is_frame(value: Any) -> bool:
    """Whether it is pandas', whose methods are taken to have no effects."""
    return getattr(type(value), "__module__", "").startswith("pandas")  # Some of SWIG's types have none.


def is_readable(foreign: Any) -> bool:
    """Whether it can be a constant table, though no heap can hold it."""
    return is_frame(foreign)


def base_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def is_storable(array: np.ndarray) -> bool:
    """A library that owns an array's memory may write to it at any time."""
    base = base_of(array)
    is_whole = base.flags.c_contiguous or base.flags.f_contiguous
    return array.dtype.type in DTYPES and array.dtype.isnative and base.base is None and is_whole


def is_data(value: Any) -> bool:
    """Whether it is made of containers, arrays and immutable things alone."""
    if type(value) in CONTAINERS or isinstance(value, tuple):
        return all(map(is_data, value)) and (not isinstance(value, dict) or all(map(is_data, value.values())))
    return (is_storable(value) or value.dtype.kind in "SU") if type(value) is np.ndarray else is_immutable(value)


def copied(value: Any, *, large_arrays: bool = True) -> Any:
    """A copy of its containers and arrays. Other objects in it are the same ones."""
    cls, copy = type(value), functools.partial(copied, large_arrays=large_arrays)
    if cls is np.ndarray:
        return value.copy() if large_arrays or value.nbytes <= SMALL_BYTES else value
    if cls in DICTS:
        result = value.copy()
        for key, item in value.items():
            result[key] = copy(item)
        return result
    if cls is set:  # Its order is a part of its value.
        refill(members := set[Any](), list(value), table_of(value))
        return members
    if cls is deque:
        return deque(map(copy, value), value.maxlen)
    if cls in (list, tuple):
        return cls(map(copy, value))
    return value.copy() if is_frame(value) and hasattr(value, "equals") else value


def are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is np.ndarray:
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()
    if is_frame(a) and hasattr(a, "equals"):
        return bool(a.equals(b))
    if isinstance(a, FunctionType):  # Each env may have made its own from the same source.
        plain = a.__closure__ is None and a.__globals__ is b.__globals__ and a.__kwdefaults__ == b.__kwdefaults__
        return plain and a.__code__ is b.__code__ and are_equal(a.__defaults__, b.__defaults__)
    if not (type(a) in CONTAINERS or isinstance(a, tuple)):
        return isinstance(a, (*IMMUTABLE, MethodType, BuiltinFunctionType)) and bool(a == b)
    with suppress(ValueError):  # Unlike `==`, this tells 1 from 1.0. It takes only Python's own classes, and buffers.
        if a == b and marshal.dumps(a, 2) == marshal.dumps(b, 2) and type(a) not in SETS:
            return True
    ours, theirs = ([*each, *each.values()] if isinstance(each, dict) else each for each in (a, b))
    return len(a) == len(b) and all(map(are_equal, ours, theirs))


def field_of(owner: Any, name: str) -> Any:
    """An attribute that the instance itself has, or a variable that a function closes over."""
    try:
        if isinstance(owner, FunctionType) and name.endswith(DEFAULT):
            return defaults_of(owner).get(name.removesuffix(DEFAULT), MISSING)
        if isinstance(owner, FunctionType):
            return cell_of(owner, name).cell_contents
        if is_slot(type(owner), name):
            return object.__getattribute__(owner, name)
        return object.__getattribute__(owner, "__dict__").get(name, MISSING)
    except (AttributeError, ValueError):
        return MISSING


def set_field(owner: Any, name: str, value: Any) -> None:
    """Past any property, descriptor or `__setattr__`, which compiled code has been through already."""
    if type(owner) is functools.partial or name.endswith(DEFAULT):  # Compiled code never sets those.
        return
    if isinstance(owner, FunctionType):
        cell_of(owner, name).cell_contents = value
    elif not is_slot(type(owner), name):
        vars(owner).pop(name) if value is MISSING else vars(owner).update({name: value})
    elif value is MISSING:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)


def field_names(owner: Any) -> list[str]:
    """Of an instance, with the slots that are not set."""
    return [*(vars(owner) if type(owner).__dictoffset__ else ()), *slots_of(type(owner))]


def record_class(value: Any) -> type | None:
    """That of the `Record` which a heap keeps it as, if any."""
    if holds_objects(value):
        base = base_of(value)
        is_whole = base.base is None and base.dtype == value.dtype and base.flags.forc
        return ObjectArray if is_whole and value.ndim and base.size <= MOST_OBJECTS else None
    is_record = isinstance(value, MethodType | slice | range) or (isinstance(value, tuple) and len(value) <= SHORT)
    return type(value) if is_record else None


def parts_of_record(whole: Any) -> tuple[Any, ...]:
    if holds_objects(whole):
        return parts_of(whole, base_of(whole))
    if isinstance(whole, MethodType):
        return whole.__func__, whole.__self__
    return tuple(whole) if isinstance(whole, tuple) else (whole.start, whole.stop, whole.step)


def record_from(parts: Sequence[Any], cls: Any) -> Any:
    if cls is Text:
        return parts[0](*parts[1:])
    if issubclass(cls, StandIn):
        return cls(*parts).to_python()
    return tuple.__new__(cls, parts) if issubclass(cls, tuple) else cls(*parts)


def defaults_of(function: Any) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    by_place = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(by_place, **function.__kwdefaults__ or {})


def cell_of(function: Any, name: str) -> CellType:
    return function.__closure__[function.__code__.co_freevars.index(name)]


@_by_class
def slots_of(cls: Any) -> tuple[str, ...]:
    declared = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    return tuple(name for name, each in declared.items() if type(each) is MemberDescriptorType and name[:2] != "__")


def is_slot(cls: Any, name: str) -> bool:
    return name in slots_of(cls)


def survey(envs: Sequence[Any], holders: Sequence[Any]) -> tuple[set[int], bool]:
    """The ids of the objects that several envs share, and whether nobody but `holders` can reach the others.

    If nobody can, the objects need not be kept up to date while their envs are played compiled.
    """
    owners: dict[int, int] = {}
    shared, found, references = set[int](), {}, Counter[int]()
    for number, waiting in enumerate([[env] for env in envs]):
        while waiting:
            part = waiting.pop()
            if owners.setdefault(id(part), number) != number:
                shared.add(id(part))
            elif id(part) not in found:
                found[id(part)] = part
                waiting += _parts(part)
    references.update(id(inner) for outer in found.values() for inner in _parts(outer))
    references.update(id(inner) for holder in holders for inner in _held(holder, found))
    shared = reachable_from([found[key] for key in shared])

    part = None
    found[0] = []  # Nothing else refers to it, so it shows how many references the counting itself makes.
    excess = {key: _holders_of(each) - references[key] for key, each in found.items() if key not in shared}
    exempt = (tuple, FunctionType, gymnasium.Space, *GENERATORS)
    return shared, all(count <= excess[0] for key, count in excess.items() if not isinstance(found[key], exempt))


def _holders_of(part: Any) -> int:
    """A pandas table refers weakly to itself."""
    return sys.getrefcount(part) + (0 if is_frame(part) else weakref.getweakrefcount(part))


def reachable_from(roots: Sequence[Any]) -> set[int]:
    """The ids of these and of all their mutable parts."""
    waiting, found = list(roots), set[int]()
    while waiting:
        if id(part := waiting.pop()) not in found:
            found.add(id(part))
            waiting += _parts(part)
    return found


def _parts(value: Any) -> list[Any]:
    """The mutable things that it refers to. Long containers of data are taken for tables, whose parts nobody holds."""
    if isinstance(value, FunctionType):
        inner = [*(value.__closure__ or ()), *defaults_of(value).values()]
    elif type(value) is np.ndarray:
        inner = [value.base, *(value.flat if value.dtype.kind == "O" else ())]
    elif type(value) in CONTAINERS or isinstance(value, tuple):
        inner = gc.get_referents(value)
        inner = inner if len(value) <= 4 * SHORT or is_plain(type(inner[-1] if inner else None)) else []
    elif isinstance(value, MethodType | CellType):
        inner = gc.get_referents(value)
    elif is_plain(type(value)):
        inner = [field_of(value, name) for name in field_names(value)]
    else:
        inner = []
    return [part for part in inner if not is_immutable(part)]


def _held(holder: Sequence[Any], found: dict[int, Any]) -> Iterator[Any]:
    for item in holder:
        if id(item) in found:
            yield item
        else:
            yield from _held(_parts(item), found)
