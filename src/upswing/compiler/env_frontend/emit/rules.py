"""What a call of one of Python's or NumPy's own functions means. Syntax counts as calls too: `a[i]` is `getitem`.

A `rule` takes values and writes instructions. A function that is `written_as` another is plain Python, which is
compiled as a user's is, and can be tested as it stands. Either may name a function by its full path, as a text, so that
its module need not be imported.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from upswing.compiler.env_frontend.emit.flow import read
from upswing.compiler.env_frontend.emit.values import Const, Foreign, Literal, Record, Value, is_tuple
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import SHARED, TEXT, Marker, Text

Function = TypeVar("Function", bound=Callable[..., Any])
RULES: dict[Any, tuple[Callable[..., Value], int | None]] = {}
WRITTEN: dict[Any, Callable[..., Any]] = {}
FAMILIES: dict[type | str, Callable[..., Value]] = {}


def rule(*functions: Any, splits: int | None = None) -> Callable[[Function], Function]:
    """The first `splits` arguments, by default all, are no `Union`: the rule is applied to each kind of those."""

    def register(apply: Function) -> Function:
        RULES.update(dict.fromkeys(functions, (apply, splits)))
        return apply

    return register


def written_as(*functions: Any) -> Callable[[Function], Function]:
    def register(plain: Function) -> Function:
        WRITTEN.update(dict.fromkeys(functions, plain))
        return plain

    return register


def family(*origins: type | str) -> Callable[[Function], Function]:
    """A rule for all callables of one class, or whose code has one qualified name. It takes the callable first."""

    def register(apply: Function) -> Function:
        FAMILIES.update(dict.fromkeys(origins, apply))
        return apply

    return register


def primitive(splits: int | None = None) -> Callable[[Callable[..., Value]], Any]:
    """A rule that only the functions written here call."""

    def register(apply: Callable[..., Value]) -> Any:
        return rule(apply, splits=splits)(apply)

    return register


def by_kind(plain: Callable[..., Any]) -> Any:
    """For plain Python that asks what its first argument is: it is compiled for each kind of that by itself."""
    return primitive(splits=1)(lambda *arguments, **keywords: call(plain, *arguments, **keywords))


def call(function: Any, /, *arguments: Value, **keywords: Value) -> Value:
    """Compile a call of a Python object."""
    return walk.call(Const(function), arguments, keywords)


class NotConstantError(Exception):
    pass


def constant(value: Value, sources: set[Any] | None = None) -> Any:
    """The Python object that a value is, if it is known now. `sources` gets those of its parts."""
    if isinstance(value, Const) and not isinstance(value.value, Marker | Foreign):
        if value.cls is np.ndarray and value.value.nbytes > objects.SMALL_BYTES:  # It may change unnoticed.
            raise NotConstantError
        (set() if sources is None else sources).update(value.sources)
        return value.value
    if isinstance(value, Record) and (is_tuple(value) or value.cls in (slice, range)):
        return objects.record_from([constant(item, sources) for item in value.items], value.cls)
    if isinstance(value, Literal) and value.cls is dict:
        return {key: constant(item, sources) for key, item in read(value).items()}
    if isinstance(value, Literal):
        return [constant(item, sources) for item in read(value)]
    raise NotConstantError


def tuple_of(items: Sequence[Value], cls: type = tuple) -> Value:
    if all(isinstance(item, Const) and objects.is_immutable(item.value) for item in items):
        return Const(objects.record_from([item.value for item in items], cls), SHARED)
    return Record(tuple(items), cls)


def is_unknown_text(value: Value) -> bool:
    return value.cls is Text or (isinstance(value, Const) and value.value is TEXT)
