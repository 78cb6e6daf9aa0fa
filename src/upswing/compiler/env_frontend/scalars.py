"""Arithmetic on single numbers, by Python's rules or by NumPy's. Where Python would raise, the step is left to it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.ir import Bit, Int, Local, Reg, as_reg, code, literal, negated, select, unsupported
from upswing.compiler.env_frontend.values import DTYPES, Array, Const, Number, Value, is_number, llvm_type, register

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(float)
COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
LIBM = {
    **{
        name: name
        for name in [
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log10",
            "log1p",
            "cbrt",
            "hypot",
        ]
    },
    **{f"arc{name}": f"a{name}" for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2"]},
    **{name: f"llvm.{name}.f64" for name in ["sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fabs"]},
    **{"power": "pow", "float_power": "pow", "fmod": "fmod", "erf": "erf", "absolute": "llvm.fabs.f64"},
}
SAME_FOR_WHOLE = "floor", "ceil", "trunc", "positive", "conjugate"
BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and", **BITWISE}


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
    return as_number(value) or unsupported(f"a {value.cls.__name__} where a number belongs")


def entry_at(address: Int, dtype: np.dtype) -> Number:
    return Number(code.load(address, llvm_type(dtype)), dtype.type)


def as_index(value: Value) -> Int:
    number = number_from(value)
    if DTYPES[number.cls].kind not in "iu" and number.cls is not bool:
        unsupported(f"a {number.cls.__name__} where a whole number belongs")
    return int(number.value) if isinstance(number, Const) else converted(number, INT)


def is_nonzero(number: Value) -> Bit:
    return bool(number.value) if isinstance(number, Const) else converted(number, BOOL)


def converted(number: Value, dtype: np.dtype) -> Reg:
    """As `astype` does. A Python int that does not fit, and a float that no integer can hold, are left to Python."""
    reg, source, kind = register(number), DTYPES[number.cls], llvm_type(dtype)
    if source == dtype:
        return reg
    if isinstance(number, Const) and dtype.kind in "fb":
        with np.errstate(over="ignore"):
            return literal(kind, dtype.type(number.value))
    if dtype.kind == "b":
        return _compare("ne", source, reg, literal(reg.type, 0))
    if source.kind == "f" and dtype.kind == "f":
        return code.convert("fpext" if dtype.itemsize == 8 else "fptrunc", reg, kind)
    if dtype.kind == "f":
        return code.convert("sitofp" if source.kind == "i" else "uitofp", reg, kind)
    if source.kind == "f" or number.cls is int:
        limits = np.iinfo(dtype)
        least, most = (literal(reg.type, each) for each in (max(limits.min, -(2**62)), min(limits.max, 2**62)))
        if source.kind == "f" and dtype.itemsize == 4:  # The nearest float32 to the largest int32 is too large.
            most = literal(reg.type, 2**30)
        fits = _compare("ge", source, reg, least) & _compare("le", source, reg, most)
        code.guard(fits, f"a number that does not fit {dtype}")
    if source.kind == "f":
        return code.convert("fptosi" if dtype.kind == "i" else "fptoui", reg, kind)
    widening = "sext" if source.kind == "i" else "zext"
    return code.convert("trunc" if source.itemsize > dtype.itemsize else widening, reg, kind)


def in_python(name: str, *numbers: Value) -> Number:
    """An operator, by the name of its ufunc, on Python's own numbers."""
    classes = {number.cls for number in numbers}
    cls = float if float in classes or name == "divide" else bool if classes == {bool} and name in BITWISE else int
    dtype = DTYPES[cls]
    regs = [converted(number, dtype) for number in numbers]
    if name in ("divide", "floor_divide", "remainder"):
        code.guard(is_nonzero(numbers[1]), "a division by zero")
    if cls is int and name == "left_shift":
        return in_python("multiply", numbers[0], in_python("power", Const(2), numbers[1]))
    result = compute(name, dtype, regs, checked=True)
    if cls is float and name == "power":
        require_finite(result)
    return Number(result, bool if name in COMPARISONS else cls)


