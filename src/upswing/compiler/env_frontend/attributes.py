"""Reading and setting attributes, in Python's own order: a property, the instance's, the class's, `__getattr__`."""

import enum
import inspect
from collections.abc import Callable, Hashable, MappingView, Sequence
from functools import cached_property, partial
from types import BuiltinFunctionType, DynamicClassAttribute, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from upswing.compiler.env_frontend import cells, effects, frames, objects
from upswing.compiler.env_frontend.exceptions import catching, is_caught, throw
from upswing.compiler.env_frontend.flow import each, without
from upswing.compiler.env_frontend.ir import code, unsupported
from upswing.compiler.env_frontend.kinds import MISSING, TEXT, ConstantKind, ListKind, NumberKind, ObjectKind, TableKind
from upswing.compiler.env_frontend.object_arrays import ObjectArray, StandIn, Store, holds_objects
from upswing.compiler.env_frontend.rules import RULES, WRITTEN, call, is_unknown_text, primitive, rule, tuple_of
from upswing.compiler.env_frontend.texts import as_token
from upswing.compiler.env_frontend.values import (
    DTYPES,
    NONE,
    UNSET,
    Const,
    Foreign,
    Generator,
    Record,
    Ref,
    Union,
    Value,
    integer,
    to_payload,
)
from upswing.compiler.env_frontend.walk import walk

FIXED = "builtins", "math", "numpy", "operator", "collections", "itertools", "upswing"  # Modules that nobody changes.
CONSTANT_DATA = *objects.CONTAINERS, tuple, slice, np.ndarray, np.finfo, np.iinfo


class Super:
    """The class of a `Record` with a class and an instance: what `super()` gives."""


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
    reason = f"{what}, which is not set"
    if not (isinstance(value, Union) and any(map(_is_unset_kind, value.kinds))):
        return throw(error, reason) if is_unset(value) else value
    return (
        each(value, lambda one: required(one, what, error))
        if is_caught(error)
        else without(value, _is_unset_kind, reason)
    )


def _is_unset_kind(kind: Any) -> bool:
    return isinstance(kind, ConstantKind) and kind.value is MISSING


def class_of(value: Value) -> type:
    """As the user's code sees it."""
    if isinstance(value, Generator) and value.is_view:
        return MappingView
    if value.cls is ObjectArray:
        return np.ndarray
    return str if is_unknown_text(value) else value.value.cls if value.cls is Foreign else value.cls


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


def as_object_array(value: Value) -> Value:
    """A constant array of texts or objects, ready to be read at run time. Anything else stays as it is."""
    if not (isinstance(value, Const) and holds_objects(value.value) and value.value.ndim):
        return value
    array = value.value
    code.guard(bool(value.sources) or array.nbytes <= objects.SMALL_BYTES, "a large shared array of texts or objects")
    known = ("objects", array.dtype, array.shape, array.tobytes())  # Each walk may make the array anew.
    store, places = walk.inference.at(
        known, lambda: (Store(list(array.flat)), np.arange(array.size).reshape(array.shape))
    )
    return Record((Const(store, value.sources), Const(places), Const(array.dtype)), ObjectArray)


def sizes(numbers: Any) -> Value:
    return tuple_of([integer(number) for number in numbers])


# What a class has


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
        _set_own(owner, Const(found.attrname), value)
        return value
    return Record((declared, owner), MethodType) if callable(found) else refuse_use(declared)


# What an instance has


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
def _set_own(owner: Value, name: Value, value: Value) -> Value:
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
        _set_own(self._owner, name, value)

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
    if not is_unset(declared := class_attribute(cls, name)):
        return _bound(declared, NONE, cls)
    declared = class_attribute(type(cls), name)
    is_in_c = inspect.isdatadescriptor(getattr(declared, "value", None)) and declared.cls is not property
    return Const(getattr(cls, name, MISSING)) if is_in_c else _bound(declared, Const(cls))


def _of_instance(owner: Value, name: str) -> Value:
    own, fallback = method_of(owner, "__getattribute__"), method_of(owner, "__getattr__")
    find = partial(call, own, owner, Const(name)) if own else partial(_get_plainly, owner, name)
    if not fallback:
        return find()
    if any(frame.function is fallback and frame.first_argument is owner for frame in walk.frames):
        find = partial(_where_set, find, name)  # Or it would seem to ask itself for its own attributes without end.
    return _or_else(find, partial(call, fallback, owner, Const(name)))


def _where_set(find: Callable[[], Value], name: str) -> Value:
    found = find()
    return (
        without(found, _is_unset_kind, f"the attribute {name}, which is not set") if isinstance(found, Union) else found
    )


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
    declared = class_attribute(owner.cls, name)
    found = getattr(declared, "value", None)
    if found is MISSING and issubclass(owner.cls, StandIn):
        unsupported(f"{name} of {'an array of texts or objects' if owner.cls is ObjectArray else 'a __dict__'}")
    if issubclass(owner.cls, np.generic) and found is not MISSING and found not in RULES and found not in WRITTEN:
        declared = Const(found := vars(np.ndarray).get(name, found))  # NumPy's numbers have the methods of its arrays.
    return call(found, owner) if inspect.isgetsetdescriptor(found) else _bound(declared, owner)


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
    return _set_own(owner, name, value)


@rule(delattr)
def _delattr(owner: Value, name: Value) -> Value:
    is_managed = hasattr(class_attribute(owner.cls, name.value).cls, "__delete__")
    if method_of(owner, "__delattr__") or (is_managed and not objects.is_slot(owner.cls, name.value)):
        unsupported(f"a {owner.cls.__name__}'s own way of deleting attributes")
    required(own_field(owner, name), f"the attribute {name.value}", AttributeError)
    return _set_own(owner, name, UNSET)
