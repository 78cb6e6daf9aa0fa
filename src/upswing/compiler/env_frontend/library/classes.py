"""Making objects, and the methods that dataclasses and named tuples are given, which have no source."""

import copy
import dataclasses
import enum
import functools
import inspect
import operator
import typing
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.containers import spread
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.flow import each
from upswing.compiler.env_frontend.emit.ir import code, unsupported
from upswing.compiler.env_frontend.emit.rules import call, family, primitive, rule, tuple_of, written_as
from upswing.compiler.env_frontend.emit.values import NONE, Const, Record, Ref, Value
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.language import effects
from upswing.compiler.env_frontend.language.callees import Callee
from upswing.compiler.env_frontend.language.fields import class_attribute, write_field
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import CELL, MISSING, ConstantKind, ObjectKind
from upswing.compiler.env_frontend.state.object_arrays import StandIn

GENERATED = "__create_fn__.<locals>"  # Where the code of a dataclass's methods says that it is defined.
COMPARISONS = "__eq__", "__lt__", "__le__", "__gt__", "__ge__"

# Making objects


@rule(type.__call__, splits=1)
def _construct(given: Value, /, *arguments: Value, **keywords: Value) -> Value:
    cls = given.value
    if issubclass(cls, StandIn):
        return Record(arguments, cls)
    if typing.is_typeddict(cls):
        return call(dict, *arguments, **keywords)
    new, init = (class_attribute(cls, name).value for name in ("__new__", "__init__"))
    if "_fields" in vars(_owner_of(new, cls)):
        bound = inspect.signature(cls.__new__).bind(cls, *arguments, **keywords).arguments
        return tuple_of([bound.get(name) or Const(cls._field_defaults[name]) for name in cls._fields], cls)
    code.guard(
        not isinstance(new, staticmethod) or Callee(cls.__new__).is_worth_reading, f"making a {Callee(cls).name}"
    )
    made = call(cls.__new__, given, *arguments, **keywords) if isinstance(new, staticmethod) else _new(given)
    if cls is SimpleNamespace and not arguments:
        for name, value in keywords.items():
            write_field(made, name, value)
    elif issubclass(made.cls, cls) and (isinstance(init, FunctionType) or not isinstance(new, staticmethod)):
        call(init, made, *arguments, **keywords)
    return made


@rule(object.__new__)
def _new(given: Value) -> Ref:
    cls = given.value
    if not objects.is_plain(cls) or inspect.isabstract(cls) or hasattr(cls, "__del__"):
        unsupported(f"making a {Callee(cls).name}")
    kind = walk.inference.at(walk.site(cls), lambda: ObjectKind(walk.inference, cls)).find()
    kind.note_made()
    address = cells.allocate(CELL * len(kind.fields) + 8, len(kind.fields))
    code.store(address + CELL * len(kind.fields), kind.layout())
    for k in range(len(kind.fields)):
        code.store(address + CELL * k, walk.inference.tag(ConstantKind(MISSING)))
    effects.note_made(made := Ref(kind, address))
    return made


def _owner_of(declared: Any, cls: type) -> Any:
    return next(base for base in cls.__mro__ if any(each is declared for each in vars(base).values()))


rule(object.__init__)(lambda _: NONE)
rule(tuple.__new__)(lambda cls, items: tuple_of(spread(items), cls.value))


@written_as(enum.EnumType.__call__)
def _member_with(cls: Any, value: Any) -> Any:
    for member in cls:
        if member is value or member.value == value:
            return member
    assert not issubclass(cls, enum.Flag) and cls._missing_.__func__ is vars(enum.Enum)["_missing_"].__func__
    raise ValueError(value)


# Dataclasses and named tuples


@family(f"{GENERATED}.__init__")
def _fill_dataclass(function: Any, made: Value, /, *arguments: Value, **keywords: Value) -> Value:
    cls = _owner_of(function, made.cls)
    signature = inspect.signature(function)
    given = dict(list(signature.bind(made, *arguments, **keywords).arguments.items())[1:])
    set_field = object.__setattr__ if cls.__dataclass_params__.frozen else setattr
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for name, field in fields.items():
        if name not in given and field.default_factory is not dataclasses.MISSING:
            given[name] = call(field.default_factory)
        elif (
            name not in given
            and field.default is not dataclasses.MISSING
            and (field.init or objects.is_slot(cls, name))
        ):
            given[name] = Const(field.default)
        if name in given:
            call(set_field, made, Const(name), given[name])
    if hasattr(cls, "__post_init__"):
        passed_on = [each for each in signature.parameters.values() if each.name not in fields][1:]
        hook = call(getattr, made, Const("__post_init__"))
        walk.call(hook, [given.get(each.name) or Const(each.default) for each in passed_on], {})
    return NONE


@family(*(f"{GENERATED}.{name}" for name in COMPARISONS))
def _compare_dataclasses(function: Any, a: Value, b: Value) -> Value:
    names = [Const(field.name) for field in dataclasses.fields(_owner_of(function, a.cls)) if field.compare]

    def compare(other: Value) -> Value:
        if other.cls is not a.cls:
            return Const(NotImplemented)
        sides = (Record(tuple(call(getattr, side, name) for name in names)) for side in (a, other))
        return call(getattr(operator, function.__name__), *sides)

    return each(b, compare)


@family(f"{GENERATED}.__setattr__")
def _set_frozen(function: Any, owner: Value, name: Value, value: Value) -> Value:
    cls = _owner_of(function, owner.cls)
    code.guard(owner.cls is not cls and name.value not in cls.__dataclass_fields__, "changing a frozen dataclass")
    return call(object.__setattr__, owner, name, value)


@primitive()
def _field_names(original: Value, *, given_only: Value = Const(False)) -> Value:  # noqa: B008
    return Const(tuple(field.name for field in dataclasses.fields(original.cls) if field.init or not given_only.value))


def _fields_of(original: Any, **which: bool) -> dict[str, Any]:
    return {name: getattr(original, name) for name in _field_names(original, **which)}


written_as(dataclasses.replace)(lambda old, /, **changes: type(old)(**_fields_of(old, given_only=True) | changes))
written_as(dataclasses.asdict)(lambda original: _flat(_fields_of(original)))
written_as(dataclasses.astuple)(lambda original: tuple(_flat(_fields_of(original)).values()))
_fields = functools.cache(dataclasses.fields)  # Each walk must meet the same tuple.
rule(dataclasses.fields)(lambda value: Const(_fields(value.value if issubclass(value.cls, type) else value.cls)))
rule(dataclasses.is_dataclass)(lambda value: Const(dataclasses.is_dataclass(getattr(value, "value", value.cls))))


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    assert all(
        value is None or isinstance(value, int | float | str | np.generic | np.ndarray) for value in fields.values()
    )
    return {name: copy.copy(value) for name, value in fields.items()}


def _as_dict(record: Any) -> dict[str, Any]:
    return dict(zip(record._fields, record, strict=True))


def _replace(record: Any, /, **changes: Any) -> Any:
    return record._make((_as_dict(record) | changes).values())


def _make(cls: Any, items: Any) -> Any:
    made = tuple.__new__(cls, items)
    assert len(made) == len(cls._fields)
    return made


for _method in (_as_dict, _replace, _make):
    family(f"namedtuple.<locals>.{_method.__name__.replace('as_', 'as')}")(
        lambda _, *arguments, method=_method, **keywords: call(method, *arguments, **keywords)
    )
