"""Reading and setting attributes, in Python's own order: a property, the instance's, the class's, `__getattr__`."""

import enum
import functools
import inspect
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import cells, frames, objects
from upswing.compiler.env_frontend.flow import each
from upswing.compiler.env_frontend.ir import unsupported
from upswing.compiler.env_frontend.kinds import MISSING, TEXT, ListKind, NumberKind, ObjectKind, TableKind
from upswing.compiler.env_frontend.rules import RULES, WRITTEN, call, is_unknown_text, rule, tuple_of
from upswing.compiler.env_frontend.values import (
    DTYPES,
    NONE,
    UNSET,
    Const,
    Foreign,
    Record,
    Ref,
    Value,
    integer,
    is_tuple,
    to_payload,
)
from upswing.compiler.env_frontend.walk import walk

FIXED = "builtins", "math", "numpy", "operator", "collections", "itertools", "upswing"  # Modules that nobody changes.


class Super:
    """The class of a `Record` with a class and an instance: what `super()` gives."""


def outside(key: Hashable, get: Callable[[], Any]) -> Value:
    """Something that is no part of the env, and that the user may change between rollouts."""
    value = walk.constants.read(key, get)
    if key not in walk.constants.varying or type(value) not in DTYPES:
        return Const(value)
    return cells.unbox(NumberKind(type(value)), cells.code.link(key, lambda: to_payload(get())))


def is_fixed(module: Any) -> bool:
    return str(module).partition(".")[0] in FIXED


def is_object(value: Value) -> bool:
    return isinstance(value, Ref) and isinstance(value.kind, ObjectKind)


def read_field(owner: Ref, name: str) -> Value:
    offset, slot = owner.kind.field(name)
    value = cells.load(owner.address + offset, slot)
    # A table's tag means something only in its own slot.
    return (
        each(value, lambda one: one)
        if any(isinstance(kind, TableKind) for kind in getattr(value, "kinds", ()))
        else value
    )


def write_field(owner: Ref, name: str, value: Value) -> Value:
    offset, slot = owner.kind.field(name)
    cells.store(owner.address + offset, slot, value)
    return NONE


def is_unset(value: Value) -> bool:
    return isinstance(value, Const) and value.value is MISSING


def required(value: Value, what: str) -> Value:
    """`value`, where it is set."""
    if not any(
        getattr(kind, "value", None) is MISSING and kind.cls is type(MISSING) for kind in getattr(value, "kinds", ())
    ):
        return unsupported(f"{what}, which is not set") if is_unset(value) else value
    return each(value, lambda one: required(one, what))


@rule(getattr, splits=2)
def _getattr(owner: Value, name: Value, *default: Value) -> Value:
    found = attribute(owner, name.value)
    if default:
        return each(found, lambda one: default[0] if is_unset(one) else one)
    return required(found, f"the attribute {name.value}")


@rule(hasattr)
def _hasattr(owner: Value, name: Value) -> Value:
    return each(attribute(owner, name.value), lambda one: Const(not is_unset(one)))


@rule(setattr, splits=2)
def _setattr(owner: Value, name: Value, value: Value) -> Value:
    if isinstance(own := inspect.getattr_static(owner.cls, "__setattr__"), FunctionType):
        return call(own, owner, name, value)
    return _set_plainly(owner, name, value)


@rule(object.__setattr__, splits=2)
def _set_plainly(owner: Value, name: Value, value: Value) -> Value:
    if not is_object(owner):
        unsupported(f"setting the attribute {name.value} of something that is shared with the world outside the env")
    declared = _class_attribute(owner.cls, name.value)
    if isinstance(declared.value if isinstance(declared, Const) else None, property):
        return call(declared.value.fset, owner, value)
    if hasattr(declared.cls, "__set__") and not objects.is_slot(owner.cls, name.value):
        return call(declared.cls.__set__, declared, owner, value)
    return write_field(owner, name.value, value)


def attribute(owner: Value, name: str) -> Value:
    """It may be `UNSET`."""
    if is_unknown_text(owner):
        unsupported(f"using {TEXT}")
    if name == "__class__":
        return Const(owner.cls)
    if owner.cls is Super:
        start, instance = owner.items
        order = (instance.value if issubclass(instance.cls, type) else instance.cls).__mro__
        later = order[order.index(start.value) + 1 :]
        return _bound(Const(next((vars(base)[name] for base in later if name in vars(base)), MISSING)), instance)
    if is_object(owner):
        return _of_instance(owner, name, lambda: read_field(owner, name))
    if owner.cls is frames.Row:
        return frames.entry_of(owner, name)
    if isinstance(owner, Const):
        return _of_constant(owner, name)
    if is_tuple(owner) and name in getattr(owner.cls, "_fields", ()):
        return owner.items[owner.cls._fields.index(name)]
    if owner.cls in (slice, range) and name in ("start", "stop", "step"):
        return owner.items[("start", "stop", "step").index(name)]
    if name in ("maxlen", "default_factory") and isinstance(owner, Ref) and isinstance(owner.kind, ListKind):
        return Const(owner.kind.option)
    return _of_class(owner, name)


