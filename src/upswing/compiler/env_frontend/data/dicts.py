"""Dicts. One whose keys are known now, a constant or a `Literal`, is searched at once. `entries` has the others."""

import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from upswing.compiler.env_frontend.data import entries
from upswing.compiler.env_frontend.data.containers import (
    Body,
    iterate,
    new_list,
    unpacked,
)
from upswing.compiler.env_frontend.data.keys import as_key, same_key
from upswing.compiler.env_frontend.data.storage import changeable, in_memory, kind_made_here
from upswing.compiler.env_frontend.emit.cells import is_token, plain_function
from upswing.compiler.env_frontend.emit.exceptions import throw
from upswing.compiler.env_frontend.emit.flow import branch, each, read
from upswing.compiler.env_frontend.emit.ir import code, select, unsupported
from upswing.compiler.env_frontend.emit.rules import call, primitive, rule, written_as
from upswing.compiler.env_frontend.emit.values import (
    NONE,
    Const,
    Generator,
    Literal,
    Record,
    Ref,
    Union,
    Value,
    bit_of,
    boolean,
)
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state.objects import DICTS, SETS, SHORT, is_immutable

FEW = 8  # Of keys that are known now, for comparing with each in turn.
Lazy = Callable[[], Value]


def methods(name: str, classes: Sequence[type] = DICTS) -> list[Any]:
    return [getattr(cls, name) for cls in classes]


def new_dict(pairs: Sequence[tuple[Value, Value]] = (), *, is_draft: bool = False) -> Value:
    """The keys must be known now. A draft is filled and then copied, as that of a list is."""
    known = {key.value: value for key, value in pairs}
    if (site := walk.site(is_draft)) not in walk.in_heap:
        return Literal(dict, known, site, kind_made_here(dict))
    if made := entries.new_record(known):
        return made
    made = entries.new_mapping(dict)
    for key, value in pairs:
        put(made, key, value)
    return made


@primitive()
def finished(draft: Value) -> Value:
    if not isinstance(draft, Literal):
        return draft
    if draft.cls is list:
        return new_list(read(draft))
    return new_dict([(Const(key), value) for key, value in read(draft).items()])


def _is_known(key: Value) -> bool:
    if isinstance(key, Union):
        return all(hasattr(kind, "value") and is_immutable(kind.value) for kind in key.kinds)
    return isinstance(key, Const) and is_immutable(key.value)


def _known_entry(mapping: Value, key: Any) -> Value:
    if isinstance(mapping, Literal):
        return read(mapping)[key]
    if isinstance(mapping, Ref):
        return entries.value_at(mapping, mapping.kind.outline.index(key), Const(key))
    return Const(mapping.value[key], mapping.sources)


def _known_keys(mapping: Value) -> Any:
    """None for a dict in memory whose keys vary."""
    if isinstance(mapping, Ref):
        return mapping.kind.outline
    return read(mapping) if isinstance(mapping, Literal) else mapping.value


def _find(mapping: Value, key: Value, found: Callable[[Lazy], Value], absent: Lazy) -> Value:
    """`found` is given a function that reads the value."""

    def at_once(one: Value) -> Value:
        is_there = one.value in _known_keys(mapping)
        return found(partial(_known_entry, mapping, one.value)) if is_there else absent()

    def in_turn(left: Sequence[Any]) -> Value:
        if not left:
            return absent()
        return branch(same_key(Const(left[0]), key), partial(at_once, Const(left[0])), partial(in_turn, left[1:]))

    key = as_key(key)
    if not isinstance(mapping, Ref) and _is_known(key):
        return each(key, at_once)
    if not isinstance(mapping, Ref) and len(known := _known_keys(mapping)) <= FEW and _is_flat(mapping):
        return in_turn(list(known))
    result = entries.search(stored := in_memory(mapping), key)
    return branch(result.is_there, lambda: found(partial(entries.value_at, stored, result.place, key)), absent)


def _is_flat(mapping: Value) -> bool:
    """Tables within a table are better left in memory, where they are all of one kind."""
    return isinstance(mapping, Literal) or mapping.cls in SETS or is_immutable(tuple(mapping.value.values()))


@primitive(splits=1)
def has(mapping: Value, key: Value) -> Value:
    if isinstance(mapping, Ref):
        return boolean(entries.search(mapping, as_key(key)).is_there)
    return _find(mapping, key, lambda _: Const(True), lambda: Const(False))


@rule(*methods("get"), splits=1)
def _get(mapping: Value, key: Value, default: Value = NONE) -> Value:
    return _find(mapping, key, lambda value: value(), lambda: default)


