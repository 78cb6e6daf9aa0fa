"""An explicit SIMD value for kernels: `LANES` float32 numbers, with `+ - * /` against vectors and scalars.

A kernel walks a row with `for j in range(0, columns, LANES)`. `load` and `store` take a 2-D float32 array whose
rows are contiguous, and stop at the row's end, so no size needs padding or a second loop.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def _lanes() -> int:
    """Enough that four vectors fill half of the registers, which hides the latency of a multiply-add."""
    features = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
    if "+avx512f" in features:
        return 32
    return 16 if "+avx" in features or "+neon" in features else 8


LANES = _lanes()
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)
Vector = Any


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"Vector{LANES}")


VECTOR = VectorType()


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def _spread(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, cgutils.int32_t(0)), empty, INTEGERS(None))


def _vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [
        value if kind == VECTOR else _spread(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _llvm(builder: Any, name: str, returns: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments, **flags)


def _operation(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels out of `emit(builder, *vectors)`. Scalar arguments are spread."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, *kinds: Any) -> Any:
            def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
                return emit(builder, *_vectors(context, builder, kinds, cgutils.unpack_tuple(builder, given[0])))

            return returns(types.StarArgTuple.from_types(kinds)), build

        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(resolve)

    return define


def _define_arithmetic(instruction: str, *operators: Any) -> None:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        # `contract` allows a fused multiply-add and nothing else, so inf and NaN keep their meaning.
        return getattr(builder, instruction)(*_vectors(context, builder, signature.args, given), flags=["contract"])

    for each in operators:
        type_callable(each)(lambda _: lambda left, right: VECTOR if VECTOR in (left, right) else None)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(each, *pair)(build)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv, operator.itruediv)


@_operation(VECTOR)
def splat(builder: Any, x: Any) -> Any:
    """A scalar in every lane."""
    return x


@_operation(VECTOR)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a < b else otherwise`, lane by lane. A NaN compares as false."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_operation(VECTOR)
def sqrt(builder: Any, x: Any) -> Any:
    return _llvm(builder, f"sqrt.v{LANES}f32", FLOATS, x)


@_operation(VECTOR)
def shift_into_exponent(builder: Any, x: Any) -> Any:
    """The floats whose exponent fields are the low bits of `x`."""
    return builder.bitcast(builder.shl(builder.bitcast(x, INTEGERS), INTEGERS([23] * LANES)), FLOATS)


@_operation(types.float32)
def total(builder: Any, x: Any) -> Any:
    """The sum of the lanes."""
    name = f"vector.reduce.fadd.v{LANES}f32"
    return _llvm(builder, name, ir.FloatType(), ir.FloatType()(-0.0), x, fastmath=["reassoc"])


@_operation(types.float32)
def largest(builder: Any, x: Any) -> Any:
    """The largest lane. No lane may be NaN."""
    return _llvm(builder, f"vector.reduce.fmax.v{LANES}f32", ir.FloatType(), x, fastmath=["nnan"])


def _locate(context: Any, builder: Any, kind: Any, array: Any, i: Any, j: Any) -> tuple[Any, Any, Any]:
    """A pointer to `array[i, j]`, whether a whole vector fits there, and which lanes do."""
    struct = context.make_array(kind)(context, builder, array)
    row = cgutils.pointer_add(builder, struct.data, builder.mul(i, builder.extract_value(struct.strides, 0)))
    left = builder.sub(builder.extract_value(struct.shape, 1), j)
    lanes = builder.icmp_signed(
        "<", INTEGERS(list(range(LANES))), _spread(builder, builder.trunc(left, INTEGERS.element))
    )
    pointer = builder.bitcast(builder.gep(row, [j]), FLOATS.as_pointer())
    return pointer, builder.icmp_signed(">=", left, left.type(LANES)), lanes


def _is_matrix(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.ndim == 2 and kind.dtype == types.float32


def _load(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    pointer, fits, lanes = _locate(context, builder, signature.args[0], *given[:3])
    fill = _spread(builder, given[3]) if len(given) > 3 else FLOATS(None)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(fits, likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=4), result)
        with part:
            name = f"masked.load.v{LANES}f32.p0"
            builder.store(_llvm(builder, name, FLOATS, pointer, cgutils.int32_t(4), lanes, fill), result)
    return builder.load(result)


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """`array[i, j : j + LANES]`, with zeros in the lanes past the row's end."""
    return (VECTOR(array, types.intp, types.intp), _load) if _is_matrix(array) else None


@intrinsic
def load_or(_: Any, array: Any, i: Any, j: Any, fill: Any) -> Any:
    """As `load`, with `fill` past the row's end."""
    return (VECTOR(array, types.intp, types.intp, types.float32), _load) if _is_matrix(array) else None


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, x: Any) -> Any:
    """`array[i, j : j + LANES] = x`, as far as the row goes."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        pointer, fits, lanes = _locate(context, builder, array, *given[:3])
        with builder.if_else(fits, likely=True) as (whole, part):
            with whole:
                builder.store(given[3], pointer, align=4)
            with part:
                arguments = given[3], pointer, cgutils.int32_t(4), lanes
                _llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)

    return (types.void(array, types.intp, types.intp, VECTOR), build) if _is_matrix(array) else None


for _each in (load, load_or, store):
    _each.reads_vectors = True
