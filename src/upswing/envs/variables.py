"""The variables that an env's code can read: its attributes, and the globals, closures and objects that it names.

Envs in other processes have copies of them, which must not come to differ from this process's unnoticed.
"""

import argparse
import ctypes
import dataclasses
import dis
import functools
import importlib
import mmap
import os
import pickle
import sys
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise, zip_longest
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch

from upswing.base.errors import ConfigError
from upswing.base.sites import is_library

PLAIN = int, float, complex, str, bytes, type(None), np.generic, range
COLLECTIONS = list, tuple, set, frozenset, deque
FRAMEWORKS = {"gymnasium", "pettingzoo", "upswing"}
BY_ANY_NAME = {"getattr", "vars", "__dict__", "asdict", "astuple"}  # Code with these may read any attribute.
# A check that takes more seconds than this, as of a large table, gets only that share of the time.
SLOW_CHECK, TIME_SHARE = 0.05, 0.05
_WATCHES: "WeakSet[Watch]" = WeakSet()


class Variable(NamedTuple):
    """`home` is the module that holds it, if one does, and then the attributes that lead to it from there."""

    name: str
    value: Any
    home: tuple[str, ...] = ()


class Names(NamedTuple):
    """Those in a function's code, and in the functions within it. A text may name an attribute too."""

    globals_read: tuple[str, ...]
    imported: tuple[str, ...]
    attributes: tuple[str, ...]
    texts: tuple[str, ...]
    assigned: tuple[str, ...]  # Globals, and attributes of anything but `self`.


