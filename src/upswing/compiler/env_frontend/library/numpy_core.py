"""The parts of NumPy that need loops or views of their own. `numpy_more` writes the rest in terms of these."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend import arrays, cells
from upswing.compiler.env_frontend.arrays import as_array, as_operand, class_of_entries, with_exact_dtype
from upswing.compiler.env_frontend.attributes import sizes
from upswing.compiler.env_frontend.containers import is_sequence, spread
from upswing.compiler.env_frontend.flow import each_of
from upswing.compiler.env_frontend.ir import Int, Local, code, equal, is_exactly, select, unsupported
from upswing.compiler.env_frontend.rules import call, constant, primitive, rule
from upswing.compiler.env_frontend.scalars import BOOL, FLOAT, as_index, as_number, compute, converted, in_numpy
from upswing.compiler.env_frontend.values import (
    DTYPES,
    NONE,
    Array,
    Const,
    Number,
    Record,
    Value,
    integer,
    is_none,
    llvm_type,
)

TRUE, FALSE = Const(True), Const(False)


def both(name: str) -> tuple[Any, Any]:
    """NumPy's function, and the method of the same name."""
    return getattr(np, name), getattr(np.ndarray, name)


def dtype_from(given: Value) -> np.dtype | None:
    return None if is_none(given) else np.dtype(given.value)


def _with_shape(given: Value, then: Any) -> Value:
    parts = spread(given) if is_sequence(given) or not as_number(given) else [given]
    return each_of(parts, lambda *chosen: then([as_index(size) for size in chosen]))


def _axes(given: Value, array: Array) -> list[int]:
    every = range(len(array.shape))
    return list(every) if is_none(given) else [every[axis] for axis in np.atleast_1d(constant(given))]


# Making arrays


@rule(np.array)
def _array(value: Value, dtype: Value = NONE, *, copy: Value = TRUE, ndmin: Value = Const(0)) -> Value:  # noqa: B008
    def make(one: Value) -> Value:
        array = as_array(one, dtype_from(dtype))
        if copy.value and one.cls is np.ndarray and array.dtype == as_array(one).dtype:
            array = arrays.copy_of(array)
        more = max(0, ndmin.value - len(array.shape))
        return array.view((1,) * more + array.shape, (0,) * more + array.strides) if more else array

    return with_exact_dtype(value, make) if is_none(dtype) else make(value)


rule(np.asarray, np.asanyarray, np.ascontiguousarray)(partial(_array, copy=FALSE))
rule(*both("copy"))(_array)


@rule(np.ndarray.astype)
def _astype(value: Value, dtype: Value, *, copy: Value = TRUE) -> Value:
    return _array(value, dtype, copy=copy) if value.cls is np.ndarray else _cast(np.dtype(dtype.value), value)


def _cast(dtype: np.dtype, value: Value) -> Value:
    number = as_number(value)
    return Number(converted(number, dtype), dtype.type) if number else as_array(value, dtype)


for _cls, _dtype in DTYPES.items():
    if issubclass(_cls, np.generic):
        rule(_cls)(partial(_cast, _dtype))


@rule(np.zeros, np.empty)
def _zeros(shape: Value, dtype: Value = NONE) -> Value:
    def make(lengths: Sequence[Int]) -> Value:
        made = cells.new_array(dtype_from(dtype) or FLOAT, lengths)
        code.clear(made.data, made.size * made.dtype.itemsize)
        return made

    return _with_shape(shape, make)


# What an array knows of itself, and views of it

rule(np.ndarray.shape, np.shape)(lambda value: sizes(as_array(value).shape))
rule(np.ndarray.size, np.size)(lambda value: integer(as_array(value).size))
rule(np.ndarray.ndim, np.ndim)(lambda value: Const(0 if as_number(value) else len(as_array(value).shape)))
rule(np.ndarray.dtype)(lambda value: Const(DTYPES[class_of_entries(as_operand(value))]))
rule(np.isscalar)(lambda value: Const(value.cls in DTYPES or value.cls is str))


@rule(*both("transpose"), np.ndarray.T)
def _transpose(value: Value, *order: Value, axes: Value = NONE) -> Value:
    array, given = as_array(value), Record(order) if len(order) > 1 else order[0] if order else axes
    return arrays.transposed(array, _axes(given, array)[:: -1 if is_none(given) else 1])


@rule(*both("reshape"))
def _reshape(value: Value, *shape: Value) -> Value:
    return _with_shape(shape[0] if len(shape) == 1 else Record(shape), partial(arrays.reshaped, as_array(value)))


@rule(*both("ravel"))
def _ravel(value: Value) -> Value:
    flat = arrays.reshaped(as_array(value), [-1] if isinstance(as_array(value).size, int) else [as_array(value).size])
    return (
        flat
        if not isinstance(flat, Array) or is_exactly(flat.strides[0], flat.dtype.itemsize)
        else arrays.copy_of(flat)
    )