def _of_instance(owner: Value, name: str, own: Callable[[], Value]) -> Value:
    if isinstance(inspect.getattr_static(owner.cls, "__getattribute__"), FunctionType) or name == "__dict__":
        unsupported(f"a {owner.cls.__name__}'s own way of finding attributes")
    declared = UNSET if objects.is_slot(owner.cls, name) else _class_attribute(owner.cls, name)
    if hasattr(declared.cls, "__set__"):
        return _bound(declared, owner)

    def otherwise(found: Value) -> Value:
        if not is_unset(found):
            return found
        if is_unset(declared) and hasattr(owner.cls, "__getattr__"):
            return call(owner.cls.__getattr__, owner, Const(name))
        return _bound(declared, owner)

    found = own()
    has_fallback = not is_unset(declared) or hasattr(owner.cls, "__getattr__")
    return each(found, otherwise) if has_fallback else found


def _of_constant(owner: Const, name: str) -> Value:
    value = owner.value
    if owner.cls is Foreign:
        unsupported(f"using a {value.cls.__name__}")
    if isinstance(value, ModuleType):
        if is_fixed(value.__name__):
            return Const(getattr(value, name, MISSING))
        return outside((id(vars(value)), name), lambda: getattr(value, name, MISSING))
    if isinstance(value, type):
        found = _class_attribute(value, name)
        if isinstance(getattr(found, "value", None), classmethod | staticmethod):
            return _bound(found, Const(value), value)
        return Const(getattr(value, name, MISSING)) if is_unset(found) or hasattr(found.cls, "__get__") else found
    if objects.is_plain(owner.cls) and not isinstance(value, enum.Enum):
        return _of_instance(owner, name, lambda: outside((id(value), name), lambda: objects.field_of(value, name)))
    declared = inspect.getattr_static(owner.cls, name, None)
    if callable(declared) and hasattr(type(declared), "__get__"):
        return Record((Const(declared), owner), MethodType)
    is_data = objects.is_immutable(value) or objects.is_frame(value) or isinstance(value, tuple | np.finfo | np.iinfo)
    if value is not None and not (is_data or owner.cls in objects.CONTAINERS or owner.cls in (np.ndarray, slice)):
        unsupported(f"the attribute {name} of a {owner.cls.__name__}")
    return Const(getattr(value, name, MISSING), owner.sources)


def _of_class(owner: Value, name: str) -> Value:
    """Of an array, a number, a container or a generator."""
    declared = inspect.getattr_static(owner.cls, name, MISSING)
    if issubclass(owner.cls, np.generic) and declared not in RULES and declared not in WRITTEN:
        declared = vars(np.ndarray).get(name, declared)  # NumPy's numbers have the methods of its arrays.
    if inspect.isgetsetdescriptor(declared):
        return call(declared, owner)
    if declared is MISSING or isinstance(declared, property) or not callable(declared):
        return _bound(Const(declared), owner)
    return Record((Const(declared), owner), MethodType)


def _class_attribute(cls: type, name: str) -> Value:
    def get() -> Any:
        for base in cls.__mro__:
            if name in base.__dict__:
                return base.__dict__[name]
        return MISSING

    return Const(get()) if is_fixed(cls.__module__) else outside((id(cls), name), get)


def _bound(declared: Value, owner: Value, cls: Any = None) -> Value:
    found = declared.value if isinstance(declared, Const) else None
    if isinstance(found, property):
        return call(found.fget, owner)
    if isinstance(found, staticmethod):
        return Const(found.__func__)
    if isinstance(found, classmethod):
        return Record((Const(found.__func__), Const(cls or owner.cls)), MethodType)
    if isinstance(found, functools.cached_property):
        write_field(owner, str(found.attrname), value := call(found.func, owner))
        return value
    if not hasattr(declared.cls, "__get__") or isinstance(found, BuiltinFunctionType):
        return declared
    if callable(found):
        return Record((declared, owner), MethodType)
    return call(declared.cls.__get__, declared, owner, Const(owner.cls))


def sizes(numbers: Any) -> Value:
    return tuple_of([integer(number) for number in numbers])
