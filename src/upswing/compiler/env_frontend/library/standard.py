"""The parts of Python's library that envs use: `itertools`, `functools`, `operator`, `statistics` and settings."""

import functools
import itertools
import logging
import math
import operator
import os
import statistics
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium

from upswing.compiler.env_frontend.data.containers import sealed
from upswing.compiler.env_frontend.emit.flow import each
from upswing.compiler.env_frontend.emit.ir import unsupported
from upswing.compiler.env_frontend.emit.rules import call, family, rule, written_as
from upswing.compiler.env_frontend.emit.values import NONE, Array, Const, Number, Record, Value, is_tuple
from upswing.compiler.env_frontend.language import effects
from upswing.compiler.env_frontend.language.fields import outside, refuse_use
from upswing.compiler.env_frontend.library.builtins import NOTHING, indexable
from upswing.compiler.env_frontend.state.kinds import SHARED

# itertools


@written_as(itertools.product)
def _product(*factors: Any, repeat: int = 1) -> Iterator[Any]:
    if not (factors := sealed([indexable(factor) for factor in factors]) * repeat):
        yield ()
        return
    for item in factors[0]:
        for rest in itertools.product(*factors[1:]):
            yield item, *rest


def _choices(items: Any, size: int, may_follow: Any, places: tuple[int, ...] = ()) -> Iterator[Any]:
    """Each tuple of `size` items whose places `may_follow` one another."""
    if len(places) == size:
        yield sealed([items[place] for place in places])
        return
    for place in range(len(items)):
        if not places or may_follow(places, place):
            yield from _choices(items, size, may_follow, (*places, place))


@written_as(itertools.combinations)
def _combinations(iterable: Any, r: int) -> Iterator[Any]:
    return _choices(list(iterable), r, lambda places, place: place > places[-1])


@written_as(itertools.combinations_with_replacement)
def _combinations_with_replacement(iterable: Any, r: int) -> Iterator[Any]:
    return _choices(list(iterable), r, lambda places, place: place >= places[-1])


@written_as(itertools.permutations)
def _permutations(iterable: Any, r: Any = None) -> Iterator[Any]:
    items = list(iterable)
    return _choices(items, len(items) if r is None else r, lambda places, place: place not in places)


@written_as(itertools.islice)
def _islice(items: Any, *bounds: Any) -> Iterator[Any]:
    piece = slice(*bounds)
    start, step = piece.start or 0, 1 if piece.step is None else piece.step
    assert start >= 0 and step > 0 and (piece.stop is None or piece.stop >= start)
    if piece.stop == 0:
        return
    for place, item in enumerate(items):
        if place >= start and (place - start) % step == 0:
            yield item
        if place + 1 == piece.stop:
            return


@written_as(itertools.accumulate)
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    if (total := initial) is not None:
        yield total
    for item in iterable:
        total = item if total is None else total + item if func is None else func(total, item)
        yield total


