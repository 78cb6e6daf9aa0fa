"""What an array knows of itself, and the views that show its entries in another shape or order."""

import math
import numbers
import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.arrays import Shape, as_array, copy_of, transposed, with_arrays
from upswing.compiler.env_frontend.data.containers import is_sequence, spread
from upswing.compiler.env_frontend.data.scalars import as_index, as_number, converted, number_from
from upswing.compiler.env_frontend.emit.flow import branch, each_of
from upswing.compiler.env_frontend.emit.ir import code, equal, is_below, is_exactly, less, negated, select, unsupported
from upswing.compiler.env_frontend.emit.rules import call, constant, rule, tuple_of, written_as
from upswing.compiler.env_frontend.emit.values import (
    DTYPES,
    NONE,
    Array,
    Const,
    Number,
    Record,
    Value,
    integer,
    is_none,
)
from upswing.compiler.env_frontend.language.fields import class_of


def both(name: str) -> tuple[Any, Any]:
    """NumPy's function, and the method of the same name."""
    return getattr(np, name), getattr(np.ndarray, name)


def array_rule(*functions: Any) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """A `rule` whose first argument is made an array. As in NumPy, a number of its own gives a number back."""

    def register(apply: Callable[..., Value]) -> Callable[..., Value]:
        @rule(*functions)
        @wraps(apply)
        def on_array(a: Value, *arguments: Value, **keywords: Value) -> Value:
            given = a if is_sequence(a) or a.cls is np.ndarray else arrays.as_operand(a)
            result = with_arrays([given], lambda one: apply(as_array(one), *arguments, **keywords))
            return arrays.unwrapped(result) if issubclass(a.cls, np.generic) and isinstance(result, Array) else result

        return on_array

    return register


def with_shape(given: Value, then: Callable[[Shape], Value]) -> Value:
    def checked(*sizes: Value) -> Value:
        code.guard(all(size.cls is not bool for size in sizes), "True or False as a size")
        return then(list(map(as_index, sizes)))

    return each_of([given] if as_number(given) else spread(given), checked)


def axes_from(given: Value, array: Array) -> tuple[int, ...]:
    return tuple(range(len(array.shape))) if is_none(given) else normalize_axis_tuple(constant(given), len(array.shape))


rule(np.ndarray.shape, np.shape)(lambda a: tuple_of([integer(size) for size in arrays.shape_of(a)]))
rule(np.ndarray.size, np.size)(lambda a: integer(math.prod(arrays.shape_of(a))))
rule(np.ndarray.ndim, np.ndim)(lambda a: Const(len(arrays.shape_of(a))))
rule(np.ndarray.dtype)(lambda a: Const(DTYPES[arrays.class_of_entries(arrays.as_operand(a))]))
rule(np.isscalar)(lambda element: Const(issubclass(class_of(element), (*np.ScalarType, np.generic, numbers.Number))))


@rule(np.ndarray.item)
def _item(a: Value, *index: Value) -> Value:
    if index:
        a = call(operator.getitem, a if len(index) > 1 else call(np.ravel, a), Record(index))
        return _item(number_from(a))
    if not (number := as_number(a)):
        code.guard(equal(as_array(a).size, 1), "the item of an array that has several")
        number = arrays.entry(as_array(a), [])
    cls = {"f": float, "b": bool}.get(DTYPES[number.cls].kind, int)
    return Number(converted(number, DTYPES[cls]), cls)


@written_as(np.ndarray.tolist)
def _to_list(a: Any) -> Any:
    return [row.tolist() for row in a] if a.ndim else a.item()


# Other shapes


