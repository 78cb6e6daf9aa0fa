"""Arithmetic on vectors of float32, written out as LLVM's instructions.

The elementary functions are good to float32's rounding, and a NaN stays a NaN in each. The plain twins are torch's.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from upswing.compiler.kernels.processor import BF16_DOT, BF16_NARROW, WIDTH, Intrinsic
from upswing.compiler.kernels.vector import LOG2_HIGH, LOG2_LOW, ROUNDER


class FunctionBody:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def prefetch(self, pointer: str) -> None:
        self.declarations.add("declare void @llvm.prefetch.p0i8(i8*, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0i8(i8* {pointer}, i32 0, i32 3, i32 1)")

    def invoke(self, intrinsic: Intrinsic, *arguments: "Lanes") -> str:
        """The arguments fill a register each, and their bits are taken as the types that it wants."""
        head, kinds = f"{intrinsic.result} @llvm.{intrinsic.name}", intrinsic.arguments
        self.declarations.add(f"declare {head}({', '.join(kinds)})")
        given = [f"{kind} {each.resized(WIDTH).cast(kind)}" for each, kind in zip(arguments, kinds, strict=True)]
        return self.emit(f"call {head}({', '.join(given)})")

    def shuffle(self, kind: str, a: str, b: str, picks: Sequence[int]) -> str:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.emit(f"shufflevector {kind} {a}, {kind} {b}, {mask}")

    def constant(self, value: float, width: int) -> "Lanes":
        bits = struct.pack(">d", np.float32(value)).hex()
        return Lanes(self, _repeated(f"float 0x{bits}", width), width)


class Lanes:
    """`width` numbers. The result of a comparison stays a vector of flags until it is needed as numbers."""

    def __init__(self, code: FunctionBody, name: str, width: int, *, is_flags: bool = False) -> None:
        self.code, self.width, self._name, self._is_flags = code, width, name, is_flags
        self.kind, self.flags_kind, self.bits_kind = (f"<{width} x {each}>" for each in ("float", "i1", "i32"))

    @property
    def numbers(self) -> str:
        return where(self, 1.0, 0.0).numbers if self._is_flags else self._name

    @property
    def flags(self) -> str:
        return self._name if self._is_flags else self.compare("une", 0.0).flags

    def make(self, instruction: str, *, is_flags: bool = False) -> "Lanes":
        return Lanes(self.code, self.code.emit(instruction), self.width, is_flags=is_flags)

    def like(self, other: "Lanes | float") -> "Lanes":
        return other if isinstance(other, Lanes) else self.code.constant(other, self.width)

    def combine(self, instruction: str, other: "Lanes | float") -> "Lanes":
        return self.make(f"{instruction} {self.kind} {self.numbers}, {self.like(other).numbers}")

    def compare(self, how: str, other: "Lanes | float") -> "Lanes":
        return self.make(f"fcmp {how} {self.kind} {self.numbers}, {self.like(other).numbers}", is_flags=True)

    def call(self, function: str, *others: "Lanes") -> "Lanes":
        head = f"{self.kind} @llvm.{function}.v{self.width}f32"
        self.code.declarations.add(f"declare {head}({', '.join([self.kind] * (1 + len(others)))})")
        return self.make(f"call {head}({', '.join(f'{self.kind} {each.numbers}' for each in (self, *others))})")

    def cast(self, kind: str) -> str:
        return self.code.emit(f"bitcast {self.kind} {self.numbers} to {kind}")

    def on_bits(self, *steps: "tuple[str, int | Lanes]") -> "Lanes":
        """Apply integer instructions to the numbers' bits."""
        bits = self.cast(self.bits_kind)
        for instruction, by in steps:
            operand = by.cast(self.bits_kind) if isinstance(by, Lanes) else _repeated(f"i32 {by}", self.width)
            bits = self.code.emit(f"{instruction} {self.bits_kind} {bits}, {operand}")
        return self.make(f"bitcast {self.bits_kind} {bits} to {self.kind}")

    def shuffle(self, other: "Lanes", picks: Sequence[int]) -> "Lanes":
        """These lanes of the two vectors, laid end to end."""
        return Lanes(self.code, self.code.shuffle(self.kind, self.numbers, other.numbers, picks), len(picks))

    def resized(self, width: int) -> "Lanes":
        """Cut short, or padded with zeros."""
        return self if width == self.width else self.shuffle(self.like(0.0), [min(k, self.width) for k in range(width)])

    def __add__(self, other: "Lanes | float") -> "Lanes":
        # `contract` allows a fused multiply-add and nothing else, so inf and NaN keep their meaning.
        return self.combine("fadd contract", other)

    def __sub__(self, other: "Lanes | float") -> "Lanes":
        return self.combine("fsub contract", other)

    def __mul__(self, other: "Lanes | float") -> "Lanes":
        return self.combine("fmul contract", other)

    def __truediv__(self, other: "Lanes | float") -> "Lanes":
        return self.combine("fdiv", other)

    def __lt__(self, other: "Lanes | float") -> "Lanes":
        return self.compare("olt", other)

    def __gt__(self, other: "Lanes | float") -> "Lanes":
        return self.compare("ogt", other)

    def __and__(self, other: "Lanes") -> "Lanes":
        return self.make(f"and {self.flags_kind} {self.flags}, {other.flags}", is_flags=True)

    def __or__(self, other: "Lanes") -> "Lanes":
        return self.make(f"or {self.flags_kind} {self.flags}, {other.flags}", is_flags=True)


