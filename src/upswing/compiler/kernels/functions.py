"""Elementary functions on vectors, good to float32's rounding. A NaN stays a NaN in each of them."""

import math

from upswing.compiler.kernels.jit import inline
from upswing.compiler.kernels.vector import Vector, if_less, shift_into_exponent

# Adding this rounds a float32 to a whole number n, and leaves n + 127 in its low bits: the exponent of 2**n.
ROUNDER = 1.5 * 2**23 + 127
LOG2_HIGH = 0.693359375  # Exact in few bits, so that n times it is exact too.
LOG2_LOW = math.log(2) - LOG2_HIGH


@inline
def maximum(x: Vector, low: Vector) -> Vector:
    return if_less(x, low, low, x)


@inline
def minimum(x: Vector, high: Vector) -> Vector:
    return if_less(high, x, high, x)


@inline
def clamp(x: Vector, low: float, high: float) -> Vector:
    return minimum(maximum(x, low), high)


@inline
def exp(x: Vector) -> Vector:
    """2**n times a Taylor series in what is left of x. Exactly 0 below -87."""
    bounded = clamp(x, -87.0, 88.0)
    rounded = bounded * (1 / math.log(2)) + ROUNDER
    n = rounded - ROUNDER
    r = bounded - n * LOG2_HIGH - n * LOG2_LOW
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return if_less(x, -87.0, 0.0, series * shift_into_exponent(rounded))


@inline
def log_of_small(x: Vector) -> Vector:
    """For x from 1 to 180: halve it to near 1, where the series of `2 * atanh((x - 1) / (x + 1))` is short."""
    halvings = 0.0 * x
    for count, power in ((4.0, 16.0), (2.0, 4.0), (1.0, 2.0)):
        least = power / math.sqrt(2)
        halvings, x = if_less(least, x, halvings + count, halvings), if_less(least, x, x * (1 / power), x)
    s = (x - 1.0) / (x + 1.0)
    z = s * s
    return halvings * math.log(2) + s * (2.0 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9)))))