@primitive(splits=1)
def look_up(mapping: Value, key: Value) -> Value:
    def absent() -> Value:
        if mapping.cls is Counter:
            return Const(0)
        if mapping.cls is not defaultdict or (factory := changeable(mapping).kind.option) is None:
            throw(KeyError, "a key that the dict lacks")
        put(mapping, key, value := call(factory))
        return value

    return _find(mapping, key, lambda value: value(), absent)


@primitive(splits=1)
def put(mapping: Value, key: Value, value: Value = NONE) -> Value:
    def at_once(one: Value) -> Value:
        walk.variables[mapping] = read(mapping) | {one.value: value}
        return NONE

    key = as_key(key)
    if isinstance(mapping, Literal) and _is_known(key):
        return each(key, at_once)
    found, end = entries.search(mapping := changeable(mapping), key), entries.end_of(mapping)
    is_there = _has_for_sure(mapping, key) or found.is_there
    branch(is_there, lambda: NONE, lambda: entries.add(mapping, key, found))
    entries.set_value(mapping, select(is_there, found.place, end), key, value)
    return NONE


def _has_for_sure(mapping: Ref, key: Value) -> bool:
    keys = mapping.kind.outline or ()
    return isinstance(key, Union) and all(is_token(kind) and kind.value in keys for kind in key.kinds)


def take(mapping: Value, key: Value, absent: Lazy) -> Value:
    """Remove an entry, and give its value."""

    def at_once(one: Value) -> Value:
        if one.value not in (left := dict(read(mapping))):
            return absent()
        walk.variables[mapping] = left
        return left.pop(one.value)

    def remove() -> Value:
        value = NONE if mapping.cls in SETS else entries.value_at(mapping, found.place, key)
        entries.remove(mapping, found)
        return value

    key = as_key(key)
    if isinstance(mapping, Literal) and _is_known(key):
        return each(key, at_once)
    found = entries.search(mapping := changeable(mapping), key)
    return branch(found.is_there, remove, absent)


@rule(*methods("pop"), splits=1)
def _pop(mapping: Value, key: Value, *default: Value) -> Value:
    return take(mapping, key, lambda: default[0] if default else throw(KeyError, "a key that is not there"))


@primitive(splits=1)
def delete(mapping: Value, key: Value) -> Value:
    _pop(mapping, key, *([NONE] if mapping.cls is Counter else []))
    return NONE


@rule(*methods("clear", (*DICTS, set)))
def _clear(mapping: Value) -> Value:
    if isinstance(mapping, Literal):
        walk.variables[mapping] = {}
    else:
        entries.clear(changeable(mapping))
    return NONE


def _each_entry(mapping: Value, body: Callable[[Value, Lazy], Any]) -> None:
    def visit(place: Any) -> None:
        body(key := entries.key_at(stored, place), partial(entries.value_at, stored, place, key))

    if not _is_worth_writing_out(mapping):
        entries.each_place(stored := in_memory(mapping), visit)
        return
    for key in (keys := list(_known_keys(mapping))):
        body(Const(key), partial(_known_entry, mapping, key))
        code.guard(list(_known_keys(mapping) or ()) == keys, "a dict that changes while it is gone over")


def _is_worth_writing_out(mapping: Value) -> bool:
    """Texts are often the names of attributes or of other things that must be known now."""
    if (keys := _known_keys(mapping)) is None or isinstance(mapping, Literal):
        return keys is not None
    if isinstance(mapping, Ref):
        return len(keys) <= FEW
    return len(keys) <= (4 * SHORT if all(isinstance(key, str) for key in keys) else SHORT)


def _going_over(part: Callable[[Value, Lazy], Value]) -> Callable[[Value, Body], Value]:
    return lambda mapping, body: each(mapping, lambda one: _each_entry(one, lambda *entry: body(part(*entry))))


def _view(run: Callable[[Value, Body], Value], mapping: Value) -> Value:
    return Generator(partial(run, mapping), is_view=True)


_each_key = _going_over(lambda key, _: key)
members = rule(*methods("keys"))(partial(_view, _each_key))
rule(*methods("values"))(partial(_view, _going_over(lambda _, value: value())))
rule(*methods("items"))(partial(_view, _going_over(lambda key, value: Record((key, value())))))


def dict_behind(view: Value) -> Value | None:
    """The dict, if this is a view of its keys."""
    run = getattr(view, "run", None)
    return run.args[0] if isinstance(run, partial) and run.func is _each_key else None


@primitive()
def in_any_order(items: Value) -> Value:
    """For what does not depend on the order, and so can take a set of objects too."""
    return members(items) if items.cls in SETS else items


