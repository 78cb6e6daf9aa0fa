"""Making arrays and NumPy's numbers."""

import math
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.arrays import Shape, as_array
from upswing.compiler.env_frontend.data.containers import is_sequence
from upswing.compiler.env_frontend.data.scalars import FLOAT, as_number, cast
from upswing.compiler.env_frontend.emit.ir import code
from upswing.compiler.env_frontend.emit.rules import rule, written_as
from upswing.compiler.env_frontend.emit.temporaries import new_array
from upswing.compiler.env_frontend.emit.values import DTYPES, NONE, Array, Const, Number, Value, is_none
from upswing.compiler.env_frontend.library.numpy_shapes import array_rule, with_shape

TRUE, FALSE, ZERO = Const(True), Const(False), Const(0)


def dtype_from(given: Value, default: Any = None) -> Any:
    return default if is_none(given) else np.dtype(given.value)


# From other values


@rule(np.array)
def _array(value: Value, dtype: Value = NONE, *, copy: Value = TRUE, ndmin: Value = ZERO) -> Value:
    def make(one: Value) -> Value:
        array = as_array(one, dtype_from(dtype))
        is_given = value.cls is np.ndarray and array.dtype == as_array(value).dtype
        code.guard(is_given or copy.value is not False, "copy=False where a copy is needed")
        if copy.value if is_given else array.sources is not None:
            array = arrays.copy_of(array)
        more = ndmin.value - len(array.shape)
        return array.view((1,) * more + array.shape, (0,) * more + array.strides) if more > 0 else array

    return arrays.with_arrays([value], make) if is_none(dtype) else make(value)


rule(np.asarray, np.asanyarray)(partial(_array, copy=NONE))
rule(np.copy)(lambda a: _array(a))
array_rule(np.ndarray.copy)(lambda array: arrays.copy_of(array))
written_as(np.ascontiguousarray)(lambda a, dtype=None: np.asarray(a, dtype).ravel().reshape(np.shape(a) or 1))
written_as(np.astype)(lambda x, dtype: x.astype(dtype))
written_as(np.fromiter)(lambda iter, dtype: np.array(list(iter), dtype))


@rule(np.ndarray.astype)
def _astype(value: Value, dtype: Value, *, copy: Value = TRUE) -> Value:
    if value.cls is np.ndarray:
        return _array(value, dtype, copy=TRUE if copy.value else NONE)
    return _number_of(np.dtype(dtype.value), value)


def _number_of(dtype: np.dtype, value: Value) -> Value:
    """`np.float32(value)` and its like, which make an array from a sequence."""
    number = as_number(value)
    return Number(cast(number, dtype), dtype.type) if number else _array(value, Const(dtype), copy=NONE)


for _cls, _dtype in DTYPES.items():
    if issubclass(_cls, np.generic):
        rule(_cls)(partial(_number_of, _dtype))


@rule(np.result_type)
def result_type(*values: Value) -> Value:
    """Python's own numbers give way to the others' types."""

    def stand_in(value: Value) -> Any:
        if isinstance(value, Const) and isinstance(value.value, np.dtype | type):
            return value.value
        code.guard(not is_sequence(value), "a list where a dtype belongs")
        return arrays.class_of_entries(arrays.as_operand(value))()

    return Const(np.result_type(*map(stand_in, values)))


# Filled with one number


@rule(np.zeros, np.empty)
def _zeros(shape: Value, dtype: Value = NONE) -> Value:
    """What `empty` leaves is zero too, so that a step that is played again gives the same."""

    def make(sizes: Shape) -> Array:
        made = new_array(dtype_from(dtype, FLOAT), sizes)
        code.clear(made.data, made.size * made.dtype.itemsize)
        return made

    return with_shape(shape, make)


@written_as(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    made = np.empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype)
    made[...] = fill_value
    return made


@written_as(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return np.zeros(np.shape(a) if shape is None else shape, np.asarray(a).dtype if dtype is None else dtype)


@written_as(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.full(np.shape(a), fill_value, np.asarray(a).dtype if dtype is None else dtype)


written_as(np.ones)(lambda shape, dtype=None: np.full(shape, 1, float if dtype is None else dtype))
written_as(np.ones_like)(lambda a, dtype=None: np.full_like(a, 1, dtype))

# Ranges and patterns


@written_as(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    made = np.empty(
        max(0, math.ceil((stop - start) / step)), np.result_type(int, start, stop, step) if dtype is None else dtype
    )
    first, second = made.dtype.type(start), made.dtype.type(start + step)
    for k in range(len(made)):  # NumPy takes the step from the first two, once those are rounded.
        made[k] = second if k == 1 else first + k * (second - first)
    return made


@written_as(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    assert num > 1 and np.ndim(start) == np.ndim(stop) == 0
    exact = np.result_type(start, stop, 1.0)
    step = (exact.type(stop) - exact.type(start)) / (num - 1 if endpoint else num)
    made = np.arange(num).astype(exact) * step + start
    if endpoint:
        made[-1] = stop
    return made if dtype is None else (np.floor(made) if np.dtype(dtype).kind in "iu" else made).astype(dtype)


@written_as(np.eye)
def _eye(N: int, M: Any = None, k: int = 0, dtype: Any = float) -> Any:
    made = np.zeros((N, N if M is None else M), dtype)
    made.diagonal(k)[...] = 1
    return made


written_as(np.identity)(lambda n, dtype=None: np.eye(n, dtype=dtype))


@written_as(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    v = np.asarray(v)
    if v.ndim != 1:
        return v.diagonal(k)
    made = np.zeros((len(v) + abs(k), len(v) + abs(k)), v.dtype)
    made.diagonal(k)[...] = v
    return made


@written_as(np.tri)
def _tri(N: int, M: Any = None, k: int = 0, dtype: Any = float) -> Any:
    return (np.arange(N)[:, None] >= np.arange(N if M is None else M) - k).astype(dtype)


def _is_lower(m: Any, k: int) -> Any:
    return np.tri(np.shape(m)[-2], np.shape(m)[-1], k, bool)


written_as(np.tril)(lambda m, k=0: np.where(_is_lower(m, k), m, np.zeros_like(m)))
written_as(np.triu)(lambda m, k=0: np.where(_is_lower(m, k - 1), np.zeros_like(m), m))


@written_as(np.meshgrid)
def _meshgrid(x: Any, y: Any, *, indexing: str = "xy") -> Any:
    assert indexing in ("xy", "ij")
    x, y = (np.ravel(x)[:, None], np.ravel(y)) if indexing == "ij" else (np.ravel(x), np.ravel(y)[:, None])
    shape = np.shape(x == y)
    return np.broadcast_to(x, shape).copy(), np.broadcast_to(y, shape).copy()


@written_as(np.indices)
def _indices(dimensions: Any) -> Any:
    rows, columns = dimensions
    return np.array(np.meshgrid(np.arange(rows), np.arange(columns), indexing="ij"))