class Variables:
    """Follows the code of the env's own packages, and all code that is not installed.

    What only constructors read is left out, unless `make`, which made the env, is given.
    """

    def __init__(self, env: Any, make: Any = None) -> None:
        self._attributes: set[str] = set()
        self._assigned: set[str] = set()
        self._packages: set[str] = set()
        self._roots, self._with_constructors = [Variable("make", make), Variable("env", env)], make is not None
        known = None
        while known != (len(self._attributes), len(self._packages)):  # Code met late may name what was passed over.
            known = len(self._attributes), len(self._packages)
            self._found = list(self._walk())  # Kept, so that no later object takes the id of one of these.

    def fingerprints(self) -> list[tuple[str, Any]]:
        """Each variable's name as things stand, and something that is equal for as long as its value is."""
        return [(each.name, _fingerprint(each.value)) for each in self._walk()]

    def settings(self) -> list[Variable]:
        """The plain values that importing their modules would make anew, but for those that the env assigns itself."""
        homed = (each for each in self._found if each.home[1:] and each.home[0] != "__main__")
        return [each for each in homed if each.home[-1] not in self._assigned and is_data(each.value)]

    def _walk(self) -> Iterator[Variable]:
        waiting, seen = self._roots[::-1], {}
        while waiting:
            yield (variable := waiting.pop())
            if not isinstance(variable.value, PLAIN) and id(variable.value) not in seen:
                seen[id(variable.value)] = variable
                waiting += reversed(list(self._parts(*variable)))

    def _parts(self, name: str, value: Any, home: tuple[str, ...]) -> Iterator[Variable]:
        if isinstance(value, FunctionType):
            yield from self._read_by(value)
        elif isinstance(value, MethodType | staticmethod | classmethod | property | functools.partial):
            for link in ("__func__", "__self__", "fget", "func", "args", "keywords"):
                yield Variable(name, getattr(value, link, None))
        elif isinstance(value, dict):
            yield from (Variable(f"{name}[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, COLLECTIONS):
            yield from (Variable(f"{name}[{i}]", item) for i, item in enumerate(value) if not isinstance(item, PLAIN))
        elif isinstance(value, torch.nn.Module):
            yield from (Variable(f"{name}.{key}", tensor) for key, tensor in value.state_dict().items())
        elif value is os or value is os.environ:
            for key in sorted(self._attributes.intersection(os.environ)):
                yield Variable(f"os.environ[{key!r}]", os.environ[key])
        elif isinstance(value, ModuleType):
            if self._is_followed(value.__name__):
                yield from self._named(vars(value), value.__name__, (value.__name__,))
        elif isinstance(value, type):
            for kind in value.__mro__:
                if self._is_followed(kind.__module__):
                    home = () if "<" in kind.__qualname__ else (kind.__module__, *kind.__qualname__.split("."))
                    yield from self._named(vars(kind), kind.__name__, home, all_methods=_is_env(value))
        else:
            yield from self._held_by(name, value, home)

    def _held_by(self, name: str, value: Any, home: tuple[str, ...]) -> Iterator[Variable]:
        kind = type(value)
        if _is_env(kind) and (package := kind.__module__.partition(".")[0]) not in FRAMEWORKS:
            self._packages.add(package)
        is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace)
        is_ours = kind.__module__.startswith("upswing.envs.")
        if not (_is_env(kind) or is_ours or is_record or self._is_followed(kind.__module__)):
            return
        slots = (key for base in kind.__mro__ for key in vars(base).get("__slots__", ()))
        own = {key: getattr(value, key, None) for key in slots} | getattr(value, "__dict__", {})
        yield Variable(kind.__name__, kind)
        if _is_env(kind) or is_ours:  # Code that is not followed may read any of these.
            yield from (Variable(name if key == "env" else f"{name}.{key}", item) for key, item in own.items())
        else:
            yield from self._named(own, name, home)

    def _named(
        self, own: Mapping[str, Any], name: str, home: tuple[str, ...], *, all_methods: bool = False
    ) -> Iterator[Variable]:
        """The attributes that any code names, and the methods that may be called without that."""
        for key, value in own.items():
            if key in ("__init__", "__post_init__"):
                is_read = self._with_constructors
            elif key.startswith("__"):
                is_read = isinstance(value, FunctionType)
            else:
                is_named = key in self._attributes or not BY_ANY_NAME.isdisjoint(self._attributes)
                is_read = is_named or (all_methods and isinstance(value, FunctionType | property))
            if is_read:
                yield Variable(f"{name}.{key}", value, home and (*home, key))

    def _read_by(self, function: FunctionType) -> Iterator[Variable]:
        yield Variable(function.__name__, getattr(function, "__wrapped__", None))
        scope, code = function.__globals__, function.__code__
        if not self._is_followed(module := scope.get("__name__", "")):
            return
        names = names_in(code)
        self._attributes.update(names.attributes, names.texts)
        self._assigned.update(names.assigned)
        for key in names.globals_read:
            yield Variable(key, scope[key], (module, key)) if key in scope else Variable(key, None)
        yield from (Variable(key, sys.modules.get(key)) for key in names.imported)
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield Variable(key, cell.cell_contents)
            except ValueError:  # It has not been assigned yet.
                yield Variable(key, None)
        yield Variable(f"a default of {function.__name__}", (function.__defaults__, function.__kwdefaults__))

    def _is_followed(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        return package in self._packages or not (package in FRAMEWORKS or is_installed(package))


class Watch:
    """Notices a change in what `env` reads. That env is of this process and is never played; `where` its copies are."""

    def __init__(self, env: Any, where: str) -> None:
        self._env, self._where, self._due = env, where, 0.0
        self._changed: str | None = None
        self.restart()
        _WATCHES.add(self)

    def restart(self) -> None:
        self._variables = Variables(self._env)
        self._before = self._variables.fingerprints()

    def check(self) -> None:
        began = time.process_time()
        for before, now in zip_longest(self._before, self._variables.fingerprints()):
            if before != now and not self._changed:
                self._changed, _ = now or before
        spent = time.process_time() - began
        if spent > SLOW_CHECK:
            self._due = time.monotonic() + spent / TIME_SHARE

    def require_unchanged(self) -> None:
        if time.monotonic() >= self._due:
            self.check()
        if self._changed:
            raise unreachable_change(self._changed, self._where)


def unreachable_change(name: str, where: str) -> ConfigError:
    return ConfigError(
        f"`{name}` has changed, and the env reads it, but the envs are {where}, with copies that no change reaches. "
        "Train in one process (vector='sync', and no workers); or, for a pool, keep the value in a "
        "multiprocessing.Value."
    )


@contextmanager
def playing_here() -> Iterator[None]:
    """For envs that are played in this process meanwhile. What they change, such as a cache, is their own affair."""
    for watch in _WATCHES:
        watch.check()
    try:
        yield
    finally:
        for watch in _WATCHES:
            watch.restart()


def adopt(settings: Iterable[Variable]) -> None:
    """In a process that imports the env's modules afresh, give them the values that the trainer's have."""
    for _, value, (module, *path, name) in settings:
        with suppress(ImportError):  # What cannot be imported is sent whole, values and all.
            _assign(functools.reduce(getattr, path, importlib.import_module(module)), name, value)


def _assign(holder: Any, name: str, value: Any) -> None:
    if hasattr(holder, name) and _is_equal(getattr(holder, name), value):
        return
    if isinstance(holder, type):
        setattr(holder, name, value)
    else:
        object.__setattr__(holder, name, value)  # It may be a frozen dataclass.


def _is_equal(one: Any, other: Any) -> bool:
    return type(one) is type(other) and pickle.dumps(one) == pickle.dumps(other)


@functools.cache
def names_in(code: CodeType) -> Names:
    uses = list(dis.get_instructions(code))
    globals_read = {use.argval for use in uses if use.opname == "LOAD_GLOBAL"}
    imported = {use.argval for use in uses if use.opname == "IMPORT_NAME"}
    texts = {constant for constant in code.co_consts if isinstance(constant, str)}
    assigned = {
        use.argval
        for holder, use in pairwise(uses)
        if use.opname == "STORE_GLOBAL" or (use.opname == "STORE_ATTR" and holder.argval != "self")
    }
    own = globals_read, imported, set(code.co_names), texts, assigned
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return Names(*(tuple(sorted(names.union(*more))) for names, *more in zip(own, *inner, strict=True)))


def _is_env(kind: type) -> bool:
    return hasattr(kind, "step") and hasattr(kind, "reset")


@functools.cache
def is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return package != "__main__" and file is not None and is_library(file)


def is_data(value: Any) -> bool:
    if type(value) in (dict, *COLLECTIONS):
        return all(map(is_data, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, PLAIN) or (type(value) is np.ndarray and not _is_shared(value))


def _fingerprint(value: Any) -> Any:
    """The parts that are variables themselves are left out."""
    if isinstance(value, PLAIN):
        return [value]  # In a list, a NaN equals itself.
    if isinstance(value, COLLECTIONS):
        return [item if isinstance(item, PLAIN) else ... for item in value]
    if isinstance(value, dict):
        return len(value)
    if isinstance(value, torch.Tensor):
        return None if _is_shared(value) else _fingerprint(value.detach().double().numpy(force=True))
    if hasattr(type(value), "to_numpy"):  # A table or a column, such as those of pandas.
        return _fingerprint(value.to_numpy())
    if isinstance(value, np.ndarray) and not _is_shared(value):
        return value.shape, zlib.crc32(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
    return id(value)


def _is_shared(array: Any) -> bool:
    """Whether it lies in a file or in shared memory, where a change reaches every process."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, torch.Tensor):
        return array.is_cpu and array.is_shared()
    return isinstance(array, memoryview | mmap.mmap | ctypes.Array)
