"""Python's built-in functions, the methods of its lists, and the parts of its library that envs use."""

import copy
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import wrappers

from upswing.compiler.env_frontend import calls
from upswing.compiler.env_frontend.attributes import Super, is_object, is_unset, read_field, write_field
from upswing.compiler.env_frontend.containers import is_sequence, new_deque, sealed
from upswing.compiler.env_frontend.dicts import in_any_order
from upswing.compiler.env_frontend.flow import each
from upswing.compiler.env_frontend.ir import unsupported
from upswing.compiler.env_frontend.objects import is_immutable
from upswing.compiler.env_frontend.operators import method_of
from upswing.compiler.env_frontend.rules import call, constant, is_unknown_text, primitive, rule, text_from, written_as
from upswing.compiler.env_frontend.scalars import (
    FLOAT,
    INT,
    LIBM,
    as_index,
    as_number,
    compute,
    converted,
    number_from,
    require_finite,
)
from upswing.compiler.env_frontend.values import (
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
)

NOTHING: Any = dataclasses.MISSING  # A default that no user passes.

# Classes and numbers


def _class_of(value: Value) -> type:
    if isinstance(value, Generator) and value.is_view:
        unsupported("the class of a dict's view")
    return str if is_unknown_text(value) else value.value.cls if value.cls is Foreign else value.cls


@rule(isinstance)
def _isinstance(value: Value, classes: Value) -> Value:
    return Const(issubclass(_class_of(value), classes.value if isinstance(classes, Const) else constant(classes)))


rule(type)(lambda value: Const(_class_of(value)))
rule(callable)(lambda value: Const(isinstance(value, Closure) or "__call__" in dir(value.cls)))
for _function in (str, repr, ascii, format, str.format, str.join):
    rule(_function)(partial(text_from, _function))
rule(object.__init__)(lambda _: NONE)
rule(typing.cast, splits=0)(lambda _, value: value)
rule(super)(lambda cls, instance: Record((cls, instance), Super))
rule(operator.index)(lambda value: integer(as_index(value)))


def _convert(cls: type, value: Value) -> Value:
    if method := method_of(value, f"__{cls.__name__}__"):
        return call(method, value)
    return Number(converted(number_from(value), DTYPES[cls]), cls)


rule(int)(partial(_convert, int))
rule(float)(partial(_convert, float))


def _real(value: Value) -> Any:
    return converted(number_from(value), FLOAT)


def _math(name: str, *values: Value) -> Value:
    """Python raises where the result would not be finite."""
    result = compute(name, FLOAT, [_real(value) for value in values])
    require_finite(result)
    return Number(result, float)


def _rounded(name: str, value: Value) -> Value:
    number = number_from(value)
    if DTYPES[number.cls].kind == "f":
        number = Number(compute(name, FLOAT, [_real(number)]), float)
    return Number(converted(number, INT), int)


for _name in (*(name for name in LIBM if name not in ("floor", "ceil", "trunc")), "degrees", "radians"):
    if _function := getattr(math, _name.replace("arc", "a").replace("power", "pow"), None):
        rule(_function)(partial(_math, _name))
for _name in ("floor", "ceil", "trunc"):
    rule(getattr(math, _name))(partial(_rounded, _name))
for _name in ("isnan", "isinf", "isfinite"):
    rule(getattr(math, _name))(lambda value, name=_name: Number(compute(name, FLOAT, [_real(value)]), bool))


@rule(math.log)
def _log(value: Value, *base: Value) -> Value:
    return call(operator.truediv, _math("log", value), _math("log", *base)) if base else _math("log", value)


_nearest = primitive()(partial(_rounded, "rint"))


