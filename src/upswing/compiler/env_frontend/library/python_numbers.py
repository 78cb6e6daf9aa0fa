"""`math`, `round` and the methods of Python's numbers."""

import functools
import math
import operator
from functools import partial
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.scalars import FLOAT, INT, LIBM, compute, converted, number_from, require_finite
from upswing.compiler.env_frontend.emit.rules import call, primitive, rule, written_as
from upswing.compiler.env_frontend.emit.values import DTYPES, Number, Value

RENAMED = {"power": "pow", "gammaln": "lgamma"}  # Apart from `asin` and its like, which NumPy calls `arcsin`.


def _on_reals(name: str, cls: type, *values: Value) -> Number:
    return Number(compute(name, FLOAT, [converted(number_from(value), FLOAT) for value in values]), cls)


def _finite(name: str, *values: Value) -> Value:
    """As a rule Python raises where the result would not be."""
    result = _on_reals(name, float, *values)
    require_finite(result.reg)
    return result


def _whole(name: str, value: Value) -> Value:
    number = number_from(value)
    return Number(converted(_on_reals(name, float, number) if DTYPES[number.cls].kind == "f" else number, INT), int)


for _name in ("floor", "ceil", "trunc"):
    rule(getattr(math, _name))(partial(_whole, _name))
for _name in ("isnan", "isinf", "isfinite"):
    rule(getattr(math, _name))(partial(_on_reals, _name, bool))
for _name in {*LIBM, "degrees", "radians"} - {"floor", "ceil", "trunc", "log", "hypot"}:
    if _function := getattr(math, RENAMED.get(_name, _name.replace("arc", "a")), None):
        rule(_function)(partial(_finite, _name))

_nearest = primitive()(partial(_whole, "rint"))
_multiply_add = primitive()(partial(_on_reals, "fma", float))


@rule(math.log)
def _log(value: Value, *base: Value) -> Value:
    return call(operator.truediv, _finite("log", value), _finite("log", *base)) if base else _finite("log", value)


@rule(math.hypot)
def _hypot(first: Value, *others: Value) -> Value:
    return functools.reduce(partial(_finite, "hypot"), others, _finite("fabs", first))


@written_as(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    if not isinstance(number, int | float | np.number):
        return number.__round__() if ndigits is None else number.__round__(ndigits)
    if ndigits is None:
        return _nearest(number)
    if isinstance(number, np.generic):
        return np.round(number, ndigits)
    if isinstance(number, int):
        assert ndigits >= 0
        return int(number)
    assert 0 <= operator.index(ndigits) <= 22  # The powers of ten that a float holds.
    scale = 10.0 ** int(ndigits)
    scaled = number * scale
    assert abs(scaled) < 2.0**52
    # The product may have been rounded to a tie that the exact one is not.
    if abs(scaled - math.trunc(scaled)) == 0.5 and (lost := _multiply_add(number, scale, -scaled)):
        scaled += math.copysign(0.5, lost)
    return math.copysign(_nearest(scaled) / scale, number)


@written_as(math.fsum)
def _exact_sum(items: Any) -> float:
    """Neumaier's: what each addition loses is summed on the side."""
    total = lost = 0.0
    for item in items:
        larger, smaller = (total, float(item)) if abs(total) >= abs(float(item)) else (float(item), total)
        total = larger + smaller
        lost += larger - total + smaller
    assert math.isfinite(total)
    return total + lost


@written_as(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    assert rel_tol >= 0 and abs_tol >= 0
    a, b = float(a), float(b)
    return bool(a == b or (math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))


@written_as(math.dist)
def _distance(p: Any, q: Any) -> float:
    assert len(p) == len(q)
    distance = 0.0
    for k in range(len(p)):
        distance = math.hypot(distance, float(p[k]) - float(q[k]))
    return distance


@written_as(math.gcd)
def _gcd(a: int, b: int) -> int:
    a, b = abs(operator.index(a)), abs(operator.index(b))
    while b:
        a, b = b, a % b
    return a


@written_as(math.comb)
def _comb(n: int, k: int) -> int:
    n, k, ways = operator.index(n), operator.index(k), 1
    assert n >= 0 and k >= 0
    for taken in range(min(k, n - k)):
        ways = ways * (n - taken) // (taken + 1)
    return ways if k <= n else 0


@written_as(math.factorial)
def _factorial(n: int) -> int:
    assert n >= 0
    return math.prod(range(1, operator.index(n) + 1))


@written_as(math.isqrt)
def _isqrt(n: int) -> int:
    assert operator.index(n) < 2**52
    return int(math.sqrt(n))


@written_as(int.bit_length)
def _bit_length(number: int) -> int:
    bits, number = 0, abs(number)
    while number:
        bits, number = bits + 1, number >> 1
    return bits


@written_as(int.bit_count)
def _bit_count(number: int) -> int:
    ones, number = 0, abs(number)
    while number:
        ones, number = ones + 1, number & (number - 1)
    return ones


written_as(divmod)(lambda a, b: (a // b, a % b))
written_as(float.is_integer)(lambda number: math.isfinite(number) and float(number) % 1 == 0)
written_as(math.prod)(lambda items, *, start=1: functools.reduce(operator.mul, items, start))