def _repeated(element: str, width: int) -> str:
    return f"<{', '.join([element] * width)}>"


def where(test: Lanes, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
    choices = ", ".join(f"{test.kind} {test.like(each).numbers}" for each in (then, otherwise))
    return test.make(f"select {test.flags_kind} {test.flags}, {choices}")


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return where((a < b) | b.compare("uno", 0.0), b, a)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return where((b < a) | b.compare("uno", 0.0), b, a)


def fmod(a: Lanes, b: Lanes) -> Lanes:
    return a.combine("frem", b)


def remainder(a: Lanes, b: Lanes) -> Lanes:
    """With the sign of `b`."""
    left = fmod(a, b)
    return where(_are_opposed(left, b), left + b, left)


def floor_divide(a: Lanes, b: Lanes) -> Lanes:
    """From the exact remainder, as in Python. `floor(a / b)` is one too many where the quotient rounds up."""
    left, quotient = fmod(a, b), a / b
    nearly = (a - left) / b - where(_are_opposed(left, b), 1.0, 0.0)
    below = nearly.call("floor")
    whole = where(nearly - below > 0.5, below + 1.0, below)
    return where(b, where(nearly, whole, a.like(0.0).call("copysign", quotient)), quotient)


def _are_opposed(a: Lanes, b: Lanes) -> Lanes:
    return ((a < 0.0) & (b > 0.0)) | ((a > 0.0) & (b < 0.0))


def lerp(a: Lanes, b: Lanes, weight: Lanes) -> Lanes:
    """From the nearer end, so that a weight of 1 gives `b` itself."""
    is_near = weight.call("fabs") < 0.5
    return where(is_near, a, b) + where(is_near, weight, weight - 1.0) * (b - a)


def _clamp(x: Lanes, low: float, high: float) -> Lanes:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _polynomial(x: Lanes, *coefficients: float) -> Lanes:
    """The constant term comes first."""
    return functools.reduce(lambda sum, term: sum * x + term, coefficients[-2::-1], x.like(coefficients[-1]))


def exp(x: Lanes) -> Lanes:
    """2**(n - 1) times twice a Taylor series in what is left of x. Below -87 the power's bits are those of 0."""
    x = _clamp(x, -87.3, 89.0)
    rounded = x * (1 / math.log(2)) + (ROUNDER - 1)
    n = rounded - (ROUNDER - 1)
    series = _polynomial(x - n * LOG2_HIGH - n * LOG2_LOW, *(2 / math.factorial(k) for k in range(7)))
    return series * rounded.on_bits(("shl", 23))


def log(x: Lanes) -> Lanes:
    """With `x = 2**n * m` and m near 1, where the series of `2 * atanh((m - 1) / (m + 1))` is short."""
    tiny = x < 2.0**-126
    normal = where(tiny, x * 2.0**24, x)
    root_half, one, whole = 0x3F3504F3, 0x3F800000, 0x4B000000  # The bits of sqrt(0.5), 1 and 2**23.
    m = normal.on_bits(("sub", root_half), ("and", 2**23 - 1), ("add", root_half))
    n = normal.on_bits(("add", one - root_half), ("lshr", 23), ("or", whole)) - where(tiny, 2**23 + 151, 2**23 + 127)
    s = (m - 1.0) / (m + 1.0)
    result = n * math.log(2) + s * _polynomial(s * s, 2.0, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
    return where(x > 0.0, where(x < math.inf, result, x), where(x.compare("oeq", 0.0), -math.inf, math.nan))


def log1p(x: Lanes) -> Lanes:
    """Kahan's: the rounding of `1 + x` cancels in the ratio."""
    sum = x + 1.0
    return where(sum.compare("oeq", 1.0) | x.compare("oeq", math.inf), x, log(sum) * (x / (sum - 1.0)))


def expm1(x: Lanes) -> Lanes:
    near_zero = x * _polynomial(x, *(1 / math.factorial(k) for k in range(1, 9)))
    return where(x.call("fabs") < 0.5, near_zero, exp(x) - 1.0)


def tanh(x: Lanes) -> Lanes:
    """A minimax ratio of polynomials on [-8.3, 8.3], past which tanh rounds to 1."""
    x = _clamp(x, -8.3, 8.3)
    z = x * x
    above = _polynomial(z, 1.0, 0.134283542, 3.55208442e-3, 2.15552973e-5, 1.4711416e-8)
    return x * above / _polynomial(z, 1.0, 0.467616819, 2.60911274e-2, 3.37866463e-4, 8.32128495e-7)


def sigmoid(x: Lanes) -> Lanes:
    return x.like(1.0) / (exp(x * -1.0) + 1.0)


def erf(x: Lanes) -> Lanes:
    """Abramowitz and Stegun's 7.1.26, and Taylor's series near 0, where that one loses digits."""
    size, z = x.call("fabs"), x * x
    t = x.like(1.0) / (size * 0.3275911 + 1.0)
    tail = t * _polynomial(t, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429) * exp(z * -1.0)
    terms = (2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(6))
    return where(size < 0.5, x * _polynomial(z, *terms), (x.like(1.0) - tail).call("copysign", x))


def bf16(x: Lanes) -> Lanes:
    """The nearest number with 8 significant bits, and of two the even one. As in hardware, a denormal becomes 0."""
    rounded = x.on_bits(("add", x.on_bits(("lshr", 16), ("and", 1))), ("add", 2**15 - 1), ("and", -(2**16)))
    return where(x.compare("uno", 0.0), math.nan, where(x.call("fabs") < 2.0**-126, 0.0, rounded))


def bf16_pair(low: Lanes, high: Lanes) -> Lanes:
    """Both, rounded, in the two halves of each lane. The result is only for moving about, and for `bf16_dot`."""
    if BF16_NARROW is None:
        return bf16(low).on_bits(("lshr", 16), ("or", bf16(high)))
    code, kind = low.code, BF16_NARROW.result
    halves = code.invoke(BF16_NARROW, high, low)
    mixed = code.shuffle(kind, halves, halves, [k // 2 + k % 2 * WIDTH for k in range(2 * WIDTH)])
    return Lanes(code, code.emit(f"bitcast {kind} {mixed} to <{WIDTH} x float>"), WIDTH).resized(low.width)


def bf16_dot(a: Lanes, b: Lanes, sum: Lanes | float = 0.0) -> Lanes:
    """`sum` plus the products of two pairs. Those are exact in float32, so only the additions round."""
    if BF16_DOT is None:
        high, low = (a.on_bits(half) * b.on_bits(half) for half in (("and", -(2**16)), ("shl", 16)))
        return high + sum + low
    return Lanes(a.code, a.code.invoke(BF16_DOT, a.like(sum), a, b), WIDTH).resized(a.width)


def _intrinsic(name: str) -> Callable[..., Lanes]:
    return lambda x, *others: x.call(name, *others)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    # Rounded as torch rounds it, on which `floor(10 * x - 6)` may depend. Only the terms of a sum are fused.
    "multiply": lambda a, b: a.combine("fmul", b),
    "fused_multiply": operator.mul,
    "bf16_multiply": lambda a, b: bf16(a) * bf16(b),
    "bf16_pair": bf16_pair,
    "bf16_dot": bf16_dot,
    "divide": operator.truediv,
    "less": operator.lt,
    "less_equal": lambda a, b: a.compare("ole", b),
    "equal": lambda a, b: a.compare("oeq", b),
    "unequal": lambda a, b: a.compare("une", b),
    "and": operator.and_,
    "or": operator.or_,
    "relu": lambda x: where(x < 0.0, 0.0, x),
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("rint"),
    "power": _intrinsic("pow"),
    "at_least": maximum,
    "at_most": minimum,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "trunc", "sin", "cos", "log2", "log10")},
    **{function.__name__: function for function in (where, maximum, minimum, fmod, remainder, floor_divide, lerp)},
    **{function.__name__: function for function in (exp, log, log1p, expm1, tanh, sigmoid, erf)},
}