def require_finite(reg: Reg) -> None:
    code.guard(compute("isfinite", FLOAT, [reg]), "a result that is not finite")


@functools.cache
def loop_of(ufunc: Any, classes: tuple[type, ...]) -> tuple[np.dtype, np.dtype]:
    """The dtype that NumPy computes in, and that of the result. Python's numbers give way to the others' types."""
    given = [cls if cls in (int, float) else DTYPES[cls] for cls in classes]
    if ufunc.__name__.startswith("logical"):
        return BOOL, BOOL
    *inputs, output = ufunc.resolve_dtypes((*given, None))
    if ufunc.__name__ in COMPARISONS and inputs[0].kind in "iu" and int in classes:
        return INT, output
    if len(set(inputs)) > 1 or inputs[0].type not in DTYPES:
        raise TypeError
    return inputs[0], output


def in_numpy(ufunc: Any, *numbers: Value) -> Number:
    dtype, result = loop_of(ufunc, tuple(number.cls for number in numbers))
    return Number(compute(ufunc.__name__, dtype, [converted(number, dtype) for number in numbers]), result.type)


def compute(name: str, dtype: np.dtype, regs: list[Reg], *, checked: bool = False) -> Reg:
    """One ufunc on numbers of `dtype`. If `checked`, whole numbers may not overflow."""
    a, b = regs[0], regs[-1]
    if name in COMPARISONS:
        return _compare(COMPARISONS[name], dtype, a, b)
    if name in ("maximum", "minimum") and dtype.kind != "b":
        first = _compare("ge" if name == "maximum" else "le", dtype, a, b)
        return select(first | _compare("ne", dtype, a, a) if dtype.kind == "f" else first, a, b)
    if name == "sign":
        one, zero = literal(a.type, 1), literal(a.type, 0)
        return select(
            _compare("gt", dtype, a, zero), one, select(_compare("lt", dtype, a, zero), literal(a.type, -1), a)
        )
    if name == "square":
        return compute("multiply", dtype, [a, a])
    if dtype.kind == "f":
        return _on_floats(name, dtype, regs)
    if name in ("isnan", "isinf", "isfinite"):
        return as_reg(name == "isfinite")
    if name in SAME_FOR_WHOLE:
        return a
    if dtype.kind != "b":
        return _on_integers(name, dtype, a, b, checked)
    name = name.replace("logical", "bitwise")
    if name in ("invert", "bitwise_not", "absolute"):
        return a if name == "absolute" else negated(a)
    return code.binary(ON_BOOLS[name], a, b)


def _compare(predicate: str, dtype: np.dtype, a: Reg, b: Reg) -> Reg:
    if dtype.kind == "f":
        return code.value("i1", f"fcmp {'u' if predicate == 'ne' else 'o'}{predicate} {a.type} {a}, {b}")
    sign = "" if predicate in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
    return code.value("i1", f"icmp {sign}{predicate} {a.type} {a}, {b}")


def _on_floats(name: str, dtype: np.dtype, regs: list[Reg]) -> Reg:
    a, b = regs[0], regs[-1]
    plain = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
    factors = {"deg2rad": np.pi / 180, "radians": np.pi / 180, "rad2deg": 180 / np.pi, "degrees": 180 / np.pi}
    if name in plain:
        return code.binary(plain[name], a, b)
    if name in factors:
        return code.binary("fmul", a, literal(a.type, dtype.type(factors[name])))
    if name in ("negative", "positive"):
        return a if name == "positive" else code.value(a.type, f"fneg {a.type} {a}")
    if name == "isnan":
        return _compare("ne", dtype, a, a)
    if name in ("isinf", "isfinite"):
        size = _on_floats("fabs", dtype, [a])
        return _compare("eq" if name == "isinf" else "lt", dtype, size, literal(a.type, np.inf))
    if name in ("floor_divide", "remainder"):
        return _float_division(dtype, a, b)[name == "remainder"]
    if name == "power" and b.name == literal(a.type, 2).name:
        return code.binary("fmul", a, a)
    wide = code.call("double", LIBM[name], *(code.convert("fpext", reg, "double") for reg in regs))
    return code.convert("fptrunc", wide, a.type)


