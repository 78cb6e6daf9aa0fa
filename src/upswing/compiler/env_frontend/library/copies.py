"""`copy.copy` and `copy.deepcopy`."""

import copy
import dataclasses
from collections import defaultdict, deque
from types import FunctionType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.containers import sealed
from upswing.compiler.env_frontend.emit.flow import each
from upswing.compiler.env_frontend.emit.ir import code
from upswing.compiler.env_frontend.emit.rules import by_kind, is_unknown_text, primitive, written_as
from upswing.compiler.env_frontend.emit.values import Array, Const, Number, Ref, Value, foreign, integer
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.language.fields import (
    class_of,
    field_names,
    is_object,
    is_unset,
    method_of,
    own_field,
    write_field,
)
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import DictKind, ListKind, ObjectKind, RecordKind, Slot

DATA = np.ndarray, list, dict, set, deque
PICKLING = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"

written_as(copy.copy)(lambda value: _copy(value))
written_as(copy.deepcopy)(lambda value, memo=None: _deep_copy(value, []))


@by_kind
def _copy(value: Any) -> Any:
    if _is_atom(value) or isinstance(value, tuple):
        return value
    if isinstance(value, DATA):
        return value.copy()
    return value.__copy__() if hasattr(type(value), "__copy__") else _with_fields(value, lambda part: part)


@by_kind
def _deep_copy(value: Any, seen: list[int]) -> Any:
    """Only Python keeps a part that is held twice as one."""
    if _is_atom(value):
        return value
    if isinstance(value, tuple):
        items = [_deep_copy(item, seen) for item in value]
        return sealed(items) if type(value) is tuple else type(value)(*items)
    if _identity(value) in seen:
        raise copy.Error
    seen.append(_identity(value))
    if isinstance(value, np.ndarray):
        assert value.dtype.kind != "O"
        return value.copy()
    if isinstance(value, dict):
        made = defaultdict(value.default_factory) if isinstance(value, defaultdict) else type(value)()
        for key, item in value.items():
            made[key] = _deep_copy(item, seen)
        return made
    if isinstance(value, DATA):
        items = [_deep_copy(item, seen) for item in value]
        return deque(items, value.maxlen) if isinstance(value, deque) else set(items) if type(value) is set else items
    if hasattr(type(value), "__deepcopy__") and _is_plain(value):
        return value.__deepcopy__({})
    return _with_fields(value, lambda part: _attribute_copy(part, seen))


def _attribute_copy(part: Any, seen: list[int]) -> Any:
    try:
        return _deep_copy(part, seen)
    except copy.Error:
        return _left_out(part)


def _with_fields(original: Any, change: Any) -> Any:
    if not _is_plain(original):
        raise copy.Error
    return _filled(object.__new__(type(original)), original, change)


@primitive()
def _is_atom(value: Value) -> Value:
    is_constant = isinstance(value, Const) and objects.is_immutable(value.value)
    return Const(is_constant or isinstance(value, Number) or is_unknown_text(value) or value.cls is FunctionType)


@primitive()
def _is_plain(value: Value) -> Value:
    """Whether a copy of its attributes is a copy of it. A dataclass with slots is given methods that do just that."""
    has_own_way = any(method_of(value, name) for name in PICKLING) and not dataclasses.is_dataclass(value.cls)
    return Const(objects.is_plain(class_of(value)) and not has_own_way)


@primitive()
def _identity(value: Value) -> Value:
    if isinstance(value, Const):
        return Const(id(value.value))
    return integer(value.address if isinstance(value, Ref) else value.data if isinstance(value, Array) else id(value))


@primitive()
def _filled(made: Value, original: Value, change: Value) -> Value:
    if is_object(original):
        original.kind.note_made()  # So that the walk is repeated if it comes to have more fields.
    for name in field_names(original):
        part = own_field(original, Const(name))
        write_field(made, name, each(part, lambda one: one if is_unset(one) else walk.call(change, [one], {})))
    return made


@primitive()
def _left_out(part: Value) -> Value:
    """In place of what only Python can copy, such as a generator. That will do for a copy that the env drops again."""
    hole = foreign(class_of(part))
    is_kept = any(getattr(kind, "value", None) is hole for kind in _within(walk.frames[0].first_argument.kind))
    code.guard(not is_kept, f"keeping a deep copy with a {hole.cls.__name__} that only Python can copy")
    return Const(hole)


def _within(root: Any) -> list[Any]:
    """The kinds of all that it may hold. If more come later, the walk is repeated."""
    found = [root]
    for kind in found:
        if isinstance(kind, ObjectKind):
            kind.made_in = walk.inference.walk
        found += [inner for slot in _slots_of(kind) for inner in slot.kinds() if inner not in found]
    return found


def _slots_of(kind: Any) -> list[Slot]:
    if isinstance(kind, ListKind):
        return [kind.items, *(kind._values.values() if isinstance(kind, DictKind) else ())]
    return (
        [*kind.fields.values()] if isinstance(kind, ObjectKind) else kind.slots if isinstance(kind, RecordKind) else []
    )
