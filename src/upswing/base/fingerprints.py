"""A hash of what a callable does, so that one that was edited does not get the answers of its old self.

It covers the user's own code, and whatever that reaches by name: constants, defaults, closures, globals, helpers and
attributes. A library's code counts by its name. What the code itself changes, such as a count of calls or a client
made on first use, is state and is left out. So are the places of lines and files, and the hash is the same in every
process.
"""

import dataclasses
import dis
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date
from enum import Enum
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from itertools import chain
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

PLAIN = str, bytes, Number, Enum, PurePath, date, range, type(None)
CHANGING_METHODS = {
    "add",
    "append",
    "appendleft",
    "clear",
    "extend",
    "insert",
    "pop",
    "popleft",
    "setdefault",
    "update",
}
CONTAINERS = list, dict, set, deque, np.ndarray, torch.Tensor
CONSTRUCTORS = "__init__", "__post_init__"
UNNAMED_METHODS = {*CONSTRUCTORS, "__call__", "__enter__", "__getattr__", "__getitem__", "__iter__", "__str__"}
REFLECTION = {"getattr", "vars", "__dict__"}  # With these, code can read attributes that it does not name.
SAMPLED_WEIGHTS = 4096  # Of each of a network's parameters.
DEEPEST = 100


def fingerprint(function: Any) -> str:
    hasher = _Hasher(_package_of(function) if isinstance(function, FunctionType) else None)
    # Which attributes count depends on the code that is reached, and that on the attributes.
    while True:
        before, digest = hasher.names_seen, hasher.digest(function)
        if hasher.names_seen == before:
            return digest


class _CodeSummary(NamedTuple):
    """Of a function's code: its hash, and the names that it reads, changes and imports.

    A change reads `count` if it sets a variable and `.count` if an attribute. `seen[]` changes a container, and
    `stats[calls]` one entry of it. `(seen)[]` changes an argument.
    """

    digest: str
    globals: frozenset[str]
    attributes: frozenset[str]
    changes: frozenset[str]
    imports: frozenset[str]


class _Hasher:
    """`package` counts as the user's own even if it is installed."""

    def __init__(self, package: str | None) -> None:
        self._package = package
        self._named, self._changes = set(UNNAMED_METHODS), set[str]()
        self._seen: dict[int, tuple[Any, str]] = {}  # Each value is held, so that its id is not used again.

    @property
    def names_seen(self) -> tuple[int, int]:
        return len(self._named), len(self._changes)

    def digest(self, root: Any) -> str:
        self._seen.clear()
        return self._hash(root, 0)

    def _hash(self, value: Any, depth: int) -> str:
        if isinstance(value, PLAIN):
            return repr(value)
        if id(value) not in self._seen and depth < DEEPEST:
            self._seen[id(value)] = value, "itself"
            try:
                found = list(self._parts(value))
            except Exception:  # An object that cannot be read, such as a lazy proxy, raises what it likes.
                found = [type(value).__qualname__]
            parts = [self._hash(part, depth + 1) for part in found]
            self._seen[id(value)] = value, _digest(sorted(parts) if isinstance(value, set | frozenset) else parts)
        return self._seen.get(id(value), (None, ""))[1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple | set | frozenset | deque):
            yield from value
        elif isinstance(value, dict | MappingProxyType):
            yield from chain.from_iterable(list(value.items()))
        elif isinstance(value, re.Pattern):
            yield from (value.pattern, value.flags)
        elif isinstance(value, torch.Tensor):
            yield from (str(value.dtype), str(value.shape), value.detach().cpu().float().numpy())
        elif isinstance(value, np.ndarray):
            yield value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property | cached_property):
            yield value.fget if isinstance(value, property) else value.func
        elif not self._is_own(value):
            yield from self._library_parts(value)
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        else:
            yield from self._attributes(value)

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        code, summary = function.__code__, _summarize(function.__code__)
        self._named |= summary.attributes | (summary.globals & REFLECTION)
        if code.co_name not in CONSTRUCTORS:
            self._changes |= {change for change in summary.changes if not change.startswith("(")}
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        variables = {name: function.__globals__[name] for name in summary.globals if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not yet set.
                variables[name] = cell.cell_contents
        yield summary.digest
        yield _without_state(defaults | (function.__kwdefaults__ or {}), "({})", summary.changes)
        yield _without_state(variables, "{}", self._changes)
        yield from self._attributes(function)
        for name in sorted(summary.imports):
            with suppress(ImportError, ValueError):
                full = resolve_name(name, function.__globals__.get("__package__"))
                if self._is_own_package(full.partition(".")[0]):
                    yield import_module(full)

    def _attributes(self, owner: Any) -> Iterator[Any]:
        """Those of the user's module, class, function or object that the code names."""
        is_object = not isinstance(owner, type | ModuleType | FunctionType)
        takes_all = is_object and (dataclasses.is_dataclass(owner) or bool(self._named & REFLECTION))
        found = {name: value for name, value in _variables(owner).items() if takes_all or name in self._named}
        yield _without_state(found, ".{}", self._changes)
        if isinstance(owner, type):
            yield owner.__bases__
        elif is_object:
            yield from (type(owner), _weights(owner))

    def _library_parts(self, value: Any) -> Iterator[Any]:
        """Its name, what it wraps, and its texts and networks: they name a model, where its numbers may be counters."""
        if isinstance(value, ModuleType | type) or inspect.isroutine(value):
            yield getattr(value, "__qualname__", value.__name__ if isinstance(value, ModuleType) else "")
            yield None if isinstance(value, ModuleType) else getattr(value, "__wrapped__", None)
            bound = getattr(value, "__self__", None)
            yield bound if isinstance(bound, dict | str | re.Pattern) else None  # As in `answers.get`.
            return
        yield from (type(value).__qualname__, _weights(value))
        is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace)
        found = {
            name: part
            for name, part in _variables(value).items()
            if is_record
            or name in ("__wrapped__", "identity")
            or (not name.startswith("_") and isinstance(part, str | float | torch.nn.Module))
        }
        yield _without_state(found, ".{}", self._changes)

    def _is_own(self, value: Any) -> bool:
        if isinstance(value, FunctionType):  # Its `__module__` may be that of a function that it wraps.
            return self._is_own_package((value.__globals__.get("__name__") or "").partition(".")[0])
        return self._is_own_package(_package_of(value))

    def _is_own_package(self, package: str) -> bool:
        if package == "upswing" or package in sys.stdlib_module_names:
            return False
        return package == self._package or not _is_installed(package)