@written_as(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start += step


@written_as(itertools.cycle)
def _cycle(iterable: Any) -> Iterator[Any]:
    items = list(iterable)
    while items:
        yield from items


@written_as(itertools.takewhile)
def _take_while(holds: Any, items: Any) -> Iterator[Any]:
    for item in items:
        if not holds(item):
            return
        yield item


@written_as(itertools.pairwise)
def _pairwise(iterable: Any) -> Iterator[Any]:
    items = indexable(iterable)
    return ((items[k], items[k + 1]) for k in range(len(items) - 1))


@written_as(itertools.zip_longest)
def _zip_longest(*iterables: Any, fillvalue: Any = None) -> Iterator[Any]:
    lists = [indexable(items) for items in iterables]
    for k in range(max(len(items) for items in lists)):
        yield sealed([items[k] if k < len(items) else fillvalue for items in lists])


@written_as(itertools.groupby)
def _group_by(iterable: Any, key: Any = None) -> Iterator[Any]:
    items = list(iterable)
    keys, start = items if key is None else [key(item) for item in items], 0
    for end in range(1, len(items) + 1):
        if end == len(items) or keys[end] != keys[start]:
            yield keys[start], iter(items[start:end])
            start = end


written_as(itertools.repeat)(lambda item, times=None: (item for _ in (_count() if times is None else range(times))))
written_as(itertools.chain)(lambda *lists: itertools.chain.from_iterable(lists))
written_as(itertools.chain.from_iterable)(lambda lists: (item for items in lists for item in items))
written_as(itertools.filterfalse)(lambda holds, items: (item for item in items if not (holds or bool)(item)))
written_as(itertools.starmap)(lambda function, rows: (function(*row) for row in rows))
written_as(itertools.compress)(lambda items, flags: (item for item, flag in zip(items, flags, strict=False) if flag))

# functools


@written_as(functools.reduce)
def _reduce(function: Any, items: Any, total: Any = NOTHING) -> Any:
    for item in items:
        total = item if total is NOTHING else function(total, item)
    assert total is not NOTHING
    return total


@written_as(functools.partial)
def _partial(function: Any, /, *first: Any, **named: Any) -> Any:
    return lambda *more, **others: function(*first, *more, **named | others)


@written_as(functools.partial.__call__)
def _call_partial(partial: Any, /, *more: Any, **others: Any) -> Any:
    return partial.func(*partial.args, *more, **partial.keywords | others)


written_as(functools.wraps)(lambda _: lambda wrapper: wrapper)


@family("singledispatch.<locals>.wrapper")
def _dispatch(function: Any, first: Value, /, *others: Value, **keywords: Value) -> Value:
    def call_for(one: Value) -> Value:
        cls = call(type, one).value
        return call(outside((id(function), cls), lambda: function.dispatch(cls)).value, one, *others, **keywords)

    return each(first, call_for)


@family(type(functools.cache(abs)))
def _call_cached(function: Any, /, *arguments: Value, **keywords: Value) -> Value:
    """It is worked out each time, so it may neither depend on what changes nor give anything to change."""
    with effects.banned(f"{function.__qualname__}, whose results are cached", covers_reading=True):
        return _read_only(call(function.__wrapped__, *arguments, **keywords))


def _read_only(result: Value) -> Value:
    def checked(one: Value) -> Value:
        if isinstance(one, Array):
            return Array(one.dtype, one.shape, one.strides, one.data, one.block, one.sources or SHARED)
        if is_tuple(one):
            return Record(tuple(map(_read_only, one.items)), one.cls)
        is_safe = isinstance(one, Number | Const) or one.cls is tuple or issubclass(one.cls, gymnasium.Space)
        return one if is_safe else unsupported(f"a cached {one.cls.__name__}, which may be changed")

    return each(result, checked)


@family("numba.core.registry.CPUDispatcher")
def _call_numba(function: Any, /, *arguments: Value, **keywords: Value) -> Value:
    with effects.banned("a function that Numba compiles, which has a generator of its own"):
        return call(function.py_func, *arguments, **keywords)


# operator


@written_as(operator.itemgetter)
def _item_getter(*keys: Any) -> Any:
    return lambda whole: whole[keys[0]] if len(keys) == 1 else sealed([whole[key] for key in keys])


@written_as(operator.attrgetter)
def _attribute_getter(*paths: str) -> Any:
    get = _item_getter(*range(len(paths)))
    return lambda owner: get([functools.reduce(getattr, path.split("."), owner) for path in paths])


@family(operator.itemgetter, operator.attrgetter)
def _call_getter(getter: Any, whole: Value) -> Value:
    cls, keys = getter.__reduce__()
    return call(lambda cls, keys, whole: cls(*keys)(whole), Const(cls), Const(keys), whole)


written_as(operator.not_)(lambda value: not value)
written_as(operator.is_not)(lambda a, b: a is not b)

# statistics, to rounding


@written_as(statistics.fmean)
def _float_mean(data: Any) -> float:
    items = indexable(data)
    assert len(items)
    return math.fsum(items) / len(items)


@written_as(statistics.mean)
def _mean(data: Any) -> Any:
    """That of whole numbers is whole if it can be."""
    items = indexable(data)
    assert len(items) and all(type(item) in (int, float, bool) for item in items)
    total = sum(items)
    return total // len(items) if isinstance(total, int) and total % len(items) == 0 else total / len(items)


def _spread(data: Any, freedom_lost: int) -> float:
    items = indexable(data)
    assert len(items) > freedom_lost and all(type(item) in (int, float, bool) for item in items)
    mean = statistics.fmean(items)
    return math.sqrt(math.fsum((item - mean) ** 2 for item in items) / (len(items) - freedom_lost))


written_as(statistics.stdev)(lambda data: _spread(data, 1))
written_as(statistics.pstdev)(lambda data: _spread(data, 0))

# Settings of the process, which are looked at again before each rollout


@rule(os.getenv)
def _get_variable(name: Value, default: Value = NONE) -> Value:
    found = outside(("environment", name.value), lambda: os.getenv(name.value))
    return default if found.value is None else found


@written_as(type(os.environ).__getitem__)
def _variable(variables: Any, name: str) -> str:
    assert variables is os.environ
    if (value := os.getenv(name)) is None:
        raise KeyError(name)
    return value


@rule(logging.Logger.isEnabledFor)
def _is_enabled(logger: Value, level: Value) -> Value:
    if not isinstance(logger, Const):
        refuse_use(logger)
    return outside((id(logger.value), level.value), lambda: logger.value.isEnabledFor(level.value))


@rule(logging.getLogger)
def _get_logger(name: Value = NONE) -> Value:
    return Const(logging.getLogger(name.value))


for _name in ("debug", "info", "warning", "error"):
    rule(getattr(logging, _name), splits=0)(functools.partial(call, getattr(logging.root, _name)))
rule(logging.Logger._log, splits=0)(lambda *_, **__: unsupported("logging a message"))
rule(warnings.warn, gymnasium.logger.warn, splits=0)(lambda *_, **__: unsupported("giving a warning"))
