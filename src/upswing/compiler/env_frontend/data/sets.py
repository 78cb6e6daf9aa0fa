"""Sets. Each operation takes the same steps as CPython's, since the order of a set's members depends on them."""

from typing import Any

from upswing.compiler.env_frontend.data import dicts, entries
from upswing.compiler.env_frontend.data.containers import iterate, length
from upswing.compiler.env_frontend.data.dicts import in_any_order, methods, put
from upswing.compiler.env_frontend.data.storage import changeable, in_memory
from upswing.compiler.env_frontend.emit.exceptions import require
from upswing.compiler.env_frontend.emit.flow import branch
from upswing.compiler.env_frontend.emit.ir import code, equal, less, negated, select
from upswing.compiler.env_frontend.emit.rules import primitive, rule, written_as
from upswing.compiler.env_frontend.emit.values import NONE, Ref, Value
from upswing.compiler.env_frontend.state.objects import SETS

rule(set.add, splits=1)(put)
rule(set.remove, splits=1)(dicts.delete)


@primitive(splits=1)
@rule(set.discard, splits=1)
def _discard(members: Value, key: Value) -> Value:
    return dicts.take(members, key, lambda: NONE)


@rule(set.pop)
def _pop(members: Value) -> Value:
    require(less(0, length(members := changeable(members))), KeyError, "popping from an empty set")
    code.guard(entries.is_hashed(members), "popping from a set of objects, whose order only Python knows")
    key = entries.key_at(members, (found := entries.next_to_pop(members)).place)
    entries.remove(members, found)
    return key


@primitive()
def add_all(members: Value, items: Value) -> Value:
    """The table is grown beforehand for a set or a dict, and a set may be copied slot for slot."""
    is_set, is_hashed = items.cls in SETS, entries.is_hashed(members := changeable(members))
    other = in_memory(items) if is_set else items

    def add() -> None:
        if is_hashed and (is_set or items.cls is dict):
            more = length(other)
            entries.resize_if(members, entries.is_crowded(members, more), (length(members) + more) * 2)
        is_mirror = is_hashed and is_set and entries.is_hashed(other) and entries.can_mirror(members, other)
        iterate(in_any_order(other), lambda key: put(members, key))
        branch(is_mirror, lambda: entries.mirror(members, other))

    return branch(not is_set or negated(equal(members.address, other.address)) & less(0, length(other)), add)


@primitive()
def _empty(cls: Value) -> Value:
    return entries.new_mapping(cls.value)


@primitive()
def _close_gaps(members: Value) -> Value:
    if entries.is_hashed(members := changeable(members)):
        used = length(members)
        entries.resize_if(members, entries.is_full_of_gaps(members), used * select(less(50_000, used), 2, 4))
    return NONE


@primitive()
def _take_over(members: Value, other: Ref) -> Value:
    entries.take_over(changeable(members), other)
    return NONE


def _made(cls: type, items: Any) -> Any:
    made = _empty(cls)
    add_all(made, items)
    return made


written_as(set, set.copy)(lambda items=(): _made(set, items))
written_as(frozenset, frozenset.copy)(lambda items=(): items if type(items) is frozenset else _made(frozenset, items))


@written_as(set.update)
def _update(members: Any, *others: Any) -> None:
    for other in others:
        add_all(members, other)


@written_as(*methods("union", SETS), *methods("__or__", SETS))
def _union(members: Any, *others: Any) -> Any:
    made = _made(type(members), members)
    for other in others:
        if other is not members:
            add_all(made, other)
    return made


def _common(members: Any, other: Any) -> Any:
    if other is members:
        return _made(type(members), members)
    made = _empty(type(members))
    if isinstance(other, SETS) and len(other) > len(members):
        members, other = other, members
    add_all(made, (key for key in in_any_order(other) if key in members))
    return made


@written_as(*methods("intersection", SETS), *methods("__and__", SETS))
def _intersection(members: Any, first: Any, *others: Any) -> Any:
    made = _common(members, first)
    for other in others:
        made = _common(made, other)
    return made


def _remove_all(members: Any, other: Any) -> None:
    if other is members:
        members.clear()
    else:
        for key in in_any_order(other):
            _discard(members, key)
        _close_gaps(members)


@written_as(*methods("difference", SETS), *methods("__sub__", SETS))
def _difference(members: Any, first: Any, *others: Any) -> Any:
    if (isinstance(first, SETS) or type(first) is dict) and len(members) // 4 <= len(first):
        made = _made(type(members), (key for key in in_any_order(members) if key not in first))
    else:
        _remove_all(made := _made(type(members), members), first)
    _difference_update(made, *others)
    return made


@written_as(set.difference_update)
def _difference_update(members: Any, *others: Any) -> None:
    for other in others:
        _remove_all(members, other)


@written_as(set.intersection_update)
def _intersection_update(members: Any, *others: Any) -> None:
    _take_over(members, _intersection(members, *others))


@written_as(set.symmetric_difference_update)
def _toggle(members: Any, other: Any) -> None:
    if other is members:
        members.clear()
        return
    for key in in_any_order(other if isinstance(other, SETS) or type(other) is dict else _made(set, other)):
        if key in members:
            _discard(members, key)
        else:
            put(members, key)


@written_as(*methods("symmetric_difference", SETS), *methods("__xor__", SETS))
def _symmetric_difference(members: Any, other: Any) -> Any:
    _toggle(made := _made(type(members), other), members)
    return made


written_as(set.__ior__)(lambda members, other: members.update(other) or members)
written_as(set.__iand__)(lambda members, other: members.intersection_update(other) or members)
written_as(set.__isub__)(lambda members, other: members.difference_update(other) or members)
written_as(set.__ixor__)(lambda members, other: members.symmetric_difference_update(other) or members)


@written_as(*methods("issuperset", SETS), *methods("__ge__", SETS))
def _has_all(members: Any, other: Any) -> bool:
    return all(key in members for key in in_any_order(other))


@written_as(*methods("issubset", SETS), *methods("__le__", SETS))
def _is_within(members: Any, other: Any) -> bool:
    return _has_all(other if isinstance(other, SETS) else set(other), members)


written_as(*methods("isdisjoint", SETS))(lambda members, other: not any(key in members for key in in_any_order(other)))
written_as(*methods("__eq__", SETS))(lambda members, other: len(members) == len(other) and _has_all(members, other))
written_as(*methods("__lt__", SETS))(lambda members, other: len(members) < len(other) and _has_all(other, members))
written_as(*methods("__gt__", SETS))(lambda members, other: len(members) > len(other) and _has_all(members, other))