def _package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = value if isinstance(value, type | FunctionType | MethodType) else type(value)
    return (owner.__module__ or "").partition(".")[0]


@cache
def _is_installed(package: str) -> bool:
    """Whether it lies among the libraries. A script, a notebook and an editable install do not."""
    try:
        spec = None if package == "__main__" else find_spec(package)
    except (ImportError, ValueError):
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places if place)


@cache
def _summarize(code: CodeType) -> _CodeSummary:
    steps, inner = (
        list(dis.get_instructions(code)),
        [_summarize(each) for each in code.co_consts if inspect.iscode(each)],
    )
    globals_, attributes, changes, imports = set[str](), set[str](), set[str](), set[str]()
    for place, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            globals_.add(step.argval)
        elif step.opname == "IMPORT_NAME":  # Its level and its list of names are loaded just before it.
            level = [each.argval for each in steps[:place] if each.opname != "EXTENDED_ARG"][-2]
            imports.add("." * level + step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(step.argval)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str) and step.argval.isidentifier():
            attributes.add(step.argval)  # For `getattr`.
        if change := _change(code, steps, place):
            changes.add(change)
    shown = [(step.opname, _argument(step.argval)) for step in steps]
    own = globals_, attributes, changes, imports
    names = (frozenset(mine).union(*(each[place] for each in inner)) for place, mine in enumerate(own, 1))
    return _CodeSummary(_digest([shown, code.co_exceptiontable]), *names)


def _change(code: CodeType, steps: list[dis.Instruction], place: int) -> str | None:
    """What the step at `place` changes, if that outlasts the call."""
    step = steps[place]
    if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
        return str(step.argval)
    is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in CHANGING_METHODS
    if not is_method and step.opname not in ("STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR"):
        return None
    # The names in `self.seen.append` all begin where it does in the source.
    path = [at for at in range(place) if _start(steps[at]) == _start(step) and steps[at].opname.startswith("LOAD_")]
    if not path:
        return None
    first, last, key = steps[path[0]], steps[path[-1]], steps[path[-1] + 1]
    is_argument = first.argval in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if not (is_argument or first.opname == "LOAD_GLOBAL" or first.argval in code.co_freevars):
        return None
    if step.opname == "STORE_ATTR":
        return f".{step.argval}"
    if last is not first:
        name = f".{last.argval}"
    elif is_argument:
        name = f"({last.argval})"
    else:
        name = last.argval
    return f"{name}[{key.argval if key.opname == 'LOAD_CONST' else ''}]"


def _without_state(found: Mapping[str, Any], form: str, changes: Collection[str]) -> dict[str, Any]:
    """`found` in order, less what `changes` name in this `form`. A new API key changes no answer either."""
    kept = {}
    for name in sorted(found):
        value, called = found[name], form.format(name)
        if called in changes or name.lower().endswith("api_key"):
            continue
        if isinstance(value, dict) and f"{called}[]" not in changes:
            kept[name] = {key: item for key, item in list(value.items()) if f"{called}[{key}]" not in changes}
        elif not (isinstance(value, CONTAINERS) and any(change.startswith(f"{called}[") for change in changes)):
            kept[name] = value
    return kept


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _argument(value: Any) -> str:
    if inspect.iscode(value):
        return _summarize(value).digest
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _variables(owner: Any) -> Mapping[str, Any]:
    """Its attributes, with no property run and none that a property has kept."""
    slots = [name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    found = {name: getattr(owner, name) for name in slots if hasattr(owner, name)} | {**getattr(owner, "__dict__", {})}
    return {name: found[name] for name in found if not isinstance(getattr(type(owner), name, None), cached_property)}


def _weights(value: Any) -> list[torch.Tensor]:
    """A spread of each parameter of a network, since all of a language model's would take seconds."""
    if not isinstance(value, torch.nn.Module):
        return []
    return [each.flatten()[:: each.numel() // SAMPLED_WEIGHTS + 1] for each in value.parameters() if not each.is_meta]


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
