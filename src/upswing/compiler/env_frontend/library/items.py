"""`len`, `in` and subscripts, by the class of the container."""

import operator
from collections import deque
from collections.abc import Callable, MappingView
from functools import cache, partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import containers, dicts, frames
from upswing.compiler.env_frontend.data.array_protocol import as_object_array
from upswing.compiler.env_frontend.data.containers import is_sequence, length
from upswing.compiler.env_frontend.data.scalars import as_number
from upswing.compiler.env_frontend.emit.flow import each
from upswing.compiler.env_frontend.emit.ir import code
from upswing.compiler.env_frontend.emit.rules import RULES, WRITTEN, call, constant, is_unknown_text, rule
from upswing.compiler.env_frontend.emit.values import Const, Foreign, Union, Value, integer
from upswing.compiler.env_frontend.language.fields import class_of, method_of, refuse_use
from upswing.compiler.env_frontend.language.operators import are_alike
from upswing.compiler.env_frontend.state.objects import CONTAINERS, DICTS, SETS, is_frame

_letters = cache(tuple)  # Each walk must meet the same table.


@rule(len)
def _len(value: Value) -> Value:
    if method := method_of(value, "__len__"):
        return call(method, value)
    if is_unknown_text(value):
        return call(str.__len__, value)
    if issubclass(class_of(value), MappingView):
        return call(sum, call(_ones, value))
    has_length = value.cls in CONTAINERS or value.cls is np.ndarray or is_sequence(value)
    return integer(length(value)) if has_length else refuse_use(value)


def _item_rule(function: Any, on_dict: Any) -> Callable[[Callable[..., Value]], Any]:
    """A dict takes its key whole, so that `rewards[agent]` is compiled once for all agents."""

    def apply(on_others: Any, container: Value, key: Value, *value: Value) -> Value:
        if container.cls in DICTS:
            return call(on_dict, container, key, *value)
        if isinstance(key, Union):
            return each(key, lambda one: call(function, container, one, *value))
        return on_others(container, key, *value)

    return lambda on_others: rule(function, splits=1)(partial(apply, on_others))


@_item_rule(operator.getitem, dicts.look_up)
def _get_item(container: Value, key: Value) -> Value:
    container = as_object_array(container)
    if isinstance(container, Const) and container.cls.__module__ == "typing":  # Only a note for the reader.
        return Const(container.value[constant(key)])
    if method := method_of(container, "__getitem__"):
        return call(method, container, key)
    if is_sequence(container):
        return containers.item_of(container, key)
    if isinstance(container, Const) and is_frame(container.value):
        return frames.item_of(container, key)
    if issubclass(container.cls, str) and as_number(key):
        return containers.item_of(Const(_letters(container.value)), key)
    return call(_known_method(container, "__getitem__"), container, key)


def _known_method(owner: Value, name: str) -> Any:
    """One that is written in Python, or that has a rule."""
    found = getattr(class_of(owner), name, None)
    has_rule = owner.cls is not Foreign and (found in RULES or found in WRITTEN)
    return method_of(owner, name) or (found if has_rule else refuse_use(owner))


@_item_rule(operator.setitem, dicts.put)
def _set_item(container: Value, key: Value, value: Value) -> Value:
    code.guard(not is_frame(getattr(container, "value", None)), "changing a pandas table")
    if container.cls is list and key.cls is slice:
        return call(_set_slice, container, key, value)
    if container.cls in (list, deque):
        return containers.set_item(container, key, value)
    return call(_known_method(container, "__setitem__"), container, key, value)


@_item_rule(operator.delitem, dicts.delete)
def _delete_item(container: Value, key: Value) -> Value:
    if container.cls in (list, deque):
        return containers.delete_item(container, key)
    return call(_known_method(container, "__delitem__"), container, key)


@rule(operator.contains, splits=1)
def _contains(container: Value, item: Value) -> Value:
    container = as_object_array(container)
    if container.cls is Foreign:
        refuse_use(container)
    if mapping := dicts.dict_behind(container):
        return call(dicts.has, mapping, item)
    if method := method_of(container, "__contains__"):
        return call(bool, call(method, container, item))
    if container.cls in DICTS or container.cls in SETS:
        return call(dicts.has, container, item)
    if issubclass(class_of(container), str | bytes):
        return each(item, lambda one: _in_text(container, one))
    return call({np.ndarray: _in_array, range: _in_range}.get(container.cls, _among), container, item)


def _in_text(text: Value, part: Value) -> Value:
    is_known = not is_unknown_text(text) and not is_unknown_text(part)
    return Const(part.value in text.value) if is_known else call(str.__contains__, text, part)


def _among(items: Any, wanted: Any) -> bool:
    return any(are_alike(item, wanted) for item in items)


def _in_array(array: Any, wanted: Any) -> bool:
    return bool((array == wanted).any())


def _in_range(span: range, wanted: Any) -> bool:
    if isinstance(wanted, int | np.integer) and span.step == 1:
        return span.start <= int(wanted) < span.stop
    return _among(span, wanted)


def _ones(items: Any) -> Any:
    return (1 for _ in items)


def _set_slice(items: Any, piece: Any, new: Any) -> None:
    new = list(new)
    if piece.step is not None:
        places = list(range(len(items)))[piece]
        assert len(places) == len(new)
        for place, item in zip(places, new, strict=True):
            items[place] = item
        return
    start = 0 if piece.start is None else len(items[: piece.start])
    tail = [] if piece.stop is None else items[max(start, len(items[: piece.stop])) :]
    del items[start:]
    items.extend(new)
    items.extend(tail)
