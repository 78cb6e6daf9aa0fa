"""Reading and setting attributes, in Python's own order: a property, the instance's, the class's, `__getattr__`."""

import enum
import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import BuiltinFunctionType, DynamicClassAttribute, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import frames
from upswing.compiler.env_frontend.data.texts import as_token
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.exceptions import catching
from upswing.compiler.env_frontend.emit.flow import each
from upswing.compiler.env_frontend.emit.ir import unsupported
from upswing.compiler.env_frontend.emit.rules import RULES, WRITTEN, call, is_unknown_text, primitive, rule
from upswing.compiler.env_frontend.emit.values import NONE, UNSET, Const, Foreign, Record, Ref, Value
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.language.fields import (
    class_attribute,
    class_of,
    is_fixed,
    is_object,
    is_unset,
    method_of,
    outside,
    own_field,
    refuse_use,
    required,
    set_own_field,
    where_set,
)
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import MISSING, ListKind
from upswing.compiler.env_frontend.state.object_arrays import ObjectArray, StandIn

CONSTANT_DATA = *objects.CONTAINERS, tuple, slice, np.ndarray, np.finfo, np.iinfo


class Super:
    """The class of a `Record` with a class and an instance: what `super()` gives."""


class _Vars(StandIn):
    """An instance's `__dict__`."""

    _fields = ("_owner",)
    _owner: Any

    def to_python(self) -> Any:
        return vars(self._owner)

    def __contains__(self, name: str) -> bool:
        return bool(_is_set(own_field(self._owner, name)))

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return own_field(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        set_own_field(self._owner, name, value)

    def __iter__(self) -> Any:
        raise NotImplementedError  # Only Python knows their order.

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def update(self, other: Any = (), /, **more: Any) -> None:
        for name, value in dict(other, **more).items():
            self[name] = value


_is_set = primitive()(lambda value: Const(not is_unset(value)))
rule(vars)(lambda owner: call(getattr, owner, Const("__dict__")))

# Reading


@rule(getattr, splits=2)
def _getattr(owner: Value, name: Value, *default: Value) -> Value:
    def get(token: Value) -> Value:
        if default:
            return _or_else(lambda: attribute(owner, token.value), lambda: default[0])
        what = f"the attribute {token.value} of a {owner.cls.__name__}"
        return required(attribute(owner, token.value), what, AttributeError)

    return _with_name(name, get)


rule(hasattr)(lambda owner, name: call(_is_set, _getattr(owner, name, UNSET)))


def _or_else(find: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """An attribute is absent too where a property or `__getattr__` says so."""
    return each(catching(find, [(AttributeError, lambda: UNSET)]), lambda one: otherwise() if is_unset(one) else one)


def _with_name(name: Value, then: Callable[[Value], Value]) -> Value:
    return each(as_token(name), lambda token: then(token) if issubclass(token.cls, str) else refuse_use(token))


def attribute(owner: Value, name: str) -> Value:
    """It may be `UNSET`."""
    if is_unknown_text(owner) and ((method := getattr(str, name, None)) in RULES or method in WRITTEN):
        return Record((Const(method), owner), MethodType)
    if is_unknown_text(owner):
        return each(as_token(owner), lambda one: refuse_use(one) if is_unknown_text(one) else attribute(one, name))
    if owner.cls is Foreign:
        refuse_use(owner)
    if name == "__class__":
        return call(type, owner)
    if owner.cls is Super:
        return _of_parents(owner.items, name)
    if isinstance(owner, Const) and isinstance(owner.value, type):
        return _of_type(owner.value, name)
    if is_object(owner) or (isinstance(owner, Const) and _is_instance(owner.value)):
        return _of_instance(owner, name)
    if issubclass(owner.cls, frames.Part):
        return frames.entry_of(owner, name)
    if issubclass(owner.cls, tuple | StandIn) and name in getattr(owner.cls, "_fields", ()):
        return cells.as_record(owner).items[owner.cls._fields.index(name)]
    if isinstance(owner, Const):
        return _of_constant(owner, name)
    if owner.cls in (slice, range) and name in ("start", "stop", "step"):
        return owner.items[("start", "stop", "step").index(name)]
    if name in ("maxlen", "default_factory") and isinstance(owner, Ref) and isinstance(owner.kind, ListKind):
        return Const(owner.kind.option)
    return _of_class(owner, name)


def _is_instance(value: Any) -> bool:
    return isinstance(value, enum.Enum) or (objects.is_plain(type(value)) and value is not MISSING)


def _of_parents(parts: Sequence[Value], name: str) -> Value:
    start, instance = parts
    if isinstance(instance, Const) and isinstance(instance.value, type) and issubclass(instance.value, start.value):
        return _bound(class_attribute(instance.value, name, start.value), NONE, instance.value)
    return _bound(class_attribute(instance.cls, name, start.value), instance)


def _of_type(cls: Any, name: str) -> Value:
    if isinstance(cls, enum.EnumType) and name in (*cls.__members__, "__members__"):
        return Const(cls._member_map_ if name == "__members__" else cls[name])
    above, own = class_attribute(type(cls), name), class_attribute(cls, name)
    if hasattr(above.cls, "__set__") and not isinstance(above.value, property):  # Such as its name.
        return Const(getattr(cls, name, MISSING))
    return _bound(above, Const(cls)) if is_unset(own) or above.cls is property else _bound(own, NONE, cls)


def _of_instance(owner: Value, name: str) -> Value:
    own, fallback = method_of(owner, "__getattribute__"), method_of(owner, "__getattr__")
    # An attribute that `__getattr__` itself reads is as a rule set. If not, it would ask itself without end.
    is_asking = fallback and any(frame.function is fallback and frame.first_argument is owner for frame in walk.frames)

    def find() -> Value:
        found = call(own, owner, Const(name)) if own else _get_plainly(owner, name)
        return where_set(found, f"the attribute {name}") if is_asking else found

    return _or_else(find, partial(call, fallback, owner, Const(name))) if fallback else find()


rule(object.__getattribute__)(lambda owner, name: required(_get_plainly(owner, name.value), name.value, AttributeError))


def _get_plainly(owner: Value, name: str) -> Value:
    if name == "__dict__":
        return Record((owner,), _Vars)
    declared = UNSET if objects.is_slot(owner.cls, name) else class_attribute(owner.cls, name)
    if hasattr(declared.cls, "__set__") and hasattr(declared.cls, "__get__"):
        return _bound(declared, owner)
    found = own_field(owner, Const(name))
    return found if is_unset(declared) else each(found, lambda one: _bound(declared, owner) if is_unset(one) else one)


def _of_constant(owner: Const, name: str) -> Value:
    value = owner.value
    if isinstance(value, ModuleType) and is_fixed(value.__name__):
        return Const(getattr(value, name, MISSING))
    if isinstance(value, ModuleType | FunctionType):
        return outside((id(vars(value)), name), lambda: getattr(value, name, MISSING))
    declared = class_attribute(owner.cls, name)
    is_method = callable(getattr(declared, "value", None)) and hasattr(declared.cls, "__get__")
    if is_method or (isinstance(value, tuple) and not is_unset(declared) and not objects.is_slot(owner.cls, name)):
        return _bound(declared, owner)
    if objects.is_immutable(value) or objects.is_frame(value) or type(value) in CONSTANT_DATA:
        if type(value) is np.ndarray and name in ("flat", "ctypes", "data", "flags"):  # They are ways to write to it.
            return _of_class(owner, name)
        return Const(getattr(value, name, MISSING), owner.sources)
    return Const(getattr(value, name, MISSING)) if isinstance(value, tuple) else refuse_use(owner)


def _of_class(owner: Value, name: str) -> Value:
    """Of an array, a number, a container or a generator."""
    declared = class_attribute(class_of(owner) if owner.cls is GeneratorType else owner.cls, name)
    found = getattr(declared, "value", None)
    if found is MISSING and issubclass(owner.cls, StandIn):
        unsupported(f"{name} of {'an array of texts or objects' if owner.cls is ObjectArray else 'a __dict__'}")
    if issubclass(owner.cls, np.generic) and found is not MISSING and found not in RULES and found not in WRITTEN:
        declared = Const(found := vars(np.ndarray).get(name, found))  # NumPy's numbers have the methods of its arrays.
    return call(found, owner) if inspect.isgetsetdescriptor(found) else _bound(declared, owner)


def _bound(declared: Value, owner: Value, cls: Any = None) -> Value:
    """What `declared.__get__` gives. With `cls`, it is looked up on that class, and the owner is None."""
    found: Any = declared.value if isinstance(declared, Const) else None
    if isinstance(found, staticmethod):
        return Const(found.__func__)
    if isinstance(found, classmethod):
        return Record((Const(found.__func__), Const(cls or owner.cls)), MethodType)
    if not hasattr(declared.cls, "__get__") or isinstance(found, BuiltinFunctionType):
        return declared
    is_known = isinstance(found, DynamicClassAttribute | cached_property)
    if not is_known and (getter := method_of(declared, "__get__")):
        return call(getter, declared, owner, Const(cls or owner.cls))
    if cls:
        return Const(found.__get__(None, cls))
    if isinstance(found, property | DynamicClassAttribute):
        return call(found.fget, owner)
    if isinstance(found, cached_property):
        value = call(found.func, owner)
        set_own_field(owner, Const(found.attrname), value)
        return value
    return Record((declared, owner), MethodType) if callable(found) else refuse_use(declared)


# Setting and deleting


@rule(setattr, splits=2)
def _setattr(owner: Value, name: Value, value: Value) -> Value:
    if owner.cls is Foreign:
        refuse_use(owner)
    return _with_name(name, lambda token: call(method_of(owner, "__setattr__") or _set_plainly, owner, token, value))


@rule(object.__setattr__, splits=2)
@primitive(splits=2)
def _set_plainly(owner: Value, name: Value, value: Value) -> Value:
    declared = class_attribute(owner.cls, name.value)
    if declared.cls is property:
        return call(declared.value.fset, owner, value) if declared.value.fset else unsupported("an exception")
    if hasattr(declared.cls, "__set__") and not objects.is_slot(owner.cls, name.value):
        return call(method_of(declared, "__set__") or refuse_use(owner), declared, owner, value)
    return set_own_field(owner, name, value)


@rule(delattr)
def _delattr(owner: Value, name: Value) -> Value:
    is_managed = hasattr(class_attribute(owner.cls, name.value).cls, "__delete__")
    if method_of(owner, "__delattr__") or (is_managed and not objects.is_slot(owner.cls, name.value)):
        unsupported(f"a {owner.cls.__name__}'s own way of deleting attributes")
    required(own_field(owner, name), f"the attribute {name.value}", AttributeError)
    return set_own_field(owner, name, UNSET)