@rule(*both("squeeze"))
def _squeeze(value: Value, axis: Value = NONE) -> Value:
    array = as_array(value)
    if is_none(axis) and not all(isinstance(size, int) for size in array.shape):
        unsupported("squeezing an array whose shape varies")
    gone = [k for k in _axes(axis, array) if not is_none(axis) or is_exactly(array.shape[k], 1)]
    for k in gone:
        code.guard(equal(array.shape[k], 1), "squeezing an axis that is longer than 1")
    return arrays.transposed(array, [k for k in range(len(array.shape)) if k not in gone])


@rule(np.broadcast_to)
def _broadcast_to(value: Value, shape: Value) -> Value:
    return _with_shape(shape, lambda lengths: arrays.broadcast(as_array(value), lengths))


@rule(np.ndarray.item)
def _item(value: Value, *index: Value) -> Value:
    array = as_array(call(operator.getitem, _ravel(value), *index) if index else value)
    code.guard(equal(array.size, 1), "the item of an array that has several")
    cls = {"f": float, "b": bool}.get(array.dtype.kind, int)
    return Number(converted(arrays.entry(array, []), DTYPES[cls]), cls)


# Entry by entry


@rule(np.ufunc)
def _ufunc(ufunc: Value, *operands: Value, out: Value = NONE, dtype: Value = NONE) -> Value:
    if len(operands) > ufunc.value.nin:
        *given, out = operands
        operands = tuple(given)
    if not is_none(dtype):
        operands = tuple(_cast(np.dtype(dtype.value), operand) for operand in operands)
    result = arrays.elementwise(ufunc.value, *operands)
    if is_none(out):
        return result
    arrays.assign(arrays.changeable(out), result, may_overlap=False)
    return out


@rule(np.where)
def _where(condition: Value, *choices: Value) -> Value:
    if not choices:
        return _nonzero(condition)
    operands = [as_operand(choice) for choice in choices]
    classes = [class_of_entries(operand) for operand in operands]
    dtype = np.result_type(*(cls() if cls in (int, float) else DTYPES[cls] for cls in classes))

    def choose(holds: Value, then: Value, otherwise: Value) -> Value:
        return Number(select(converted(holds, BOOL), converted(then, dtype), converted(otherwise, dtype)), dtype.type)

    return arrays.mapped(choose, dtype, [as_operand(condition), *operands])


@rule(*both("nonzero"))
def _nonzero(value: Value) -> Value:
    return Record(tuple(arrays.nonzero(as_array(value))))


# Reductions


def _reduce(ufunc: Any, value: Value, axis: Value = NONE, dtype: Value = NONE, *, keepdims: Value = FALSE) -> Value:
    def reduce(one: Value) -> Value:
        array = as_array(one)
        result = dtype_from(dtype) or ufunc.reduce(np.zeros(1, array.dtype)).dtype
        return arrays.reduced(ufunc, array, _axes(axis, array), result, keepdims=keepdims.value)

    return with_exact_dtype(value, reduce)


for _name, _each in {"sum": np.add, "prod": np.multiply, "all": np.logical_and, "any": np.logical_or}.items():
    rule(*both(_name))(partial(_reduce, _each))
rule(*both("max"), np.amax)(partial(_reduce, np.maximum))
rule(*both("min"), np.amin)(partial(_reduce, np.minimum))


@rule(np.matmul, *both("dot"))
def _product(a: Value, b: Value) -> Value:
    if as_number(a) or as_number(b):
        return call(np.multiply, a, b)
    left, right = as_array(a), as_array(b)
    if max(len(left.shape), len(right.shape)) > 2:
        unsupported("a product of arrays with over two axes")
    code.guard(equal(left.shape[-1], right.shape[0]), "arrays whose shapes do not fit together")
    dtype, rows = np.result_type(left.dtype, right.dtype), len(left.shape) - 1
    made = cells.new_array(dtype, [*left.shape[:-1], *right.shape[1:]])
    with arrays.each_index(made.shape) as index:
        total = Local(llvm_type(dtype), converted(Const(0), dtype))
        with code.count_to(right.shape[0]) as k:
            term = in_numpy(
                np.multiply, arrays.entry(left, [*index[:rows], k]), arrays.entry(right, [k, *index[rows:]])
            )
            total.set(compute("add", dtype, [total.get(), term.reg]))
        code.store(arrays.address_in(made, index), total.get())
    return arrays.unwrapped(made)


@primitive()
def common_dtype(parts: Value) -> Value:
    """That of an array made from all of `parts`."""
    return Const(np.result_type(*arrays.dtypes_in(parts) or [FLOAT]))


@primitive()
def is_known(value: Value) -> Value:
    return Const(isinstance(value, Const))
