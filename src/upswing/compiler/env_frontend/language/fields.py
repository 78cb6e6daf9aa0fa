"""What classes, instances and the world outside the env hold, before any property or descriptor has its say."""

from collections.abc import Callable, Hashable, KeysView, ValuesView
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from upswing.compiler.env_frontend.data.dicts import dict_behind
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.exceptions import is_caught, throw
from upswing.compiler.env_frontend.emit.flow import each, without
from upswing.compiler.env_frontend.emit.ir import code, unsupported
from upswing.compiler.env_frontend.emit.rules import is_unknown_text, primitive
from upswing.compiler.env_frontend.emit.values import (
    DTYPES,
    NONE,
    Const,
    Foreign,
    Generator,
    Ref,
    Union,
    Value,
    to_payload,
)
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.language import effects
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import MISSING, TEXT, ConstantKind, NumberKind, ObjectKind, TableKind
from upswing.compiler.env_frontend.state.object_arrays import ObjectArray

FIXED = "builtins", "math", "numpy", "operator", "collections", "itertools", "upswing"  # Modules that nobody changes.


def outside(key: Hashable, get: Callable[[], Any]) -> Value:
    """Something that is no part of the env, and that the user may change between rollouts."""
    value = walk.constants.read(key, get)
    if key not in walk.constants.varying or type(value) not in DTYPES:
        return Const(value)
    return cells.unbox(NumberKind(type(value)), code.link(key, lambda: to_payload(get())))


def is_fixed(module: Any) -> bool:
    return str(module).partition(".")[0] in FIXED


def is_object(value: Value) -> bool:
    return isinstance(value, Ref) and isinstance(value.kind, ObjectKind)


def is_unset(value: Value) -> bool:
    return isinstance(value, Const) and value.value is MISSING


def required(value: Value, what: str, error: type = NameError) -> Value:
    """`value`, where it is set. Elsewhere Python raises `error`."""
    if not (isinstance(value, Union) and any(map(_is_unset_kind, value.kinds))):
        return throw(error, f"{what}, which is not set") if is_unset(value) else value
    return each(value, lambda one: required(one, what, error)) if is_caught(error) else where_set(value, what)


def where_set(value: Value, what: str) -> Value:
    """Where a `Union` is not, Python plays the step."""
    return without(value, _is_unset_kind, f"{what}, which is not set") if isinstance(value, Union) else value


def _is_unset_kind(kind: Any) -> bool:
    return isinstance(kind, ConstantKind) and kind.value is MISSING


# Classes


def class_of(value: Value) -> type:
    """As the user's code sees it."""
    if isinstance(value, Generator) and value.is_view:
        return KeysView if dict_behind(value) else ValuesView
    if value.cls is ObjectArray:
        return np.ndarray
    return str if is_unknown_text(value) else value.value.cls if value.cls is Foreign else value.cls


def is_stand_in(cls: type) -> bool:
    """Whether it is a class of the compiler's own, which plays the part of another."""
    return cls.__module__.startswith("upswing.compiler.")


def refuse_use(value: Value) -> NoReturn:
    """Of an object whose insides compiled code cannot see."""
    if is_unknown_text(value):
        unsupported(f"using {TEXT}")
    cls = class_of(value)
    if value.cls is Foreign and cls is np.ndarray:
        unsupported("using an array of an unusual dtype, or one whose memory belongs to a library")
    if built_in := next((base for base in cls.__mro__[1:] if base in objects.CONTAINERS), None):
        unsupported(f"using a {cls.__name__}, which is a subclass of {built_in.__name__}")
    package = cls.__module__.partition(".")[0]
    origin = "" if package in ("builtins", "__main__") else f" from {package.lstrip('_')}"
    unsupported(f"using an object of the class {cls.__name__}{origin}")


def class_attribute(cls: type, name: str, after: type | None = None) -> Value:
    """As it is declared, by the first class that has it, or by the first of those that come `after` one."""
    order = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__

    def get() -> Any:
        for base in order:
            if name in base.__dict__:
                return base.__dict__[name]
        return MISSING

    return Const(get()) if is_fixed(cls.__module__) else outside((id(cls), name, after), get)


def method_of(value: Value, name: str) -> Any:
    """Its class's special method of that name, if that is written in Python. Otherwise None."""
    cls = value.cls
    if not cls.__flags__ & objects.HEAP_TYPE or cls.__module__.partition(".")[0] in objects.LIBRARIES:
        return None
    found = getattr(class_attribute(cls, name), "value", None)
    return found if isinstance(found, FunctionType) else None


# Instances


def read_field(owner: Ref, name: str) -> Value:
    offset, slot = owner.kind.field(name)
    if slot.find().is_thawed:
        effects.note("reading the env's state", owner, is_reading=True)
    value = cells.load(owner.address + offset, slot)
    is_table = any(isinstance(kind, TableKind) for kind in getattr(value, "kinds", ()))
    return each(value, lambda one: one) if is_table else value  # A table's tag means something only in its own slot.


def write_field(owner: Ref, name: str, value: Value) -> Value:
    effects.note("changing the env's state", owner)
    offset, slot = owner.kind.field(name)
    cells.store(owner.address + offset, slot, value)
    return NONE


@primitive()
def own_field(owner: Value, name: Value) -> Value:
    if is_object(owner):
        return read_field(owner, name.value)
    found = outside((id(owner.value), name.value), lambda: objects.field_of(owner.value, name.value))
    return Const(found.value, owner.sources) if isinstance(found, Const) else found


@primitive(splits=2)
def set_own_field(owner: Value, name: Value, value: Value) -> Value:
    if not is_object(owner):
        what = "a class" if issubclass(owner.cls, type) else "a module" if owner.cls is ModuleType else "an object"
        unsupported(f"setting the attribute {name.value} of {what} that is shared with the world outside the env")
    if not owner.cls.__dictoffset__ and not objects.is_slot(owner.cls, name.value):
        unsupported(f"setting the attribute {name.value}, which is not among the slots of {owner.cls.__name__}")
    return write_field(owner, name.value, value)


def field_names(owner: Value) -> list[str]:
    """Those that compiled code uses, and those that any such object has been seen to have."""
    samples = [sample for _, sample in owner.kind.samples] if is_object(owner) else [owner.value]
    seen = [name for sample in samples for name in objects.field_names(sample)]
    return list(dict.fromkeys([*seen, *(owner.kind.fields if is_object(owner) else ())]))
