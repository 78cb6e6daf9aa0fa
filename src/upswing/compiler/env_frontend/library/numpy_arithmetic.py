"""NumPy's functions that work entry by entry."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data import arrays
from upswing.compiler.env_frontend.data.arrays import as_operand, class_of_entries, with_arrays
from upswing.compiler.env_frontend.data.scalars import BOOL, compute, converted, loop_of
from upswing.compiler.env_frontend.emit.flow import each
from upswing.compiler.env_frontend.emit.ir import code, select, unsupported
from upswing.compiler.env_frontend.emit.rules import call, primitive, rule, written_as
from upswing.compiler.env_frontend.emit.temporaries import new_array
from upswing.compiler.env_frontend.emit.values import DTYPES, NONE, Array, Const, Number, Value, is_none
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.library.numpy_creation import dtype_from, result_type
from upswing.compiler.env_frontend.library.numpy_indexing import on_axis
from upswing.compiler.env_frontend.library.numpy_shapes import both, with_shape

# Ufuncs that are no one instruction, by name, so that SciPy's need not be imported. They are given NumPy's numbers.
PLAIN_UFUNCS: dict[str, Callable[..., Any]] = {
    "sign": lambda x: 1 if x > 0 else -1 if x < 0 else 0 if x == 0 else x,
    "signbit": lambda x: np.copysign(1, x) < 0,
    "fmax": lambda x, y: x if x > y or y != y else y,
    "fmin": lambda x, y: x if x < y or y != y else y,
    "heaviside": lambda x, at_zero: at_zero if x == 0 else x if x != x else x > 0,
    "logaddexp": lambda x, y: x + math.log(2) if x == y else np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))),
    "reciprocal": lambda x: np.true_divide(1, x, dtype=x.dtype),
    "gcd": lambda x, y: math.gcd(x, y),
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "logit": lambda p: np.log(p) - np.log1p(-p) if abs(p - 0.5) > 0.2 else 2 * np.arctanh(2 * p - 1),
    "ndtr": lambda x: x if x != x else math.erfc(-float(x) * math.sqrt(0.5)) / 2,
    "xlogy": lambda x, y: 0 if x == 0 and y == y else x * np.log(y),
}


def _entrywise(function: Callable[..., Value], dtype: np.dtype, operands: list[Value], out: Value = NONE) -> Value:
    """A number if all the operands are."""
    if is_none(out):
        has_axes = any(isinstance(operand, Array) for operand in operands)
        return arrays.mapped(function, dtype, operands) if has_axes else function(*operands)
    target = arrays.changeable(out)
    if not np.can_cast(dtype, target.dtype, "same_kind"):
        unsupported(f"a result that does not fit an array of {target.dtype}")
    operands = [each if each is target else arrays.apart_from(target, each) for each in operands]
    return arrays.map_into(target, function, operands)


def _typed(number: Value, dtype: np.dtype) -> Number:
    return Number(converted(number, dtype), dtype.type)


def _call_plain(function: Value, dtype: np.dtype, *numbers: Value) -> Value:
    return each(walk.call(function, numbers, {}), lambda one: _typed(one, dtype))


@primitive()
def entrywise(function: Value, dtype: Value, *values: Value, shape: Value = NONE) -> Value:
    """A plain function of numbers as a ufunc, in one loop. With a `shape`, the values are broadcast to that."""
    result = np.dtype(dtype.value)

    def apply(*given: Value) -> Value:
        on_numbers, operands = partial(_call_plain, function, result), list(map(as_operand, given))
        if is_none(shape):
            return _entrywise(on_numbers, result, operands)
        return with_shape(shape, lambda sizes: arrays.map_into(new_array(result, sizes), on_numbers, operands))

    return with_arrays(values, apply)


@rule(np.ufunc)
def _ufunc(function: Value, *values: Value, out: Value = NONE, dtype: Value = NONE, where: Value = NONE) -> Value:
    ufunc, name = function.value, function.value.__name__
    if len(values) > ufunc.nin:
        values, (out,) = values[: ufunc.nin], values[ufunc.nin :]
    if not is_none(where):
        return call(_where_chosen, call(ufunc, *values, dtype=dtype), where, out)

    def apply(*given: Value) -> Value:
        operands = list(map(as_operand, given))
        working, result = loop_of(ufunc, tuple(map(class_of_entries, operands)), dtype_from(dtype))
        # For some powers of an array NumPy uses another ufunc, with other results for -inf and for booleans.
        power = getattr(operands[1], "value", None) if name == "power" and isinstance(operands[0], Array) else None
        code.guard(power != 2 or operands[0].dtype != BOOL, "the square of an array of booleans")

        def on_numbers(*numbers: Value) -> Value:
            if power == 0.5:
                return Number(compute("sqrt", working, [converted(numbers[0], working)]), result.type)
            if name in PLAIN_UFUNCS:
                return _call_plain(Const(PLAIN_UFUNCS[name]), result, *(_typed(each, working) for each in numbers))
            return Number(compute(name, working, [converted(each, working) for each in numbers]), result.type)

        return _entrywise(on_numbers, result, operands, out)

    return with_arrays(values, apply)


def _where_chosen(results: Any, where: Any, out: Any) -> Any:
    assert np.asarray(where).dtype == bool
    return np.positive(np.where(where, results, out), out)


@rule(np.where)
def _where(condition: Value, *choices: Value) -> Value:
    def apply(*given: Value) -> Value:
        operands = list(map(as_operand, given))
        dtype = result_type(*operands[1:]).value

        def choose(holds: Value, then: Value, otherwise: Value) -> Value:
            return Number(select(converted(holds, BOOL), *(converted(x, dtype) for x in (then, otherwise))), dtype.type)

        return arrays.mapped(choose, dtype, operands)

    return with_arrays([condition, *choices], apply) if choices else call(np.nonzero, condition)


@rule(*both("clip"))
def _clip(a: Value, a_min: Value = NONE, a_max: Value = NONE, out: Value = NONE, **named: Value) -> Value:
    limits = {"maximum": named.pop("min", a_min), "minimum": named.pop("max", a_max)}
    limits = {name: limit for name, limit in limits.items() if not is_none(limit)}
    if named:
        unsupported(f"clip with {', '.join(named)}")

    def apply(*given: Value) -> Value:
        operands = list(map(as_operand, given))
        dtype = result_type(Const(DTYPES[class_of_entries(operands[0])]), *operands[1:]).value

        def clip(number: Value, *bounds: Value) -> Value:
            reg = converted(number, dtype)
            for name, bound in zip(limits, bounds, strict=True):
                reg = compute(name, dtype, [converted(bound, dtype), reg])
            return Number(reg, dtype.type)

        return _entrywise(clip, dtype, operands, out)

    return with_arrays([a, *limits.values()], apply)


@written_as(*both("round"), np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    decimals = operator.index(decimals)
    if np.result_type(a if np.isscalar(a) else np.asarray(a)).kind != "f":
        assert decimals >= 0
        return np.positive(a)
    if not decimals:
        return np.rint(a)
    assert abs(decimals) <= 22
    scale = 10.0 ** abs(decimals)
    return np.rint(np.multiply(a, scale)) / scale if decimals > 0 else np.rint(np.divide(a, scale)) * scale


@written_as(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = np.asarray(x)
    if x.dtype.kind != "f":
        return x.copy()[()]
    most = np.finfo(x.dtype).max
    top, bottom = most if posinf is None else posinf, -most if neginf is None else neginf
    return entrywise(lambda y: y if np.isfinite(y) else top if y > 0 else bottom if y < 0 else nan, x.dtype, x)


@written_as(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return entrywise(
        lambda x, y: x == y or (abs(x - y * 1.0) <= atol + rtol * abs(y * 1.0) and np.isfinite(y)), bool, a, b
    )


written_as(np.allclose)(lambda a, b, rtol=1e-5, atol=1e-8: bool(np.isclose(a, b, rtol, atol).all()))
written_as(np.array_equal)(lambda a1, a2: np.shape(a1) == np.shape(a2) and bool(np.equal(a1, a2).all()))
written_as(np.isposinf)(lambda x: np.equal(x, np.inf))
written_as(np.isneginf)(lambda x: np.equal(x, -np.inf))
written_as(np.divmod)(lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)))


@written_as(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    assert len(condlist) == len(choicelist) > 0
    chosen = default
    for k in range(1, len(condlist) + 1):
        assert np.asarray(condlist[-k]).dtype == bool
        chosen = np.where(condlist[-k], choicelist[-k], chosen)
    return chosen


@written_as(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = np.asarray(a)
    assert n >= 0
    for _ in range(n):
        later, earlier = a[on_axis(a.ndim, axis, slice(1, None))], a[on_axis(a.ndim, axis, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@written_as(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    xs, ys = np.asarray(xp, float), np.asarray(fp, float)
    assert xs.shape == ys.shape == (len(xs),) and len(xs)

    def at(place: Any) -> Any:
        if place < xs[0]:
            return ys[0] if left is None else left
        if place > xs[-1]:
            return ys[-1] if right is None else right
        k = np.searchsorted(xs, place, "right") - 1
        found = ys[k] if place == xs[k] else (ys[k + 1] - ys[k]) / (xs[k + 1] - xs[k]) * (place - xs[k]) + ys[k]
        assert found == found
        return found

    return entrywise(at, float, np.asarray(x, float))


@written_as(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    total = np.zeros_like(x)
    for factor in np.asarray(p):
        total = total * x + factor
    return total
