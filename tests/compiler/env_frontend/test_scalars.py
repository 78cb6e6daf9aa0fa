"""Single numbers, against Python's and NumPy's own arithmetic."""

import numpy as np
import pytest

from tests.compiler.env_frontend.expressions import Table
from tests.compiler.env_frontend.twins import Base, agree

PYTHON = Table(
    """
    x + y, x - y, x * y, -x, +x, abs(x), bool(x)
    x / y
    x // y, x % y
    divmod(r, s), r // k, k % r
    x < y, x <= y, x == y, x != y, x > y, x >= y
    ?~x ** y
    ?~r ** k, r ** 2, r ** 0.5
    ?i + j
    ?i - j
    ?i * j
    ?-i, abs(i)
    ?i // j, i % j
    ?i / j
    ?i ** (j % 70)
    ~k ** l, 2 ** k, k ** -1
    (-1) ** (n + 10**9), k ** 2, t ** n
    ?i << j % 70
    ?i >> j
    i & j, i | j, i ^ j, (~i), i < j, i == j
    ?i == x, i < x, x >= i
    ?float(i) == i
    i + x, i * x, float(i)
    t + b, t - b, t * b, t & b, t | b, t ^ b, -t, +t, abs(t), t < b, t & k, t * x, t << b
    t / b, t // b, t % b
    mixed + 1, mixed * mixed, mixed // 2, mixed / 2, -mixed
    ?int(x)
    int(r), int(t), float(t)
    min(x, y), max(x, y), min(k, r), max(t, k)
    ?round(x)
    round(r), round(k), round(t), round(k, 2), round(t, 1)
    round(r, 2), round(r, n), round(r * s, 1), round(r / 1000, 5), round(r, 0), round(k * 0.05, 1)
    ?round(x, 3)
    ?round(r * 100, k)
    ?math.floor(x), math.ceil(x), math.trunc(x)
    math.floor(i), math.ceil(t), math.floor(r)
    math.isnan(x), math.isinf(x), math.isfinite(x), math.isnan(k), x.is_integer()
    ?math.sqrt(x)
    ?~math.exp(x)
    ?~math.log(x), math.log2(x), math.log10(x)
    ?~math.log(r, s)
    ~math.log1p(r), math.expm1(u), math.cbrt(r), math.exp2(u)
    ?~math.sin(x), math.cos(x), math.tan(x), math.atan(x), math.tanh(x), math.asinh(x)
    ~math.asin(r), math.acos(r)
    ~math.atanh(r)
    ~math.acosh(r)
    ~math.sinh(r), math.cosh(r)
    ?~math.atan2(x, y), math.erf(x), math.erfc(x)
    ~math.gamma(r), math.lgamma(r)
    ?~math.pow(x, y)
    ?math.fmod(x, y), math.copysign(x, y), math.fabs(x)
    math.degrees(r), math.radians(r)
    ~math.hypot(r, s), math.hypot(r, s, k), math.dist((r, s), (k, l)), math.dist(v, w)
    math.isclose(x, y), math.isclose(r, r + 1e-10), math.isclose(r, s, abs_tol=0.5), math.isclose(k, r, rel_tol=0.3)
    math.fsum(long), math.fsum([1e100, r, -1e100]), math.prod(wholes), math.prod(floats, start=2)
    ?math.gcd(i, j)
    math.comb(k + 3, l), math.factorial(k + 3), math.isqrt(k * 20)
    ?i.bit_length(), i.bit_count()
    """,
    trials=60,
)
NUMPY = Table(
    """
    f4 + g4, f4 * r, r - f4, f4 / g4, f4 * k, f4 + f8, f4 * t, f4 + i1, f4 + i4, f4 + i, f4 * x
    f8 + x, x / f8, f8 * k, -f8, abs(f4), f8 + b1
    ?f4 // g4, f4 % g4
    ?f8 // x, f8 % x, divmod(f8, 2)
    ~f4 ** g4, f8 ** x, f8 ** 2, f4 ** k, 2 ** f8
    f4 == r, f4 < x, f4 > f8, f8 != f8, i8 < f8, i1 == f4
    i1 + i1_, i1 - i1_, i1 * i1_, -i1, abs(i1), (~i1), i1 + u1, i1 & i1_, i1 + t
    u1 + u1_, u1 - u1_, u1 * u1_, -u1, abs(u1), (~u1), u1 ^ u1_, u1 + i4
    i8 + i8_, i8 * i8_, -i8, i8 + u8, u8 - u8_, i4 * i4_, i4 + i8, i8 + i, i8 * r
    i1 + i
    u1 * i
    ?u8 + i
    i1 / i1_, i8 / i, u1 / 300, b1 / b1
    ?i1 // i1_, i1 % i1_
    ?i8 // i8_, i8 % i8_, u1 // u1_, u8 % u8_
    ?i1 ** i1_
    i8 ** n, u1 ** u1_, i4 ** 2
    ?i1 << i1_, i1 >> i1_
    u1 << n, u1 >> n, i8 << n
    u1 < i, i1 == i, u1 > i1, i8 <= i, u8 < u8_, b1 == k, u1 >= -1
    ?u8 > i, u8 == i8
    b1 + b1, b1 * t, b1 & t, (~b1), b1 ^ b1, b1 + k, b1 * r, abs(b1), b1 < t, not b1
    !b1 - b1
    !-b1
    !f4 & g4
    ?int(f4), int(f8)
    ?int(u8)
    int(i1), int(b1), float(f4), float(u8), bool(f4), bool(u1), f4.item(), i1.item(), b1.item()
    ?round(f4), round(f8)
    round(f4, 2), round(f8, 1), round(i1), round(i8, 1), round(f8, -1)
    np.float32(x), np.float32(i), np.float64(f4), np.bool_(x), np.int8(i8), np.uint8(i1), np.int64(u8), np.float32(i8)
    np.int8(i)
    np.uint8(i)
    ?np.uint8(x)
    ?np.int32(f4)
    ?np.int64(f8), np.uint64(f8)
    np.uint8(abs(r) % 256), f8.astype(np.float32), i8.astype(np.int8), b1.astype(int), f4.copy(), f4.dtype == np.float32
    f4.sum(), i1.max(), f4.squeeze(), f4.shape, f4.ndim, i1.clip(0, 1), f8.round(), f4.reshape(1), i1.tolist(), f4.T
    np.add(k, l), np.add(k, r), np.add(t, b), np.multiply(t, r), np.divide(k, l), np.negative(k), np.abs(r)
    ~np.maximum(x, y), np.minimum(x, y), np.maximum(f4, 0), np.minimum(k, r), np.maximum(t, b), np.minimum(u1, u1_)
    ~np.fmax(x, y), np.fmin(x, y), np.fmax(k, l)
    np.sign(x), np.sign(f4), np.sign(k), np.sign(u1), np.signbit(r), np.copysign(x, r), np.heaviside(x, 0.5)
    np.floor(x), np.ceil(f4), np.trunc(x), np.rint(x), np.floor(k), np.rint(k), np.square(f4), np.square(i1), np.fabs(k)
    np.sqrt(x), np.sqrt(f4), np.sqrt(k), np.fmod(x, y), np.gcd(k, l)
    !np.sqrt(i1)
    ~np.exp(x), np.exp(f4), np.log(x), np.log(f4), np.log1p(x), np.expm1(x), np.log2(k), np.log10(x), np.logaddexp(x, y)
    ~np.sin(x), np.cos(f4), np.tan(r), np.tanh(f4), np.arcsin(x), np.arccos(f4), np.arctan2(x, y), np.hypot(x, f4)
    ~np.deg2rad(f4), np.rad2deg(r), np.radians(k), np.power(x, y), np.float_power(k, l), np.cbrt(x)
    np.isnan(x), np.isinf(f4), np.isfinite(x), np.isnan(k), np.isfinite(b1)
    np.logical_and(x, k), np.logical_or(t, f4), np.logical_xor(k, l), np.logical_not(x), np.invert(t)
    ~np.clip(x, y, r), np.clip(f4, -1, 1), np.clip(k, 0, 2)
    ~np.clip(k, 0.5, 2), np.clip(f4, 0.1, f8), np.clip(x, None, 1)
    np.round(x), np.round(x, 2), np.round(f4, 1), np.round(k), np.round(r, -1), np.around(r, n)
    np.isclose(x, y), np.isclose(f4, g4), np.isclose(k, l), np.isclose(r, s, atol=0.5), np.isclose(u1, u1_, atol=3)
    np.nan_to_num(x), np.nan_to_num(f4), np.nan_to_num(k), np.where(t, x, k), np.where(k, f4, 0.5)
    np.isscalar(f"{x}"), np.isscalar([x]), np.isscalar(None if t else b)
    np.isscalar(x), np.isscalar(f4), np.isscalar(np.array(x)), np.array(f4) * 2, np.asarray(k) + f4, -np.array(k)
    """,
    trials=40,
)


@pytest.mark.parametrize("line", PYTHON.lines)
def test_pythons_numbers(line):
    PYTHON.check(line)


@pytest.mark.parametrize("line", NUMPY.lines)
def test_numpys_numbers(line):
    NUMPY.check(line)


class Careful(Base):
    def act(self, action):
        try:
            return 7 // action + 1.5 / (action - 1) + np.arange(4)[action]
        except ZeroDivisionError:
            return -1
        except IndexError:
            return -2


def test_an_env_may_catch_a_division_by_zero_or_an_index_out_of_range():
    agree(Careful)