@written_as(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _nearest(number)
    if isinstance(number, np.generic):
        return np.round(number, ndigits)
    if isinstance(number, int) and ndigits >= 0:
        return number
    scaled = number * 10.0**ndigits
    if ndigits < 0 or abs(abs(scaled) % 1 - 0.5) < 1e-15 * abs(scaled):  # Python decides such a tie exactly.
        raise NotImplementedError
    return _nearest(scaled) / 10.0**ndigits


@written_as(int.bit_length)
def _bit_length(number: int) -> int:
    bits, number = 0, abs(number)
    while number:
        bits, number = bits + 1, number >> 1
    return bits


@written_as(math.isclose)
def _isclose(a: float, b: float, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    return a == b or (math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


written_as(divmod)(lambda a, b: (a // b, a % b))
written_as(float.is_integer)(lambda number: math.isfinite(number) and number == math.floor(number))
written_as(math.dist)(lambda a, b: math.sqrt(sum((x - y) ** 2 for x, y in zip(a, b, strict=True))))
written_as(math.fsum)(lambda items: float(sum(items)))
written_as(math.prod)(lambda items, start=1: functools.reduce(operator.mul, items, start))

# Going over things


@rule(range)
def _range(*bounds: Value) -> Value:
    given = [integer(as_index(bound)) for bound in bounds]
    return Record((Const(0), *given, Const(1)) if len(given) == 1 else (*given, Const(1))[:3], range)


rule(slice, splits=0)(lambda *parts: Record((NONE, *parts, NONE) if len(parts) == 1 else (*parts, NONE)[:3], slice))


@primitive()
def _is_indexable(value: Value) -> Value:
    return Const(is_sequence(value) or value.cls is np.ndarray)


def indexable(items: Any) -> Any:
    return items if _is_indexable(items) else list(items)


@written_as(list, list.copy)
def _list(items: Any = ()) -> Any:
    made = []
    for item in items:
        made.append(item)
    return made


written_as(tuple)(lambda items=(): items if type(items) is tuple else sealed(list(items)))


@written_as(iter)
def _iter(items: Any) -> Iterator[Any]:
    yield from items


@written_as(next)
def _next(items: Any, *default: Any) -> Any:
    for item in items:
        return item
    return default[0]


@written_as(enumerate)
def _enumerate(items: Any, start: int = 0) -> Iterator[Any]:
    for item in items:
        yield start, item
        start += 1


@written_as(zip)
def _zip(first: Any, *others: Any, strict: bool = False) -> Iterator[Any]:
    others, k = sealed([indexable(other) for other in others]), 0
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
    yield from (items[::-1] if isinstance(items, tuple | list) else (items[~k] for k in range(len(items))))


@written_as(itertools.product)
def _product(*factors: Any, repeat: int = 1) -> Iterator[Any]:
    if not (factors := factors * repeat):
        yield ()
        return
    later = [indexable(factor) for factor in factors[1:]]
    for item in factors[0]:
        for rest in itertools.product(*later):
            yield item, *rest


@written_as(itertools.combinations)
def _combinations(items: Any, r: int) -> Iterator[Any]:
    assert r == 2
    items = indexable(items)
    for first in range(len(items)):
        for second in range(first + 1, len(items)):
            yield items[first], items[second]


@written_as(itertools.islice)
def _islice(items: Any, *bounds: Any) -> Iterator[Any]:
    assert _is_indexable(items)
    yield from list(items)[slice(*bounds)]


written_as(map)(lambda function, *lists: (function(*items) for items in zip(*lists, strict=False)))
written_as(filter)(lambda keeps, items: (item for item in items if (item if keeps is None else keeps(item))))
written_as(itertools.chain)(lambda *lists: (item for items in lists for item in items))


@written_as(functools.reduce)
def _reduce(function: Any, items: Any, total: Any = NOTHING) -> Any:
    for item in items:
        total = item if total is NOTHING else function(total, item)
    assert total is not NOTHING
    return total


@written_as(sum)
def _sum(items: Any, start: Any = 0) -> Any:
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
    if default is not NOTHING and len(items) == 0:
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

# Lists and deques


@written_as(list.sort)
def _sort(items: Any, *, key: Any = None, reverse: bool = False) -> None:
    """By insertion, which is stable, as Python's own sort is."""
    scores = items if key is None else [key(item) for item in items]
    for k in range(1, len(items)):
        item, score, place = items[k], scores[k], k
        while place > 0 and (scores[place - 1] < score if reverse else score < scores[place - 1]):
            items[place], scores[place] = items[place - 1], scores[place - 1]
            place -= 1
        items[place], scores[place] = item, score


@written_as(sorted)
def _sorted(items: Any, *, key: Any = None, reverse: bool = False) -> Any:
    made = list(in_any_order(items) if key is None else items)
    made.sort(key=key, reverse=reverse)
    return made


@written_as(deque)
def _deque(items: Any = (), maxlen: Any = None) -> Any:
    made = new_deque(maxlen)
    made.extend(items)
    return made


written_as(deque.copy)(lambda queue: deque(queue, queue.maxlen))


@written_as(list.extend, deque.extend)
def _extend(items: Any, more: Any) -> None:
    for item in list(more) if more is items else more:
        items.append(item)


@written_as(list.pop, deque.pop)
def _pop(items: Any, index: int = -1) -> Any:
    item = items[index]
    del items[index]
    return item


written_as(deque.popleft)(lambda queue: _pop(queue, 0))


@written_as(list.insert)
def _insert(items: Any, index: int, item: Any) -> None:
    index = max(0, index + len(items)) if index < 0 else min(index, len(items))
    items.append(item)
    for place in range(len(items) - 1, index, -1):
        items[place] = items[place - 1]
    items[index] = item


@written_as(deque.appendleft)
def _append_left(queue: Any, item: Any) -> None:
    if len(queue) == queue.maxlen:
        queue.pop()
    _insert(queue, 0, item)


@written_as(deque.rotate)
def _rotate(queue: Any, steps: int = 1) -> None:
    for _ in range(-steps % len(queue) if queue else 0):
        queue.append(queue.popleft())


@written_as(list.index, tuple.index, deque.index)
def _index(items: Any, wanted: Any) -> int:
    for place, item in enumerate(items):
        if item == wanted:
            return place
    raise ValueError(wanted)


@written_as(list.remove, deque.remove)
def _remove(items: Any, wanted: Any) -> None:
    del items[_index(items, wanted)]


@written_as(list.clear, deque.clear)
def _clear(items: Any) -> None:
    del items[:]


@written_as(list.reverse, deque.reverse)
def _reverse(items: Any) -> None:
    for k in range(len(items) // 2):
        items[k], items[~k] = items[~k], items[k]


written_as(list.count, tuple.count, deque.count)(lambda items, wanted: sum(1 for item in items if item == wanted))


@written_as(heapq.heappush)
def _heap_push(heap: Any, item: Any) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1)


@written_as(heapq.heappop)
def _heap_pop(heap: Any) -> Any:
    """The hole sinks to a leaf and the last item rises from there, as in `heapq`, so that ties fall the same way."""
    last, place = heap.pop(), 0
    if not heap:
        return last
    least = heap[0]
    while (child := 2 * place + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[place], place = heap[child], child
    heap[place] = last
    _rise(heap, place)
    return least


def _rise(heap: Any, place: int) -> None:
    while place and heap[place] < heap[parent := (place - 1) // 2]:
        heap[place], heap[parent], place = heap[parent], heap[place], parent


# Copies


@primitive()
def _is_atom(value: Value) -> Value:
    return Const(
        (as_number(value) is not None and value.cls is not np.ndarray)
        or (isinstance(value, Const) and is_immutable(value.value))
    )


@primitive()
def _copy_of_dataclass(original: Value, deep: Value) -> Value:
    made = calls.new_object(original.cls)
    for field in dataclasses.fields(original.cls):
        value = read_field(original, field.name) if is_object(original) else call(getattr, original, Const(field.name))
        write_field(
            made,
            field.name,
            each(value, lambda one: one if is_unset(one) or not deep.value else call(copy.deepcopy, one)),
        )
    return made


@written_as(copy.copy)
def _copy(value: Any) -> Any:
    if _is_atom(value) or isinstance(value, tuple):
        return value
    return (
        value.copy() if isinstance(value, np.ndarray | list | dict | set | deque) else _copy_of_dataclass(value, False)
    )


@written_as(copy.deepcopy)
def _deep_copy(value: Any) -> Any:
    """Of a tree. Parts that it holds twice would come apart, which the check against Python finds."""
    if _is_atom(value):
        return value
    if isinstance(value, np.ndarray | set):
        return value.copy()
    if type(value) in (dict, OrderedDict, defaultdict):
        made = value.copy()
        for key, item in value.items():
            made[key] = copy.deepcopy(item)
        return made
    if type(value) in (list, tuple, deque):
        items = [copy.deepcopy(item) for item in value]
        return deque(items, value.maxlen) if type(value) is deque else items if type(value) is list else sealed(items)
    return _copy_of_dataclass(value, True)


@written_as(dataclasses.replace)
def _replace(original: Any, /, **changes: Any) -> Any:
    return type(original)(**{name: getattr(original, name) for name in _field_names(original)} | changes)


@primitive()
def _field_names(original: Value) -> Value:
    return Const(tuple(field.name for field in dataclasses.fields(original.cls) if field.init))


# Gymnasium's checker only warns, about an env's first steps.
written_as(wrappers.PassiveEnvChecker.step)(lambda self, action: self.env.step(action))
written_as(wrappers.PassiveEnvChecker.reset)(lambda self, **arguments: self.env.reset(**arguments))
