"""Arithmetic on single numbers, by Python's rules or by NumPy's. Where Python would raise, the step is left to it.

An operation goes by the name of its ufunc.
"""

import functools
import math
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.emit.exceptions import require
from upswing.compiler.env_frontend.emit.flow import branch
from upswing.compiler.env_frontend.emit.ir import (
    Bit,
    Int,
    Local,
    Reg,
    as_reg,
    code,
    equal,
    less,
    literal,
    negated,
    select,
    unsupported,
)
from upswing.compiler.env_frontend.emit.values import (
    DTYPES,
    Array,
    Const,
    Number,
    Value,
    is_number,
    llvm_type,
    register,
)
from upswing.compiler.env_frontend.emit.walk import walk

BOOL, INT, UNSIGNED, FLOAT = map(np.dtype, (bool, np.int64, np.uint64, float))
TAKES_ONE_ENTRY = np.lib.NumpyVersion(np.__version__) < "2.4.0"  # Whether NumPy takes an array of one for a number.
EXACT_AS_FLOAT = 2**53  # Whole numbers up to this size.
COMPARISONS = {"equal": "eq", "less": "lt", "greater": "gt"}
COMPARISONS |= {"not_equal": "ne", "less_equal": "le", "greater_equal": "ge"}
BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and", **BITWISE}
ON_INTEGERS = {"add": "add", "subtract": "sub", "multiply": "mul"}
ON_FLOATS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
FACTORS = {"deg2rad": np.pi / 180, "radians": np.pi / 180, "rad2deg": 180 / np.pi, "degrees": 180 / np.pi}
LIBM = {
    # LLVM knows that its own functions have no effects, and so drops or shares calls of them.
    **{name: f"llvm.{name}.f64" for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fabs", "fma")},
    **{name: f"llvm.{name}.f64" for name in ("sin", "cos", "exp", "exp2", "log", "log2", "log10")},
    **{name: name for name in ("tan", "sinh", "cosh", "tanh", "expm1", "log1p", "cbrt", "hypot", "fmod")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"absolute": "llvm.fabs.f64", "power": "llvm.pow.f64", "float_power": "llvm.pow.f64"},
    **{"erf": "erf", "erfc": "erfc", "gamma": "tgamma", "gammaln": "lgamma"},
}


def as_number(value: Value) -> Value | None:
    """A number, from a member of an `IntEnum` or an array with no axes too."""
    if is_number(value):
        return value
    if isinstance(value, Const) and isinstance(value.value, int) and -(2**63) <= value.value < 2**63:
        return Const(int(value.value))
    if isinstance(value, Const) and value.cls is np.ndarray and not value.value.ndim:
        return as_number(Const(value.value[()]))
    if isinstance(value, Array) and not value.shape:
        return entry_at(value.data, value.dtype)
    return None


def number_from(value: Value) -> Value:
    """As `float` takes it."""
    if TAKES_ONE_ENTRY and isinstance(value, Array):
        code.guard(equal(value.size, 1), "an array where a number belongs")
        return entry_at(value.data, value.dtype)
    return as_number(value) or unsupported(f"a {value.cls.__name__} where a number belongs")


def entry_at(address: Int, dtype: np.dtype) -> Number:
    return Number(code.load(address, llvm_type(dtype)), dtype.type)


def as_index(value: Value) -> Int:
    number = as_number(value)
    if not number or (DTYPES[number.cls].kind not in "iu" and number.cls is not bool):
        unsupported(f"a {value.cls.__name__} where a whole number belongs")
    return int(number.value) if isinstance(number, Const) else converted(number, INT)


def is_nonzero(number: Value) -> Bit:
    return bool(number.value) if isinstance(number, Const) else converted(number, BOOL)


# From one type to another


def converted(number: Value, dtype: np.dtype) -> Reg:
    """As when it is put into an array. A float loses its fraction, and what then does not fit is left to Python."""
    source, kind = DTYPES[number.cls], llvm_type(dtype)
    if source != dtype and dtype.kind in "iu" and not np.can_cast(source, dtype):
        limits = np.iinfo(dtype)
        code.guard(_is_within(number, limits.min, limits.max), f"a number that does not fit {dtype}")
    if isinstance(number, Const):
        with np.errstate(over="ignore"):
            return literal(kind, dtype.type(number.value))
    if number.cls is int and dtype == np.float32:  # It is rounded twice.
        return _resized(_resized(number.reg, INT, FLOAT), FLOAT, dtype)
    return _resized(number.reg, source, dtype)


def cast(number: Value, dtype: np.dtype) -> Reg:
    """As `astype` does, under which NumPy's whole numbers wrap around."""
    if issubclass(number.cls, np.integer):
        return _resized(register(number), DTYPES[number.cls], dtype)
    return converted(number, dtype)


def _is_within(number: Value, least: int, most: int) -> Bit:
    """Whether its whole part is."""
    if isinstance(number, Const):
        return math.isfinite(number.value) and least <= int(number.value) <= most
    dtype, reg = DTYPES[number.cls], number.reg
    if dtype.kind == "f":
        below, above = (literal(reg.type, dtype.type(bound)) for bound in (least - 1, most + 1))
        return _compare("gt", dtype, reg, below) & _compare("lt", dtype, reg, above)
    own = np.iinfo(dtype)
    return _compare("ge", dtype, reg, max(least, own.min)) & _compare("le", dtype, reg, min(most, own.max))


def _resized(reg: Reg, source: np.dtype, dtype: np.dtype) -> Reg:
    if source == dtype:
        return reg
    if dtype.kind == "b":
        return _compare("ne", source, reg, literal(reg.type, 0))
    shrinks, sign = source.itemsize > dtype.itemsize, "s" if "i" in (source.kind, dtype.kind) else "u"
    if source.kind == "f":
        operation = f"fpto{sign}i" if dtype.kind != "f" else "fptrunc" if shrinks else "fpext"
    else:
        operation = (
            f"{sign}itofp" if dtype.kind == "f" else "trunc" if shrinks else "sext" if source.kind == "i" else "zext"
        )
    return code.convert(operation, reg, llvm_type(dtype))


# Python's rules and NumPy's


def in_python(name: str, *numbers: Value) -> Value:
    """An operator on Python's own numbers."""
    classes = {number.cls for number in numbers}
    if name == "power" and float not in classes:
        is_fraction = less(as_index(numbers[1]), 0)
        return branch(is_fraction, lambda: _as_python(float, name, numbers), lambda: _as_python(int, name, numbers))
    cls = float if float in classes or name == "divide" else bool if classes == {bool} and name in BITWISE else int
    if (name in COMPARISONS and cls is float) or (name == "divide" and float not in classes):
        for number in numbers:  # Python does not round them first.
            is_exact = number.cls is not int or _is_within(number, -EXACT_AS_FLOAT, EXACT_AS_FLOAT)
            code.guard(is_exact, "a whole number that no float can hold")
    return _as_python(cls, name, numbers)


def _as_python(cls: type, name: str, numbers: tuple[Value, ...]) -> Number:
    if name in ("divide", "floor_divide", "remainder"):
        expect(is_nonzero(numbers[1]), ZeroDivisionError, "a division by zero")
    result = compute(name, DTYPES[cls], [converted(number, DTYPES[cls]) for number in numbers], checked=True)
    if cls is float and name == "power":
        require_finite(result)
    return Number(result, bool if name in COMPARISONS else cls)


def expect(bit: Bit, error: type, reason: str) -> None:
    """Where it does not hold, the user may catch `error`. What stands in for a library need not raise as that does."""
    if walk.frames[-1].package == "upswing":
        code.guard(bit, reason)
    else:
        require(bit, error, reason)


def require_finite(reg: Reg) -> None:
    code.guard(compute("isfinite", FLOAT, [reg]), "a result that is not finite")


@functools.cache
def loop_of(ufunc: Any, classes: tuple[type, ...], wanted: np.dtype | None = None) -> tuple[np.dtype, np.dtype]:
    """The dtype that NumPy computes in, and that of the result. Python's numbers give way to the others' types."""
    if ufunc.__name__.startswith("logical"):
        return BOOL, BOOL
    given = [cls if cls in (int, float) else DTYPES[cls] for cls in classes]
    *inputs, output = ufunc.resolve_dtypes((*given, None), signature=(*[None] * len(given), wanted))
    if ufunc.__name__ in COMPARISONS and all(DTYPES[cls].kind != "f" for cls in classes):
        is_mixed = int in classes or len(set(inputs)) > 1  # They are compared by value, whatever their types.
        return INT if is_mixed else inputs[0], output
    if len(set(inputs)) > 1 or inputs[0].type not in DTYPES:
        unsupported(f"{ufunc.__name__} on {' and '.join(map(str, inputs))}")
    return inputs[0], output


# The instructions


def compute(name: str, dtype: np.dtype, regs: list[Reg], *, checked: bool = False) -> Reg:
    """One operation on numbers of `dtype`. If `checked`, whole numbers may not overflow."""
    a, b = regs[0], regs[-1]
    if name in COMPARISONS:
        return _compare(COMPARISONS[name], dtype, a, b)
    if name in ("positive", "conjugate"):
        return a
    if name == "square":
        return compute("multiply", dtype, [a, a])
    if name in ("maximum", "minimum") and dtype.kind != "b":
        wins = _compare("gt" if name == "maximum" else "lt", dtype, a, b)
        return select(wins | _compare("ne", dtype, a, a) if dtype.kind == "f" else wins, a, b)
    if dtype.kind == "f":
        return _on_floats(name, dtype, regs)
    if name in ("isnan", "isinf", "isfinite"):
        return as_reg(name == "isfinite")
    if name in ("floor", "ceil", "trunc") or (name == "absolute" and dtype.kind != "i"):
        return a
    if dtype.kind != "b":
        return _on_integers(name, dtype, a, b, checked)
    return negated(a) if len(regs) == 1 else code.binary(ON_BOOLS[name.replace("logical", "bitwise")], a, b)


def _compare(predicate: str, dtype: np.dtype, a: Reg, b: Reg | int) -> Reg:
    if dtype.kind == "f":
        return code.value("i1", f"fcmp {'u' if predicate == 'ne' else 'o'}{predicate} {a.type} {a}, {b}")
    sign = "" if predicate in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
    return code.value("i1", f"icmp {sign}{predicate} {a.type} {a}, {b}")


def _on_floats(name: str, dtype: np.dtype, regs: list[Reg]) -> Reg:
    a, b = regs[0], regs[-1]
    if name in ON_FLOATS:
        return code.binary(ON_FLOATS[name], a, b)
    if name in FACTORS:
        return code.binary("fmul", a, literal(a.type, dtype.type(FACTORS[name])))
    if name == "negative":
        return code.value(a.type, f"fneg {a.type} {a}")
    if name == "isnan":
        return _compare("ne", dtype, a, a)
    if name in ("isinf", "isfinite"):
        size = _on_floats("fabs", dtype, [a])
        return _compare("eq" if name == "isinf" else "lt", dtype, size, literal(a.type, np.inf))
    if name in ("floor_divide", "remainder"):
        return _float_division(dtype, a, b)[name == "remainder"]
    # float64 has so many more bits that a result in float32 is rounded as well as any.
    wide = code.call("double", LIBM[name], *(code.convert("fpext", reg, "double") for reg in regs))
    return code.convert("fptrunc", wide, a.type)


def _float_division(dtype: np.dtype, a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """The quotient comes from the exact remainder, so that `1 // 0.2` is 4."""

    def on(name: str, *regs: Reg) -> Reg:
        return compute(name, dtype, list(regs))

    zero, half, one = (literal(a.type, each) for each in (0, 0.5, 1))
    code.guard(on("not_equal", b, zero), "a division by zero")
    rest = on("fmod", a, b)
    wraps = on("not_equal", rest, zero) & code.binary("xor", on("less", b, zero), on("less", rest, zero))
    quotient = on("divide", on("subtract", a, rest), b)
    quotient = select(wraps, on("subtract", quotient, one), quotient)
    whole = on("floor", quotient)
    whole = select(on("greater", on("subtract", quotient, whole), half), on("add", whole, one), whole)
    return on("copysign", whole, on("divide", a, b)), on("copysign", select(wraps, on("add", rest, b), rest), b)


def _on_integers(name: str, dtype: np.dtype, a: Reg, b: Reg, checked: bool) -> Reg:
    if name in ON_INTEGERS and checked:
        pair = code.call("{i64, i1}", f"llvm.s{ON_INTEGERS[name]}.with.overflow.i64", a, b)
        code.guard(negated(code.value("i1", f"extractvalue {{i64, i1}} {pair}, 1")), "a whole number past 64 bits")
        return code.value("i64", f"extractvalue {{i64, i1}} {pair}, 0")
    if name in ON_INTEGERS or name in BITWISE:
        return code.binary(ON_INTEGERS.get(name) or BITWISE[name], a, b)
    if name in ("negative", "absolute"):
        opposite = _on_integers("subtract", dtype, literal(a.type, 0), a, checked)
        return opposite if name == "negative" else select(_compare("lt", dtype, a, 0), opposite, a)
    if name == "invert":
        return code.binary("xor", a, -1)
    if name in ("left_shift", "right_shift"):
        code.guard(_compare("lt", UNSIGNED, b, 8 * dtype.itemsize), "a shift out of range")
        shifted = code.binary("shl" if name == "left_shift" else "ashr" if dtype.kind == "i" else "lshr", a, b)
        if checked and name == "left_shift":
            code.guard(_compare("eq", dtype, code.binary("ashr", shifted, b), a), "a whole number past 64 bits")
        return shifted
    if name == "power":
        return _whole_power(dtype, a, b, checked)
    if name in ("floor_divide", "remainder"):
        return _whole_division(dtype, a, b)[name == "remainder"]
    return unsupported(f"{name} on {dtype}")


def _whole_division(dtype: np.dtype, a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """The processor rounds toward zero, where Python rounds down."""
    code.guard(_compare("ne", dtype, b, 0), "a division by zero")
    if dtype.kind == "u":
        return code.binary("udiv", a, b), code.binary("urem", a, b)
    fits = _compare("ne", dtype, a, np.iinfo(dtype).min) | _compare("ne", dtype, b, -1)
    code.guard(fits, "a whole number past its type's range")
    rest = code.binary("srem", a, b)
    wraps = _compare("ne", dtype, rest, 0) & _compare("lt", dtype, code.binary("xor", rest, b), 0)
    quotient = code.binary("sub", code.binary("sdiv", a, b), code.convert("zext", wraps, a.type))
    return quotient, select(wraps, code.binary("add", rest, b), rest)


def _whole_power(dtype: np.dtype, base: Reg, exponent: Reg, checked: bool) -> Reg:
    """By squaring, from the highest bit down, so that nothing on the way is larger than the result."""
    times, one = converted(Number(exponent, dtype.type), INT), literal(base.type, 1)
    code.guard(less(-1, times), "a negative power of a whole number")
    bits, result = 64 - code.call("i64", "llvm.ctlz.i64", times, False), Local(base.type, one)
    with code.count_to(bits) as k:
        is_set = code.convert("trunc", code.binary("lshr", times, bits - k - 1), "i1")
        square = _on_integers("multiply", dtype, result.get(), result.get(), checked)
        result.set(_on_integers("multiply", dtype, square, select(is_set, base, one), checked))
    return result.get()
