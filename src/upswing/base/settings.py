"""Fields of the frozen configs: each has a default, one line of help and the range that it accepts."""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from upswing.base.errors import ConfigError

T = TypeVar("T")

_remembered = typing.cast(Callable[[T], T], functools.cache)  # mypy does not take a class for hashable.

BOUNDS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
NOUNS = {int: "a whole number", float: "a number", bool: "True or False", str: "text", type(None): "None"}


def option(default: T, help: str, *, also: str | None = None, **bounds: float) -> T:
    """A dataclass field. `bounds` are any of `above`, `at_least`, `below` and `at_most`.

    Where a method has a word of its own for something that other tools have too, their word is `also` its name.
    """
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds, "also": also})


def one_of(**given: T | None) -> T | None:
    """The value of an argument that has several names."""
    values = {name: value for name, value in given.items() if value is not None}
    if len(values) > 1:
        raise ConfigError(f"{' and '.join(values)} are two names for one thing. Give one.")
    return next(iter(values.values()), None)


def validate(config: Any, prefix: str | None = None) -> None:
    """Check each field that `option` made against its annotation and bounds. Call it from `__post_init__`.

    Lists become tuples and NumPy numbers become Python's, so that a config is hashable and fits in JSON. Messages put
    `prefix`, by default the class's name, before the field's.
    """
    prefix = f"{type(config).__name__}." if prefix is None else prefix
    for name, (kind, field) in declared(type(config)).items():
        value = checked(prefix + name, getattr(config, name), kind, **field.metadata.get("bounds", {}))
        object.__setattr__(config, name, value)


@_remembered
def declared(config: type) -> dict[str, tuple[Any, dataclasses.Field[Any]]]:
    """The type and the declaration of each option. A subclass that only changes a default keeps its base's."""
    options = {}
    for owner in reversed(config.__mro__):
        for name in inspect.get_annotations(owner):
            if "help" in getattr(field := vars(owner).get("__dataclass_fields__", {}).get(name), "metadata", ()):
                options[name] = hint(owner, name, include_extras=False), field
    return {
        field.name: options[field.name] for field in dataclasses.fields(config) if field.init and field.name in options
    }


def hint(config: type, name: str, *, include_extras: bool = True) -> Any:
    """One field's annotation, resolved alone, since another's may name what is imported only for type checkers."""
    owner = next(owner for owner in config.__mro__ if name in inspect.get_annotations(owner))
    annotations = {name: inspect.get_annotations(owner)[name]}
    alone = type(name, (), {"__annotations__": annotations, "__module__": owner.__module__})
    try:
        return typing.get_type_hints(alone, include_extras=include_extras)[name]
    except NameError:
        return object


def from_keywords(kind: type[T], keywords: Mapping[str, Any], taker: str) -> T:
    """The config of a function's `**keywords`. An unknown one is named, with the nearest."""
    for name in keywords.keys() - declared(kind).keys():
        close = difflib.get_close_matches(name, declared(kind), n=1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        raise TypeError(f"{taker} got an unexpected keyword argument {name!r}.{advice}")
    return kind(**keywords)


def keywords_of(kind: type) -> Callable[[T], T]:
    """Show a config's options in place of a function's `**keywords`, to `help` and to editors."""

    def decorate(function: Any) -> Any:
        *named, _ = (signature := inspect.signature(function)).parameters.values()
        function.__signature__ = signature.replace(parameters=[*named, *inspect.signature(kind).parameters.values()])
        return function

    return decorate


def checked(name: str, value: Any, kind: Any, **bounds: float) -> Any:
    """`value` as the type `kind`, or an error that names the option."""
    if kind is str and isinstance(value, str):  # Each text of a data file comes through here.
        return value
    try:
        converted = _convert(value, kind)
    except TypeError:
        raise ConfigError(f"{name} must be {_describe(kind)}, not {value!r}.") from None
    for number in converted if isinstance(converted, tuple) else (converted,):
        if isinstance(number, float) and not math.isfinite(number):
            raise ConfigError(f"{name} must be finite, not {value!r}.")
        if isinstance(number, int | float) and not all(BOUNDS[b](number, at) for b, at in bounds.items()):
            wanted = " and ".join(f"{bound.replace('_', ' ')} {at:,}" for bound, at in bounds.items())
            raise ConfigError(f"{name} must be {wanted}, not {value!r}.")
    return converted


def from_json(kind: type[T], saved: Mapping[str, Any]) -> T:
    """Rebuild a config from `dataclasses.asdict`. Fields added since it was saved take their defaults."""
    unknown = saved.keys() - {field.name for field in dataclasses.fields(typing.cast(Any, kind))}
    if unknown:
        raise ConfigError(f"{kind.__name__} has no option {min(unknown)!r}. A newer Upswing may have saved it.")
    return kind(**saved)


def _convert(value: Any, kind: Any) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for member in members:
            try:
                return _convert(value, member)
            except TypeError:
                continue
    elif origin is Literal:
        if isinstance(value, str) and value in members:
            return value
    elif origin is tuple:
        if isinstance(value, tuple | list):
            items = members[:1] * len(value) if members[-1] is ... else members
            if len(items) == len(value):
                return tuple(map(_convert, value, items))
    elif origin is Callable:
        if callable(value):
            return value
    elif kind in (int, float):
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number = float(value)
            if kind is float or number.is_integer():
                return kind(value)
    elif kind is Any or isinstance(value, origin or kind):
        return value
    raise TypeError


def _describe(kind: Any) -> str:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, members))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, members))
    if origin is tuple:
        return f"a tuple, each entry {_describe(members[0])}"
    if origin is Callable:
        return "a callable"
    name = (origin or kind).__name__
    return NOUNS.get(kind) or f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"