def reshaped(array: Array, shape: Shape) -> Value:
    """A view where NumPy gives one, and otherwise a copy."""
    if any(is_exactly(size, -1) for size in shape):
        others = math.prod(size for size in shape if not is_exactly(size, -1))
        code.guard(less(0, others) & (sum(is_exactly(size, -1) for size in shape) == 1), "a shape that does not fit")
        shape = [array.size // others if is_exactly(size, -1) else size for size in shape]
    _require_sizes(shape)
    code.guard(equal(math.prod(shape), array.size), "a shape that does not fit")

    def spaced(source: Array, step: Any) -> Array:
        return source.view(shape, [step * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    step, is_even = arrays.spacing(array)
    if is_even is not True and len(shape) > 1:
        if not all(isinstance(each, int) for each in (*array.shape, *array.strides, *shape)):
            code.guard(is_even, "a new shape for a part of an array whose own shape varies")
        elif strides := _strides_of_view(array, shape):
            return array.view(shape, strides)
    return branch(is_even, lambda: spaced(array, step), lambda: spaced(copy_of(array), array.dtype.itemsize))


def _require_sizes(shape: Shape) -> None:
    for size in shape:
        code.guard(is_below(size, 2**24), "an array of a negative or huge size")


def _strides_of_view(array: Array, shape: Shape) -> tuple[int, ...] | None:
    """NumPy is asked about an array that has the same layout and no memory."""
    try:
        return np.reshape(as_strided(np.empty(1, array.dtype), array.shape, array.strides), shape, copy=False).strides
    except ValueError:
        return None


@array_rule(*both("reshape"))
def _reshape(array: Array, *sizes: Value, shape: Value = NONE) -> Value:
    return with_shape(Record(sizes) if len(sizes) > 1 else sizes[0] if sizes else shape, partial(reshaped, array))


@array_rule(np.ndarray.flatten)
def _flatten(array: Array) -> Value:
    return copy_of(array).view([array.size], [array.dtype.itemsize])


@array_rule(*both("ravel"))
def _ravel(array: Array) -> Value:
    as_it_lies = array.view([array.size], [array.dtype.itemsize])
    return branch(arrays.is_contiguous(array), lambda: as_it_lies, lambda: _flatten(array))


def flat_unless(axis: Any, a: Any) -> Any:
    """The array that a function works on, which is flat if no axis is given."""
    return np.ravel(a) if axis is None else np.swapaxes(a, axis, axis)


@array_rule(np.ndarray.flat)
def _flat(array: Array) -> Value:
    """A view stands in for NumPy's iterator."""
    step, is_even = arrays.spacing(array)
    code.guard(is_even, "`flat` of a part of an array")
    return array.view([array.size], [step])


@array_rule(*both("squeeze"))
def _squeeze(array: Array, axis: Value = NONE) -> Value:
    gone = [k for k in axes_from(axis, array) if not is_none(axis) or is_exactly(array.shape[k], 1)]
    for k in axes_from(axis, array):  # A size that varies is taken not to be 1.
        is_one = equal(array.shape[k], 1)
        code.guard(is_one if k in gone else negated(is_one), "squeezing an axis whose size varies or is not 1")
    return transposed(array, [k for k in range(len(array.shape)) if k not in gone])


@rule(np.expand_dims)
def _expand_dims(a: Value, axis: Value) -> Value:
    def expand(array: Array) -> Value:
        k = normalize_axis_index(constant(axis), len(array.shape) + 1)
        return array.view((*array.shape[:k], 1, *array.shape[k:]), (*array.strides[:k], 0, *array.strides[k:]))

    return with_arrays([a], lambda one: expand(as_array(one)))


@rule(np.broadcast_to)
def _broadcast_to(array: Value, shape: Value) -> Value:
    def stretch(one: Value, sizes: Shape) -> Value:
        _require_sizes(sizes)
        return arrays.broadcast(as_array(one), sizes)

    return with_arrays([array], lambda one: with_shape(shape, partial(stretch, one)))


written_as(np.atleast_1d)(lambda a: np.array(a, copy=None, ndmin=1))
written_as(np.atleast_2d)(lambda a: np.array(a, copy=None, ndmin=2))

# Other orders


@array_rule(*both("transpose"), np.ndarray.T)
def _transpose(array: Array, *order: Value, axes: Value = NONE) -> Value:
    given = Record(order) if len(order) > 1 else order[0] if order else axes
    if len(chosen := axes_from(given, array)) != len(array.shape):
        unsupported("an order that leaves out an axis")
    return transposed(array, chosen[::-1] if is_none(given) else chosen)


@array_rule(np.moveaxis)
def _move_axis(array: Array, source: Value, destination: Value) -> Value:
    (moved,), (place,) = axes_from(source, array), axes_from(destination, array)
    others = [axis for axis in range(len(array.shape)) if axis != moved]
    return transposed(array, [*others[:place], moved, *others[place:]])


@array_rule(*both("swapaxes"))
def _swap_axes(array: Array, axis1: Value, axis2: Value) -> Value:
    (one,), (other,) = axes_from(axis1, array), axes_from(axis2, array)
    return transposed(array, [{one: other, other: one}.get(axis, axis) for axis in range(len(array.shape))])


@array_rule(np.flip)
def _flip(array: Array, axis: Value = NONE) -> Value:
    flipped = axes_from(axis, array)
    key = tuple(slice(None, None, -1 if k in flipped else 1) for k in range(len(array.shape)))
    return call(operator.getitem, array, Const(key))


written_as(np.fliplr)(lambda m: np.flip(m, 1))
written_as(np.flipud)(lambda m: np.flip(m, 0))


@written_as(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    if k % 2:
        return np.swapaxes(np.flip(m, axes[1]) if k % 4 == 1 else np.flip(m, axes[0]), *axes)
    return np.flip(m, axes) if k % 4 else np.flip(np.flip(m, axes), axes)


@array_rule(*both("diagonal"))
def _diagonal(array: Array, offset: Value = NONE) -> Value:
    (rows, columns), (down, across) = array.shape, array.strides
    k = 0 if is_none(offset) else as_index(offset)
    below, beside = select(less(k, 0), 0 - k, 0), select(less(k, 0), 0, k)
    size = select(less(rows - below, columns - beside), rows - below, columns - beside)
    return array.view([select(less(size, 0), 0, size)], [down + across], below * down + beside * across)
