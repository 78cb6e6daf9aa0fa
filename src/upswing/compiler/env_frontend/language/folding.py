"""Calls that are made while compiling: of a function that is known to be pure, on plain data that is constant."""

import builtins
import enum
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.array_protocol import as_object_array
from upswing.compiler.env_frontend.data.containers import new_list
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.rules import NotConstantError, call, constant, tuple_of
from upswing.compiler.env_frontend.emit.values import Const, Foreign, Literal, Record, Value
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import Marker, Sources
from upswing.compiler.env_frontend.state.object_arrays import ObjectArray, as_entry, holds_objects

MOST_ITEMS = 64  # Of a list that is written out.
MAY_BE_CONSTANT = {Const, Literal, Record}
FUNCTIONS = {
    builtins: """abs all any ascii bin bool bytes chr divmod float format frozenset hex int issubclass len list max min
        oct ord pow range repr round slice sorted str sum tuple""",
    operator: """add and_ contains eq floordiv ge getitem gt index invert le lshift lt matmul mod mul ne neg or_ pos pow
        rshift sub truediv xor""",
    math: " ".join(name for name, each in vars(math).items() if callable(each) and not name.startswith("_")),
    np: "arange array asarray dtype eye finfo identity iinfo indices isscalar issubdtype promote_types tri",
}
PURE = {getattr(module, name) for module, names in FUNCTIONS.items() for name in names.split()} | {as_entry}
ALLOCATING = np.empty, np.full, np.zeros  # Arrays of numbers are quicker made than copied.
# The methods that change nothing are those that a read-only twin has too.
READ_ONLY: dict[type, type] = {list: tuple, set: frozenset, dict: MappingProxyType}
READ_ONLY |= {cls: cls for cls in (str, bytes, int, float, range, np.dtype, *READ_ONLY.values())}
ARRAY_METHODS = "astype copy flatten item tolist"  # Beside those that NumPy has as functions too.
PANDAS_METHODS = """__contains__ __getitem__ __len__ abs astype copy count cumsum diff dropna equals fillna get get_loc
    head idxmax idxmin max mean median min nunique pct_change quantile shift std sum tail to_dict to_list to_numpy
    tolist unique var"""
NO_OPERATORS = "annotate annotate_func format getnewargs hash init new replace repr str"


