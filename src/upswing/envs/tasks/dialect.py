"""Everyday NumPy and Python that Numba lacks, added so that a task runs compiled as it does in plain Python.

The random draws take the same numbers from a `Generator` as NumPy's do.
"""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import intrinsic, models, overload, overload_method, register_jitable, register_model
from numba.np.numpy_support import is_nonelike
from numba.np.random.generator_core import NumPyRandomGeneratorTypeModel


@overload(np.clip, strict=False)
def _clip_a_number(a: Any, a_min: Any, a_max: Any) -> Any:
    if not isinstance(a, types.Number):
        return None
    if is_nonelike(a_min):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if is_nonelike(a_max):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


@overload_method(types.Number, "clip", strict=False)
@overload(np.clip, strict=False)
def _clip_by_keyword(a: Any, min: Any = None, max: Any = None) -> Any:
    return lambda a, min=None, max=None: np.clip(a, a_min=min, a_max=max)


@overload(operator.setitem, strict=False)
def _fill_from_mixed_numbers(array: Any, where: Any, values: Any) -> Any:
    """As in `obs[:] = x, 1, y > 0`."""
    if not (isinstance(array, types.Array) and isinstance(values, types.Tuple) and len(values)):
        return None
    if not all(isinstance(value, types.Number | types.Boolean) for value in values):
        return None

    def fill(array: Any, where: Any, values: Any) -> None:
        array[where] = _as_floats(values)

    return fill


@intrinsic
def _as_floats(_: Any, values: Any) -> Any:
    floats = types.UniTuple(types.float64, len(values))
    return floats(values), lambda context, builder, signature, given: context.cast(builder, given[0], values, floats)


class _FullerGenerator(types.NumPyRandomGeneratorType):
    """A kind of its own, since a method that Numba's generator has already cannot be given other arguments."""


register_model(_FullerGenerator)(NumPyRandomGeneratorTypeModel)


def fuller(rng: Any) -> Any:
    """`rng`, which in compiled code gains the methods below."""
    return rng


@overload(fuller, strict=False)
def _fuller(rng: Any) -> Any:
    kind = _FullerGenerator("Generator")
    return lambda rng: _recast(rng, kind)


def dense(row: Any) -> Any:
    """`row`, whose entries lie side by side. Compiled code is told so if it has one axis, and can then reshape it."""
    return row


@overload(dense, strict=False)
def _dense(row: Any) -> Any:
    kind = row.copy(layout="C") if row.ndim == 1 else row
    return lambda row: _recast(row, kind)


@intrinsic
def _recast(_: Any, value: Any, kind: Any) -> Any:
    """`value` as another type that has the same fields."""
    return kind.instance_type(value, kind), lambda context, builder, signature, given: given[0]


@overload_method(_FullerGenerator, "integers", strict=False)
def _integers(
    rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: Any = False
) -> Any:
    """Numba's own wants both bounds, and as integers, whereas a task's `state` holds floats."""
    kind = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")

    def integers(
        rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: Any = False
    ) -> Any:
        first, stop = (0, int(low)) if high is None else (int(low), int(high))
        return _recast(rng, kind).integers(first, stop, size, dtype, endpoint)

    return integers


@overload_method(_FullerGenerator, "choice", strict=False)
def _choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    if not (is_nonelike(size) or isinstance(size, types.Integer | int)):
        raise TypingError("choice takes one number as its size.")
    if isinstance(a, types.RangeType):
        return lambda rng, a, size=None, replace=True, p=None: rng.choice(np.array(list(a)), size, replace, p)
    if isinstance(a, types.Integer) and is_nonelike(size):
        return lambda rng, a, size=None, replace=True, p=None: _draw(rng, a, 1, replace, p)[0]
    if isinstance(a, types.Integer):
        return lambda rng, a, size=None, replace=True, p=None: _draw(rng, a, size, replace, p)
    if is_nonelike(size):
        return lambda rng, a, size=None, replace=True, p=None: a[_draw(rng, len(a), 1, replace, p)[0]]
    return lambda rng, a, size=None, replace=True, p=None: np.asarray(a)[_draw(rng, len(a), size, replace, p)]


@register_jitable
def _draw(rng: Any, count: int, size: int, replace: bool, p: Any) -> Any:
    """`size` indexes below `count`."""
    drawn = np.empty(size, np.int64)
    if p is not None:
        total = 0.0
        for chance in p:
            total += chance
        if len(p) != count or abs(total - 1) > 1e-3 or (size > 1 and not replace):
            raise ValueError("p must sum to 1 over the choices, and cannot be drawn from without replacement.")
        for i in range(size):
            drawn[i], left = 0, rng.random() * total - p[0]
            while left >= 0 and drawn[i] < count - 1:
                drawn[i] += 1
                left -= p[drawn[i]]
    elif replace:
        for i in range(size):
            drawn[i] = rng.integers(0, count)
    else:  # Floyd's sample, then a shuffle.
        for i in range(size):
            drawn[i] = rng.integers(0, count - size + i + 1)
            for earlier in range(i):
                if drawn[earlier] == drawn[i]:
                    drawn[i] = count - size + i
        for i in range(size - 1, 0, -1):
            other = rng.integers(0, i + 1)
            drawn[i], drawn[other] = drawn[other], drawn[i]
    return drawn


class ConstantDict:
    """A dict of constants, for compiled code to look things up in."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._numba_type_ = _TableType(entries)


class _TableType(types.Dummy):
    def __init__(self, entries: dict[Any, Any]) -> None:
        self.entries = entries
        super().__init__("dict")

    @property
    def key(self) -> int:
        return id(self.entries)


register_model(_TableType)(models.OpaqueModel)


@overload(operator.getitem, strict=False, prefer_literal=True)
def _look_up(table: Any, key: Any) -> Any:
    if not isinstance(table, _TableType):
        return None
    if isinstance(key, types.Literal) and key.literal_value in table.entries:
        value = table.entries[key.literal_value]  # By a fixed key, the values may be of mixed types.
        return lambda table, key: value
    keys, values = tuple(table.entries), alike(tuple(table.entries.values()))
    return lambda table, key: values[_index(keys, key)]


@register_jitable
def _index(keys: Any, key: Any) -> int:
    for i in range(len(keys)):
        if keys[i] == key:
            return i
    raise KeyError


@overload_method(_TableType, "get", strict=False)
def _get(table: Any, key: Any, default: Any = None) -> Any:
    return lambda table, key, default=None: table[key] if key in table else default  # noqa: SIM401


@overload(operator.contains, strict=False)
def _has(table: Any, key: Any) -> Any:
    if not isinstance(table, _TableType):
        return None
    keys = tuple(table.entries)
    return lambda table, key: key in keys


def alike(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """`items` with all numbers as floats if any is one, since only a tuple of one type can take a varying index."""

    def numbers(item: Any) -> list[Any]:
        return [number for part in item for number in numbers(part)] if type(item) is tuple else [item]

    def floats(item: Any) -> Any:
        return tuple(map(floats, item)) if type(item) is tuple else float(item)

    return floats(items) if set(map(type, numbers(items))) == {int, float} else items
