"""Python's built-in functions."""

import dataclasses
import enum
import itertools
import operator
import typing
from abc import ABCMeta
from collections.abc import Iterator, MappingView
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.containers import is_sequence, iterator, length, sealed
from upswing.compiler.env_frontend.data.dicts import in_any_order
from upswing.compiler.env_frontend.data.scalars import as_index, converted, number_from
from upswing.compiler.env_frontend.emit.ir import code, unsupported
from upswing.compiler.env_frontend.emit.rules import call, constant, is_unknown_text, primitive, rule, written_as
from upswing.compiler.env_frontend.emit.values import (
    DTYPES,
    NONE,
    Closure,
    Const,
    Foreign,
    Generator,
    Number,
    Record,
    Value,
    integer,
    is_none,
)
from upswing.compiler.env_frontend.language import effects
from upswing.compiler.env_frontend.language.attributes import Super
from upswing.compiler.env_frontend.language.fields import class_of, is_stand_in, method_of, refuse_use
from upswing.compiler.env_frontend.library.strings import parsed

NOTHING: Any = dataclasses.MISSING  # A default that no user passes.
MOST_SPREAD = 8  # The longest array whose entries are taken one by one, so that their number stays known.

# Classes


@rule(isinstance)
def _isinstance(value: Value, classes: Value) -> Value:
    given = constant(classes)
    for cls in given if isinstance(given, tuple) else typing.get_args(given) or [given]:
        test = getattr(type(cls), "__instancecheck__", None)
        if isinstance(cls, type) and test not in (type.__instancecheck__, ABCMeta.__instancecheck__):
            unsupported(f"the test for a {cls.__name__}, which looks at more than the class")
    return Const(issubclass(_type(value).value, given))


@rule(type)
def _type(value: Value) -> Value:
    cls = class_of(value)
    code.guard(not is_stand_in(cls), "asking for the class of this")
    return Const(cls)


rule(callable)(lambda value: Const(isinstance(value, Closure) or "__call__" in dir(class_of(value))))
rule(super)(lambda cls, instance: Record((cls, instance), Super))
rule(typing.cast, splits=0)(lambda _, value: value)

# Numbers


def _convert(cls: type, value: Value, *base: Value) -> Value:
    if cls is int and is_unknown_text(value):
        return call(parsed, value, *base)
    code.guard(not base and not issubclass(value.cls, str), "a text that is no number")
    if method := method_of(value, f"__{cls.__name__}__"):
        return call(method, value)
    return Number(converted(number_from(value), DTYPES[cls]), cls)


@rule(operator.index)
def _index(value: Value) -> Value:
    return call(method, value) if (method := method_of(value, "__index__")) else integer(as_index(value))


rule(int)(partial(_convert, int))
rule(float)(partial(_convert, float))
for _part in (int.real, int.numerator, float.real):
    written_as(_part)(lambda number: +number)

# Going over things


@rule(range)
def _range(*bounds: Value) -> Value:
    given = [integer(as_index(bound)) for bound in bounds]
    return Record((Const(0), *given, Const(1)) if len(given) == 1 else (*given, Const(1))[:3], range)


rule(slice, splits=0)(lambda *parts: Record((NONE, *parts, NONE) if len(parts) == 1 else (*parts, NONE)[:3], slice))


@primitive()
def _is_indexable(value: Value) -> Value:
    return Const(is_sequence(value) or value.cls is np.ndarray)


@primitive()
def _spread_if_short(value: Value) -> Value:
    size = length(value) if value.cls is np.ndarray else None
    if isinstance(size, int) and size <= MOST_SPREAD:
        return Record(tuple(call(operator.getitem, value, Const(k)) for k in range(size)))
    return value


@primitive()
def _listed_early(items: Value, other: Value, most: Value) -> Value:
    """The first items of an iterator that Python takes by turns with those of `other`."""
    is_entangled = isinstance(other, Generator) and isinstance(items, Generator) and items.can_resume
    code.guard(not is_entangled, "an iterator that is used alongside another")
    with effects.banned("a generator that is used alongside another"):
        return call(list, items if is_none(most) else call(itertools.islice, items, most))


def indexable(items: Any) -> Any:
    return items if _is_indexable(items) else list(items)


@written_as(list, list.copy)
def _list(items: Any = ()) -> Any:
    return [item for item in _spread_if_short(items)]  # noqa: C416


written_as(tuple)(lambda items=(): items if type(items) is tuple else sealed(list(items)))


_is_known = primitive()(lambda value: refuse_use(value) if value.cls is Foreign else Const(True))
_has_own = primitive()(lambda value, name: Const(bool(method_of(value, name.value))))
written_as(iter)(lambda items: items.__iter__() if _has_own(items, "__iter__") else iterator(items))


@written_as(next)
def _next(items: Any, default: Any = NOTHING) -> Any:
    if _has_own(items, "__next__"):
        try:
            return items.__next__()
        except StopIteration:
            items = iter(())
    assert isinstance(items, Iterator) and _is_known(items)
    for item in items:
        return item
    if default is NOTHING:
        raise StopIteration
    return default


@written_as(enumerate)
def _enumerate(iterable: Any, start: int = 0) -> Iterator[Any]:
    start = operator.index(start)
    for item in iterable:
        yield start, item
        start += 1


@written_as(zip)
def _zip(first: Any, *others: Any, strict: bool = False) -> Iterator[Any]:
    """Only the first is gone over as the loop goes."""
    most, k = len(first) if _is_indexable(first) and not strict else None, 0
    others = sealed([other if _is_indexable(other) else _listed_early(other, first, most) for other in others])
    for item in first:
        for other in others:
            if k >= len(other):
                assert not strict
                return
        yield item, *[other[k] for other in others]
        k += 1
    assert not strict or all(len(other) == k for other in others)


@written_as(reversed)
def _reversed(items: Any) -> Iterator[Any]:
    if issubclass(type(items), dict | MappingView | enum.EnumType):
        yield from list(items)[::-1]
    elif _has_own(items, "__reversed__"):
        yield from items.__reversed__()
    elif isinstance(items, tuple | str):
        yield from items[::-1]
    else:
        yield from (items[k] for k in range(len(items) - 1, -1, -1))


written_as(map)(lambda function, *lists: (function(*items) for items in zip(*lists, strict=False)))
written_as(filter)(lambda keeps, items: (item for item in items if (item if keeps is None else keeps(item))))


@written_as(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    for item in in_any_order(items):
        start = start + item
    return start


@written_as(any)
def _any(items: Any) -> bool:
    for item in in_any_order(items):  # noqa: SIM110
        if item:
            return True
    return False


written_as(all)(lambda items: not any(not item for item in in_any_order(items)))


def _extreme(beats: Any, given: Any, key: Any, default: Any) -> Any:
    items = given if len(given) > 1 else indexable(in_any_order(given[0]) if key is None else given[0])
    if len(items) == 0:
        if default is NOTHING:
            raise ValueError
        return default
    best = items[0]
    score = best if key is None else key(best)
    for item in items[1:] if isinstance(items, tuple) else (items[k] for k in range(1, len(items))):
        if key is None:
            best = item if beats(item, best) else best
        elif beats(own := key(item), score):
            best, score = item, own
    return best


written_as(min)(lambda *given, key=None, default=NOTHING: _extreme(operator.lt, given, key, default))
written_as(max)(lambda *given, key=None, default=NOTHING: _extreme(operator.gt, given, key, default))


@written_as(sorted)
def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    made = list(in_any_order(items) if key is None else items)
    made.sort(key=key, reverse=reverse)
    return made