def is_pure(function: Any) -> bool:
    """NumPy's functions of arrays count, though some write to one: `fold` gives them arrays that are read-only."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__objclass__", None)
    if isinstance(function, type):
        return function in PURE or isinstance(function, enum.EnumType) or issubclass(function, np.number | np.bool_)
    if any(function is each for each in ALLOCATING):
        return True
    if isinstance(function, np.ufunc):
        return not all("O" in types for types in function.types)  # `frompyfunc` makes one of any function.
    if isinstance(function, type(np.sum)):
        return not name.startswith("save")
    if owner in READ_ONLY:
        return hasattr(READ_ONLY[owner], name)
    if owner in (np.ndarray, np.generic):
        return name in ARRAY_METHODS.split() or (name != "resize" and is_pure(getattr(np, name, None)))
    if isinstance(function, FunctionType):
        return function in PURE or (str(function.__module__).startswith("pandas.") and name in PANDAS_METHODS.split())
    return isinstance(function, type(abs)) and function in PURE


def fold(function: Any, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value | None:
    """The result of calling a pure function now, or None if it must be compiled."""
    if not MAY_BE_CONSTANT.issuperset(map(type, arguments)):
        return None
    sources: set[Any] = set()
    try:
        given = [constant(each, sources) for each in arguments]
        named = {name: constant(each, sources) for name, each in keywords.items()}
    except NotConstantError:
        return None
    if _is_better_compiled(function, given, named):
        return None
    is_look_up = function in (operator.getitem, len, bool) and bool(given)
    if is_look_up and (not isinstance(arguments[0], Const) or hasattr(given[0], "default_factory")):
        return None  # A list that is made here may yet be changed through its item, and a defaultdict adds one.
    # Looking an item up runs none of the items' code, and a table may be long.
    parts = [given[0], *_parts(given[1:])] if is_look_up else [*_parts([given, named])]
    if not all(map(_is_inert, parts)):
        return None
    try:
        with np.errstate(all="ignore"):
            result = function(*map(_read_only, given), **{name: _read_only(each) for name, each in named.items()})
    except Exception:
        return None
    if _is_huge(result) and any(map(_is_huge, given)):  # Or a number that only grows would be a new constant each walk.
        return None
    is_item = is_look_up and type(given[0]) is not np.ndarray and not isinstance(given[-1], slice)
    if is_item or any(map(objects.is_frame, parts)):
        return Const(result, frozenset(sources))
    return _value_of(result, parts, frozenset(sources))


def _is_better_compiled(function: Any, given: Sequence[Any], named: Mapping[str, Any]) -> bool:
    if function is operator.add and isinstance(given[0], str):  # `texts` sees to it that they stay few.
        return True
    if function in ALLOCATING:
        return not any(map(_names_objects, [*given[1:], *named.values()]))
    return bool(named.keys() & {"out", "inplace", "key"})


def _value_of(result: Any, given: Sequence[Any], sources: Sources) -> Value | None:
    """What is mutable is made anew each time, unless it is a part of what was `given`."""
    if objects.is_immutable(result) or isinstance(result, np.finfo | np.iinfo | slice):
        return Const(result, sources)
    if type(result) is np.ndarray:
        if any(type(each) is np.ndarray and objects.base_of(result) is objects.base_of(each) for each in given):
            return Const(result, sources)
        if holds_objects(result):
            return call(ObjectArray.copy, as_object_array(Const(result))) if _is_flat(result) else None
        return None if result.dtype.kind not in "biuf" else arrays.copy_of(cells.constant_array(Const(result)))
    if type(result) not in (list, tuple) or len(result) > MOST_ITEMS or any(result is each for each in given):
        return None
    if any(type(item) in objects.CONTAINERS for item in result):
        return None
    items = [_value_of(item, given, sources) for item in result]
    return None if None in items else new_list(items) if type(result) is list else tuple_of(items)


def _names_objects(given: Any) -> bool:
    """Whether a dtype or a value to fill with may lead to an array of texts or objects."""
    is_class = any(given is each for each in (None, object, str, bytes, np.object_, np.str_))
    return (
        is_class or isinstance(given, str | bytes | enum.Enum) or (isinstance(given, np.dtype) and given.kind in "OSU")
    )


def _is_huge(number: Any) -> bool:
    return type(number) is int and number.bit_length() > 64


def _is_flat(array: np.ndarray) -> bool:
    return array.ndim > 0 and objects.is_immutable(tuple(array.flat))


def _read_only(value: Any) -> Any:
    if type(value) is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return value


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if type(value) in objects.CONTAINERS or isinstance(value, tuple):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _parts(item)


def _is_inert(value: Any) -> bool:
    """Whether none of the user's code runs when it is used, and any change in it would be noticed."""
    cls: Any = type(value)
    if cls is np.ndarray:
        return bool(value.nbytes <= objects.SMALL_BYTES and value.dtype.kind != "O")
    if cls in objects.CONTAINERS or objects.is_frame(value) or isinstance(value, type | slice | np.finfo | np.iinfo):
        return True
    if callable(value) or isinstance(value, Marker | Foreign) or _has_own_operators(cls):
        return False
    return isinstance(value, tuple) or objects.is_immutable(value)


@functools.cache
def _has_own_operators(cls: type) -> bool:
    """As a named tuple or an enum may."""
    return any(
        isinstance(method, FunctionType) and method.__module__ != "enum"
        for base in cls.__mro__
        for name, method in vars(base).items()
        if name.startswith("__") and name.strip("_") not in NO_OPERATORS.split()
    )
