"""Where a call of NumPy's is not about numbers: it is of an array of texts or objects, or a class takes it over."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.containers import known_items
from upswing.compiler.env_frontend.data.dicts import new_dict
from upswing.compiler.env_frontend.emit.ir import code
from upswing.compiler.env_frontend.emit.rules import call
from upswing.compiler.env_frontend.emit.values import Const, Literal, Record, Ref, Union, Value
from upswing.compiler.env_frontend.emit.walk import read, walk
from upswing.compiler.env_frontend.language.fields import is_stand_in, method_of
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import ListKind
from upswing.compiler.env_frontend.state.object_arrays import JOINS, ObjectArray, Store, array_of, holds_objects

MAKERS = np.array, np.asarray
MOST_AXES = 3


def as_object_array(value: Value) -> Value:
    """A constant array of texts or objects, ready to be read at run time. Anything else stays as it is."""
    if not (isinstance(value, Const) and holds_objects(value.value) and value.value.ndim):
        return value
    array = value.value
    code.guard(bool(value.sources) or array.nbytes <= objects.SMALL_BYTES, "a large shared array of texts or objects")
    known = ("objects", array.dtype, array.shape, array.tobytes())  # Each walk may make the array anew.
    store, places = walk.inference.at(
        known, lambda: (Store(list(array.flat)), np.arange(array.size).reshape(array.shape))
    )
    return Record((Const(store, value.sources), Const(places), Const(array.dtype)), ObjectArray)


def take_over(function: Any, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value | None:
    """The result, or None if the call is for NumPy's own rules."""
    first = arguments[0]
    first = (known_items(first) or [first])[0] if function in JOINS and not isinstance(first, Union) else first
    if isinstance(first, Union):
        return None
    if function in MAKERS and first.cls is list:
        return _from_lists(*arguments, **keywords) if keywords.keys() <= {"dtype"} else None
    method = method_of(first := as_object_array(first), "__array_function__")
    if not method or (function in MAKERS and first.cls is not ObjectArray):
        return None
    named = new_dict([(Const(name), value) for name, value in keywords.items()])
    return call(method, first, Const(function), Const((first.cls,)), Record(tuple(arguments)), named)


def _from_lists(lists: Value, dtype: Value = None) -> Value | None:
    """Of texts that are all equally long, or of objects that NumPy does not look into."""
    leaves, axes = [lists], 0
    while leaves and all(leaf.cls is list for leaf in leaves) and axes < MOST_AXES:
        leaves, axes = [inner for leaf in leaves for inner in _items_of(leaf)], axes + 1
    widths = {len(leaf.value) if leaf.cls is str else 0 for leaf in leaves}
    if dtype is None and len(widths) == 1 and all(widths):
        return call(array_of, lists, Const(axes), Const(np.dtype((str, widths.pop()))))
    is_asked_for = isinstance(dtype, Const) and dtype.value is object
    if leaves and (is_asked_for or dtype is None) and all(_is_opaque(leaf.cls) for leaf in leaves):
        return call(array_of, lists, Const(axes), Const(np.dtype(object)))
    return None


def _items_of(items: Any) -> list[Any]:
    """Values, or the kinds that they may have."""
    if isinstance(items, Literal):
        return [one for item in read(items) for one in (item.kinds if isinstance(item, Union) else [item])]
    kind = items.kind if isinstance(items, Ref) else items
    return kind.items.kinds() if isinstance(kind, ListKind) else [Const(item) for item in items.value]


def _is_opaque(cls: type) -> bool:
    is_array_like = any(name in vars(base) for base in cls.__mro__ for name in ("__getitem__", "__array__"))
    return cls is type(None) or (objects.is_plain(cls) and not is_stand_in(cls) and not is_array_like)