def _float_division(dtype: np.dtype, a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """The quotient comes from the exact remainder, so that `1 // 0.2` is 4."""
    on: Callable[..., Reg] = lambda name, *regs: compute(name, dtype, list(regs))  # noqa: E731
    zero, half, one = (literal(a.type, each) for each in (0, 0.5, 1))
    code.guard(on("not_equal", b, zero), "a division by zero")
    rest = on("fmod", a, b)
    wraps = on("not_equal", rest, zero) & code.binary("xor", on("less", b, zero), on("less", rest, zero))
    quotient = on("divide", on("subtract", a, rest), b)
    quotient = select(wraps, on("subtract", quotient, one), quotient)
    whole = on("floor", quotient)
    whole = select(on("greater", on("subtract", quotient, whole), half), on("add", whole, one), whole)
    return whole, on("copysign", select(wraps, on("add", rest, b), rest), b)


def _on_integers(name: str, dtype: np.dtype, a: Reg, b: Reg, checked: bool) -> Reg:
    plain, zero, is_signed = {"add": "add", "subtract": "sub", "multiply": "mul"}, literal(a.type, 0), dtype.kind == "i"
    if name in plain and checked:
        pair = code.call("{i64, i1}", f"llvm.s{plain[name]}.with.overflow.i64", a, b)
        code.guard(negated(code.value("i1", f"extractvalue {{i64, i1}} {pair}, 1")), "a whole number past 64 bits")
        return code.value("i64", f"extractvalue {{i64, i1}} {pair}, 0")
    if name in plain or name in BITWISE:
        return code.binary({**plain, **BITWISE}[name], a, b)
    if name in ("negative", "absolute"):
        opposite = _on_integers("subtract", dtype, zero, a, checked)
        return opposite if name == "negative" else select(_compare("lt", dtype, a, zero), opposite, a)
    if name == "invert":
        return code.binary("xor", a, -1)
    if name in ("left_shift", "right_shift"):
        code.guard(_compare("lt", np.dtype("u8"), b, literal(a.type, 8 * dtype.itemsize)), "a shift out of range")
        return code.binary("shl" if name == "left_shift" else "ashr" if is_signed else "lshr", a, b)
    if name == "power":
        return _whole_power(dtype, a, b, checked)
    if name not in ("floor_divide", "remainder"):
        raise KeyError(name)
    code.guard(_compare("ne", dtype, b, zero), "a division by zero")
    if not is_signed:
        return code.binary("udiv" if name == "floor_divide" else "urem", a, b)
    code.guard(_compare("ne", dtype, a, literal(a.type, np.iinfo(dtype).min)), "a whole number past its type's range")
    rest = code.binary("srem", a, b)
    wraps = _compare("ne", dtype, rest, zero) & _compare("lt", dtype, code.binary("xor", rest, b), zero)
    if name == "remainder":
        return select(wraps, code.binary("add", rest, b), rest)
    return code.binary("sub", code.binary("sdiv", a, b), code.convert("zext", wraps, a.type))


def _whole_power(dtype: np.dtype, base: Reg, exponent: Reg, checked: bool) -> Any:
    times = converted(Number(exponent, dtype.type), INT)
    code.guard(_compare("lt", np.dtype("u8"), times, as_reg(4096)), "a negative or huge power of a whole number")
    result = Local(base.type, literal(base.type, 1))
    with code.count_to(times):
        result.set(_on_integers("multiply", dtype, result.get(), base, checked))
    return result.get()
