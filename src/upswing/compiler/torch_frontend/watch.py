"""Notices when anything that a recording may have read in Python has changed: a layer, a hook, an attribute."""

import array
import ctypes
import dis
import functools
import itertools
import operator
import pickle
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.sites import is_users, place
from upswing.compiler.torch_frontend.integers import rough_bounds

DEPTH = 12  # Objects further than this from a module or a function are not watched.
NOT_RECORDED = "__init__", "__post_init__", "targets", "draw"
_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_traits = operator.attrgetter(
    "shape", "dtype", "is_cpu", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"
)
_MISSING = object()
GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class Contents:
    """A copy of every byte of an array, or of a random generator's state."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self._value, now = name, value, _as_array(value)
        self._form, self._bytes = (now.shape, now.dtype), now.tobytes()

    def has_changed(self) -> bool:
        now = _as_array(self._value)
        # Unlike ==, this compares at the speed of memcmp and makes no copy.
        return (now.shape, now.dtype) != self._form or not self._bytes.startswith(now)  # type: ignore[arg-type]


class Watch:
    """It holds all that it compares by identity, so that nothing new can pass for something old.

    It follows modules, containers and the user's own objects, and the globals and closures of the user's functions.
    """

    def __init__(self, root: object) -> None:
        self._seen: dict[int, object] = {}
        self._containers: list[tuple[str, Any, Any]] = []  # A name, the container, and a copy of it.
        self._variables: list[tuple[str, Any]] = []  # A name, and the namespace, cell or object that holds it.
        self._tensors: list[Tensor] = []
        self._arrays: list[Contents] = []
        self._code: list[CodeType] = []
        self._visit(root, "", 0)
        filled = [container for _, container, _ in self._containers if container]
        self._empty = [container for _, container, _ in self._containers if not container]
        self._views = [each.values() if isinstance(each, dict) else each for each in filled]
        self._whole: list[Tensor] = []
        if self.has_users_code:  # Only that renames an entry, or counts in a buffer.
            self._views += [each.keys() for each in filled if isinstance(each, dict)]
            self._whole = [each for each in self._tensors if _holds_integers(each) and each.numel()]
        self._readers = list(itertools.starmap(_reader, self._variables))
        self._objects, self._values = self._objects_now(), self._values_now()
        self._addresses = _addresses(self._objects)

    @property
    def has_users_code(self) -> bool:
        return bool(self._code)

    @property
    def reached(self) -> tuple[list[object], list[CodeType]]:
        """All that it met, whether or not it can see inside, and the user's code."""
        return list(self._seen.values()), self._code

    def has_changed(self) -> bool:
        is_same = _addresses(self._objects_now()) == self._addresses
        if not is_same or any(self._empty) or self._values_now() != self._values:
            return True
        return any(map(Contents.has_changed, self._arrays))

    def undo(self) -> str:
        """Put containers and variables back as they were, and name one that had changed."""
        names = []
        for name, container, before in self._containers:
            if isinstance(container, dict):
                keys = [key for key in {**before, **container} if container.get(key, _MISSING) is not before.get(key)]
                changed = [name or str(key) for key in keys]
            else:
                changed = [] if list(map(id, container)) == list(map(id, before)) else [name]
            if changed:
                names += changed
                container.clear()
                refill = container.update if isinstance(container, dict | set) else container.extend
                refill(before)
        for (name, holder), before in zip(self._variables, self._objects, strict=False):
            if _variable(name, holder) is not before:
                names.append(name)
                if isinstance(holder, CellType):
                    holder.cell_contents = before
                elif isinstance(holder, dict) and before is not _MISSING:
                    holder[name] = before
        names += [each.name for each in self._arrays if each.has_changed()]
        name = names[0] if names else "a tensor"
        return f"{name} ({where})" if (where := self._line_of(name)) else name

    def _objects_now(self) -> tuple[Any, ...]:
        return tuple(functools.reduce(operator.iadd, self._views, [*map(operator.call, self._readers)]))

    def _values_now(self) -> list[Any]:
        return [*map(_traits, self._tensors), *map(rough_bounds, self._whole)]

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if id(value) in self._seen or depth > DEPTH or isinstance(value, str | int | float | None):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._tensors.append(value)
            for hooks in _hooks(value):
                self._visit(hooks, name, depth)
        elif isinstance(value, np.ndarray | array.array | bytearray) or type(value) in GENERATORS:
            self._arrays.append(Contents(name, value))
        elif isinstance(value, dict | list | set | deque | tuple):
            self._visit_items(value, name, depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, type):
            self._visit_class(value, depth)
        else:
            for slot in _slots(type(value)):
                self._variables.append((slot, value))
                self._visit(_variable(slot, value), slot, depth + 1)
            for part in _parts(value):
                self._visit(part, "", 0 if isinstance(value, nn.Module) else depth)

    def _visit_items(self, container: Any, name: str, depth: int) -> None:
        if not isinstance(container, tuple):
            self._containers.append((name, container, dict(container) if isinstance(container, dict) else [*container]))
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            is_member = key in ("_parameters", "_buffers", "_modules")
            self._visit(item, "" if is_member else name or str(key), depth + 1)

    def _visit_class(self, kind: type, depth: int) -> None:
        for each in (each for each in kind.__mro__ if is_users(each.__module__)):
            for name, member in vars(each).items():
                if name not in NOT_RECORDED and (callable(member) or not name.startswith("__")):
                    self._variables.append((name, vars(each)))
                    self._visit(member, name, depth + 1)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        variables: list[tuple[str, Any]] = [
            *zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ]
        if is_users(function.__globals__.get("__name__")):
            code = list(_nested(function.__code__))
            self._code += code
            steps = (step for each in code for step in dis.get_instructions(each) if step.opname.endswith("_GLOBAL"))
            variables += [(name, function.__globals__) for name in sorted({step.argval for step in steps})]
            attributes = sorted({name for each in code for name in each.co_names})
            for module in itertools.starmap(_variable, [*variables]):
                if isinstance(module, ModuleType) and is_users(module.__name__):
                    variables += [(name, vars(module)) for name in attributes if name in vars(module)]
            self._visit((function.__defaults__, function.__kwdefaults__), function.__name__, depth + 1)
        else:  # A library's wrapper, perhaps of the user's function.
            variables = [each for each in variables if isinstance(_variable(*each), FunctionType)]
        self._variables += variables
        for name, holder in variables:
            self._visit(_variable(name, holder), name, depth + 1)

    def _line_of(self, name: str) -> str | None:
        uses = [(code, each) for code in self._code for each in dis.get_instructions(code) if each.argval == name]
        for code, use in sorted(uses, key=lambda use: not use[1].opname.startswith("STORE")):
            if use.positions and use.positions.lineno:
                return place(code.co_filename, use.positions.lineno)
        return None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    is_open = isinstance(value, nn.Module | SimpleNamespace | Namespace) or is_users(type(value).__module__)
    return [getattr(value, "__dict__", None), type(value)] if is_open else []


def _slots(kind: type) -> list[str]:
    members = (member for each in kind.__mro__ if is_users(each.__module__) for member in vars(each).values())
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]


def _variable(name: str, holder: Any) -> Any:
    if isinstance(holder, dict | MappingProxyType):
        return holder.get(name, _MISSING)
    if not isinstance(holder, CellType):
        return getattr(holder, name, _MISSING)
    with suppress(ValueError):
        return holder.cell_contents
    return _MISSING


def _reader(name: str, holder: Any) -> Callable[[], Any]:
    if isinstance(holder, dict | MappingProxyType):  # Most are, and this runs no Python.
        return functools.partial(holder.get, name, _MISSING)
    return functools.partial(_variable, name, holder)


def _addresses(objects: tuple[Any, ...]) -> bytes:
    """The tuple's own row of pointers. Comparing two is `is` on every pair, at the speed of memcmp."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)


def _holds_integers(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_floating_point() or tensor.is_complex())


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, GENERATORS):
        return np.frombuffer(pickle.dumps(value), np.uint8)
    return np.ascontiguousarray(value)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