@rule(*methods("__iter__", (*DICTS, *SETS)))
def _in_order(mapping: Value) -> Value:
    is_known = not (isinstance(mapping, Ref) and mapping.cls in SETS) or entries.is_hashed(mapping)
    code.guard(is_known, "going over a set of objects, whose order only Python knows: use a list or a dict")
    return members(mapping)


@primitive()
def _empty(cls: Value, factory: Value = NONE) -> Value:
    if cls.value is dict:
        return new_dict(is_draft=True)
    return entries.new_mapping(cls.value, plain_function(factory).value)


@primitive()
def _put_all(mapping: Value, pairs: Value) -> Value:
    iterate(pairs, lambda pair: put(mapping, *unpacked(pair, 2)))
    return NONE


@written_as(*methods("update", (dict, OrderedDict)))
def update(mapping: Any, other: Any = (), /, **more: Any) -> None:
    if isinstance(other, dict):
        _put_all(mapping, other.items())
    else:
        _put_all(mapping, ((key, other[key]) for key in other.keys()) if hasattr(other, "keys") else other)  # noqa: SIM118
    _put_all(mapping, more.items())


def _filled(mapping: Any, other: Any = (), /, **more: Any) -> Any:
    update(mapping, other, **more)
    return finished(mapping)


written_as(dict, dict.copy)(lambda other=(), /, **more: _filled(_empty(dict), other, **more))
written_as(OrderedDict, OrderedDict.copy)(lambda other=(), /, **more: _filled(_empty(OrderedDict), other, **more))
written_as(defaultdict)(lambda factory=None, other=(), /, **more: _filled(_empty(defaultdict, factory), other, **more))
written_as(defaultdict.copy)(lambda mapping: defaultdict(mapping.default_factory, mapping))
written_as(dict.fromkeys)(lambda keys, value=None: _filled(_empty(dict), ((key, value) for key in keys)))


@written_as(*methods("setdefault"))
def _set_default(mapping: Any, key: Any, default: Any = None) -> Any:
    if key in mapping:
        return mapping[key]
    mapping[key] = default
    return default


@primitive()
def _key_at_end(mapping: Value, last: Value) -> Value:
    if isinstance(mapping, Literal):
        return Const(list(read(mapping))[-1])
    return entries.key_at(mapping := changeable(mapping), entries.place_at_end(mapping, bit_of(last)))


@written_as(*methods("popitem"))
def _pop_item(mapping: Any, last: bool = True) -> Any:
    if not mapping:
        raise KeyError
    key = _key_at_end(mapping, bool(last))
    return key, mapping.pop(key)


@written_as(OrderedDict.move_to_end)
def _move_to_end(mapping: Any, key: Any, last: bool = True) -> None:
    value = mapping.pop(key := _own_key(mapping, key))
    others = [] if last else list(mapping.items())
    if not last:
        mapping.clear()
    mapping[key] = value
    mapping.update(others)


@primitive(splits=1)
def _own_key(mapping: Value, key: Value) -> Value:
    """It may be 1 where `key` is 1.0."""
    found = entries.search(mapping := changeable(mapping), as_key(key))
    return branch(found.is_there, lambda: entries.key_at(mapping, found.place), lambda: key)


@written_as(Counter)
def _counter(items: Any = None, /, **more: Any) -> Any:
    made = _empty(Counter)
    made.update(items, **more)
    return made


def _count(counter: Any, items: Any, change: Any) -> None:
    for key, number in items.items() if isinstance(items, dict) else ((item, 1) for item in items):
        counter[key] = change(counter[key], number)


@written_as(Counter.update)
def _count_up(counter: Any, items: Any = None, /, **more: Any) -> None:
    if isinstance(items, dict) and not counter:
        update(counter, items)
    elif items is not None:
        _count(counter, items, operator.add)
    if more:
        counter.update(more)


@written_as(Counter.most_common)
def _most_common(counter: Any, n: int | None = None) -> Any:
    return sorted(counter.items(), key=lambda pair: pair[1], reverse=True)[: n if n is None else max(n, 0)]


@written_as(Counter.elements)
def _elements(counter: Any) -> Iterator[Any]:
    return (key for key, number in counter.items() for _ in range(number))


def keywords_in(mapping: Value) -> dict[str, Value]:
    """For `f(**mapping)`."""
    if isinstance(mapping, Union) or mapping.cls not in DICTS or _known_keys(mapping) is None:
        unsupported("a ** before a dict whose keys are not known")
    return {key: _known_entry(mapping, key) for key in _known_keys(mapping)}
