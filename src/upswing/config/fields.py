"""Fields of the frozen configs: each has a default, one line of help and the range that it accepts."""

import dataclasses
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from upswing.base.errors import ConfigError

T = TypeVar("T")

BOUNDS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
NOUNS = {int: "a whole number", float: "a number", bool: "True or False", str: "text", type(None): "None"}


def option(default: T, help: str, **bounds: float) -> T:
    """A dataclass field. `bounds` are any of `above`, `at_least`, `below` and `at_most`."""
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds})


def validate(config: Any) -> None:
    """Check every field against its annotation and bounds. Call it from `__post_init__`.

    Lists become tuples and NumPy numbers become Python's, so that a config is hashable and fits in JSON.
    """
    hints = typing.get_type_hints(type(config))
    for field in dataclasses.fields(config):
        name = f"{type(config).__name__}.{field.name}"
        value = checked(name, getattr(config, field.name), hints[field.name], **field.metadata.get("bounds", {}))
        object.__setattr__(config, field.name, value)


def checked(name: str, value: Any, kind: Any, **bounds: float) -> Any:
    """`value` as the type `kind`, or an error that names the option."""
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
    elif isinstance(value, origin or kind):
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
    return NOUNS.get(kind) or f"a {(origin or kind).__name__}"
