"""Dicts and sets. In memory they are searched from end to end, which beats hashing at the sizes that envs have."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from upswing.compiler.env_frontend import cells
from upswing.compiler.env_frontend.containers import (
    add_cells,
    cell_at,
    changeable,
    in_memory,
    new_container,
    remove_cells,
)
from upswing.compiler.env_frontend.flow import each, read
from upswing.compiler.env_frontend.ir import unsupported
from upswing.compiler.env_frontend.kinds import CELL, TEXT
from upswing.compiler.env_frontend.objects import DICTS, SETS, SHORT, is_immutable
from upswing.compiler.env_frontend.rules import call, is_unknown_text, primitive, written_as
from upswing.compiler.env_frontend.scalars import as_index
from upswing.compiler.env_frontend.values import NONE, Const, Literal, Record, Value
from upswing.compiler.env_frontend.walk import walk


def methods(name: str, classes: Sequence[type] = DICTS) -> list[Any]:
    return [getattr(cls, name) for cls in classes]


def new_dict(entries: Sequence[tuple[Value, Value]] = ()) -> Value:
    made = new_container(dict) if walk.site() in walk.in_heap else Literal(dict, {}, walk.site())
    for key, value in entries:
        call(put, made, key, value)
    return made


def _is_known(key: Value) -> bool:
    return isinstance(key, Const) and is_immutable(key.value) and key.value is not TEXT


def _known_entries(mapping: Value) -> dict[Any, Value] | None:
    if isinstance(mapping, Const) and mapping.cls in DICTS and len(mapping.value) <= 4 * SHORT:
        return {key: Const(value, mapping.sources) for key, value in mapping.value.items()}
    return read(mapping) if isinstance(mapping, Literal) else None


@primitive()
def _empty(cls: Value, factory: Value = NONE) -> Value:
    return new_dict() if cls.value is dict else new_container(cls.value, factory.value)


@primitive()
def _pairs_if_known(mapping: Value) -> Value:
    entries = _known_entries(mapping)
    return NONE if entries is None else Record(tuple(Record((Const(key), value)) for key, value in entries.items()))


@primitive()
def _look_up_now(mapping: Value, key: Value) -> Value:
    """A tuple with the value or with nothing, or None if it takes a search."""
    if is_unknown_text(key):
        unsupported("a key that is made at run time")
    if _is_known(key) and isinstance(mapping, Const):
        found = [mapping.value[key.value] if mapping.cls in DICTS else None] if key.value in mapping.value else []
        return Record(tuple(Const(value, mapping.sources) for value in found))
    if _is_known(key) and isinstance(mapping, Literal):
        return Record(tuple(value for name, value in read(mapping).items() if name == key.value))
    return NONE


@primitive(splits=2)
def _put_now(mapping: Value, key: Value, value: Value) -> Value:
    if can := isinstance(mapping, Literal) and _is_known(key):
        walk.variables[mapping] = {**read(mapping), key.value: value}
    else:
        changeable(mapping)
    return Const(can)


@primitive()
def _key_at(mapping: Value, place: Value) -> Value:
    mapping = in_memory(mapping)
    return cells.load(cell_at(mapping, 2 * as_index(place)), mapping.kind.items)


@primitive()
def _value_at(mapping: Value, place: Value, key: Value) -> Value:
    mapping = in_memory(mapping)
    return cells.load(cell_at(mapping, 2 * as_index(place) + 1), mapping.kind.values(getattr(key, "value", None)))


@primitive(splits=3)
def _set_value_at(mapping: Value, place: Value, key: Value, value: Value) -> Value:
    cells.store(cell_at(mapping, 2 * as_index(place) + 1), mapping.kind.values(getattr(key, "value", None)), value)
    return NONE


@primitive(splits=2)
def _add_entry(mapping: Value, key: Value, value: Value) -> Value:
    if key.cls.__hash__ is None or is_unknown_text(key):
        unsupported(f"a {key.cls.__name__} as a key")
    cell = add_cells(mapping, 2)
    cells.store(cell, mapping.kind.items, key)
    cells.store(cell + CELL, mapping.kind.values(getattr(key, "value", None)), value)
    return NONE


@primitive()
def _remove_entry(mapping: Value, place: Value) -> Value:
    remove_cells(changeable(mapping), 2 * as_index(place), 2)
    return NONE


def _place_of(mapping: Any, key: Any) -> int:
    if isinstance(key, int) and 0 <= key < len(mapping) and _key_at(mapping, key) == key:  # As in a table by number.
        return int(key)
    for place in range(len(mapping)):
        if _key_at(mapping, place) == key:
            return place
    return -1


def has(mapping: Any, key: Any) -> bool:
    found = _look_up_now(mapping, key)
    return _place_of(mapping, key) >= 0 if found is None else len(found) > 0


@written_as(*methods("get"))
def _get(mapping: Any, key: Any, default: Any = None) -> Any:
    if (found := _look_up_now(mapping, key)) is not None:
        return found[0] if found else default
    place = _place_of(mapping, key)
    return default if place < 0 else _value_at(mapping, place, key)


def look_up(mapping: Any, key: Any) -> Any:
    if isinstance(mapping, defaultdict) and not has(mapping, key):
        put(mapping, key, mapping.default_factory())  # type: ignore[misc]
    if (found := _look_up_now(mapping, key)) is not None:
        return found[0]
    if (place := _place_of(mapping, key)) < 0:
        raise KeyError(key)
    return _value_at(mapping, place, key)


@written_as(set.add)
def put(mapping: Any, key: Any, value: Any = None) -> None:
    if not _put_now(mapping, key, value):
        if (place := _place_of(mapping, key)) < 0:
            _add_entry(mapping, key, value)
        else:
            _set_value_at(mapping, place, key, value)


@written_as(set.remove)
def delete(mapping: Any, key: Any) -> None:
    if (place := _place_of(mapping, key)) < 0:
        raise KeyError(key)
    _remove_entry(mapping, place)


@written_as(set.discard)
def _discard(members: Any, key: Any) -> None:
    if has(members, key):
        delete(members, key)


@written_as(*methods("pop"))
def _pop(mapping: Any, key: Any, *default: Any) -> Any:
    if not has(mapping, key):
        return default[0]
    value = look_up(mapping, key)
    delete(mapping, key)
    return value


@written_as(*methods("setdefault"))
def _set_default(mapping: Any, key: Any, default: Any = None) -> Any:
    if not has(mapping, key):
        put(mapping, key, default)
    return look_up(mapping, key)


@written_as(*methods("clear", (*DICTS, set)))
def _clear(mapping: Any) -> None:
    while mapping:
        _remove_entry(mapping, len(mapping) - 1)


def members(mapping: Any) -> Iterator[Any]:
    """The keys, in the order in which they came."""
    if (known := _pairs_if_known(mapping)) is None:
        for place in range(len(mapping)):
            yield _key_at(mapping, place)
    else:
        for key, _ in known:
            yield key


def _items(mapping: Any) -> Iterator[Any]:
    if (known := _pairs_if_known(mapping)) is None:
        for place in range(len(mapping)):
            key = _key_at(mapping, place)
            yield key, _value_at(mapping, place, key)
    else:
        yield from known


@primitive()
def _view(generator: Value) -> Value:
    generator.is_view = True
    return generator


written_as(*methods("keys"))(lambda mapping: _view(members(mapping)))
written_as(*methods("items"))(lambda mapping: _view(_items(mapping)))
written_as(*methods("values"))(lambda mapping: _view(value for _, value in _items(mapping)))


@written_as(*methods("update"))
def update(mapping: Any, other: Any = (), /, **more: Any) -> None:
    for key, value in other.items() if isinstance(other, dict) else other:
        mapping[key] = value
    for key, value in more.items():
        mapping[key] = value


def _filled(mapping: Any, other: Any = (), /, **more: Any) -> Any:
    update(mapping, other, **more)
    return mapping


written_as(dict, dict.copy)(lambda other=(), /, **more: _filled(_empty(dict), other, **more))
written_as(OrderedDict, OrderedDict.copy)(lambda other=(), /, **more: _filled(_empty(OrderedDict), other, **more))
written_as(defaultdict)(lambda factory=None, other=(): _filled(_empty(defaultdict, factory), other))
written_as(dict.fromkeys)(lambda keys, value=None: dict.fromkeys(keys, value))


def in_any_order(items: Any) -> Any:
    """For what does not depend on the order, and so can take a set."""
    return members(items) if isinstance(items, SETS) else items


@written_as(set.update)
def _add_all(known: Any, items: Any) -> None:
    for item in in_any_order(items):
        put(known, item)


@written_as(set, set.copy)
def _set(items: Any = ()) -> Any:
    made = _empty(set)
    _add_all(made, items)
    return made


@written_as(set.union)
def union(a: Any, b: Any) -> Any:
    made = _set(a)
    _add_all(made, b)
    return made


written_as(set.intersection)(lambda a, b: {item for item in members(a) if item in b})
written_as(set.difference)(lambda a, b: {item for item in members(a) if item not in b})
written_as(set.issubset)(lambda a, b: all(item in b for item in members(a)))


def keywords_in(mapping: Value) -> dict[str, Value]:
    """For `f(**mapping)`."""
    entries = _known_entries(each(mapping, lambda one: one))
    return unsupported("a ** before a dict whose keys are not known") if entries is None else entries
