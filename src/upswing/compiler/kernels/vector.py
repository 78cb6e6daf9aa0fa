"""An explicit SIMD value for kernels: `LANES` float32 numbers, with `+ - * /` against vectors and scalars.

A kernel walks a row with `for j in range(0, columns, LANES)`. `load` and `store` take a 2-D float32 array whose
rows are contiguous, and stop at the row's end, so no size needs padding or a second loop. A NaN stays a NaN in
each of the elementary functions.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from upswing.compiler.kernels.jit import Array, before_compiling, cgutils, extending, inline, intrinsic, kernel, types
from upswing.compiler.kernels.processor import REGISTERS, WIDTH

# Adding this rounds a float32 to a whole number n, and leaves n + 127 in its low bits: the exponent of 2**n.
ROUNDER = 1.5 * 2**23 + 127
LOG2_HIGH = 0.693359375  # Exact in few bits, so that n times it is exact too.
LOG2_LOW = math.log(2) - LOG2_HIGH

TILE = 8
ROW = ir.VectorType(ir.FloatType(), TILE)
# Interleaving each row with the one half a tile below it, log2(TILE) times over, transposes the tile.
HALVES = [[half + k // 2 + k % 2 * TILE for k in range(TILE)] for half in (0, TILE // 2)]

# Enough that four vectors fill up to half of the registers, which hides the latency of a multiply-add.
LANES = min(WIDTH * REGISTERS // 8, 32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)
Vector = Any


@functools.cache
def _vector() -> Any:
    """Numba's type for a vector."""
    kind = type("VectorType", (types.Type,), {})
    extending.register_model(kind)(lambda manager, each: extending.models.PrimitiveModel(manager, each, FLOATS))
    return kind(f"Vector{LANES}")


def _spread(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, cgutils.int32_t(0)), empty, INTEGERS(None))


def _vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [
        value if kind == _vector() else _spread(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _llvm(builder: Any, name: str, returns: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments, **flags)


def _operation(returns: Callable[[], Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels out of `emit(builder, *vectors)`. Scalar arguments are spread."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, *kinds: Any) -> Any:
            def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
                return emit(builder, *_vectors(context, builder, kinds, cgutils.unpack_tuple(builder, given[0])))

            return returns()(types.StarArgTuple.from_types(kinds)), build

        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(resolve)

    return define


@before_compiling
def _define_arithmetic() -> None:
    vector, kind = _vector(), type(_vector())

    def build(instruction: str, context: Any, builder: Any, signature: Any, given: Any) -> Any:
        # `contract` allows a fused multiply-add and nothing else, so inf and NaN keep their meaning.
        return getattr(builder, instruction)(*_vectors(context, builder, signature.args, given), flags=["contract"])

    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for each in (getattr(operator, name), getattr(operator, f"i{name}")):
            extending.type_callable(each)(lambda _: lambda left, right: vector if vector in (left, right) else None)
            for pair in ((kind, kind), (kind, types.Number), (types.Number, kind)):
                extending.lower_builtin(each, *pair)(functools.partial(build, instruction))


@_operation(_vector)
def splat(builder: Any, x: Any) -> Any:
    """A scalar in every lane."""
    return x


@_operation(_vector)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a < b else otherwise`, lane by lane. A NaN compares as false."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_operation(_vector)
def sqrt(builder: Any, x: Any) -> Any:
    return _llvm(builder, f"sqrt.v{LANES}f32", FLOATS, x)


@_operation(_vector)
def shift_into_exponent(builder: Any, x: Any) -> Any:
    """The floats whose exponent fields are the low bits of `x`."""
    return builder.bitcast(builder.shl(builder.bitcast(x, INTEGERS), INTEGERS([23] * LANES)), FLOATS)


@_operation(lambda: types.float32)
def total(builder: Any, x: Any) -> Any:
    """The sum of the lanes."""
    name = f"vector.reduce.fadd.v{LANES}f32"
    return _llvm(builder, name, ir.FloatType(), ir.FloatType()(-0.0), x, fastmath=["reassoc"])


@_operation(lambda: types.float32)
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
    return (_vector()(array, types.intp, types.intp), _load) if _is_matrix(array) else None


@intrinsic
def load_or(_: Any, array: Any, i: Any, j: Any, fill: Any) -> Any:
    """As `load`, with `fill` past the row's end."""
    return (_vector()(array, types.intp, types.intp, types.float32), _load) if _is_matrix(array) else None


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

    return (types.void(array, types.intp, types.intp, _vector()), build) if _is_matrix(array) else None


for _each in (load, load_or, store):
    _each.reads_vectors = True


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
    """2**n times a Taylor series in what is left of x, good to float32's rounding. Exactly 0 below -87."""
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


@intrinsic
def _transpose_tile(_: Any, x: Any, i: Any, j: Any, out: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, given: Any) -> None:
        def rows(kind: Any, array: Any, first: Any, column: Any) -> list[Any]:
            struct = context.make_array(kind)(context, builder, array)
            places = ([builder.add(first, first.type(k)), column] for k in range(TILE))
            pointers = (cgutils.get_item_pointer(context, builder, kind, struct, place) for place in places)
            return [builder.bitcast(pointer, ROW.as_pointer()) for pointer in pointers]

        tile = [builder.load(pointer, align=4) for pointer in rows(x, given[0], given[1], given[2])]
        masks = [ir.VectorType(ir.IntType(32), TILE)(half) for half in HALVES]
        for _ in range(TILE.bit_length() - 1):
            pairs = zip(tile[: TILE // 2], tile[TILE // 2 :], strict=True)
            tile = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
        for row, pointer in zip(tile, rows(out, given[3], given[2], given[1]), strict=True):
            builder.store(row, pointer, align=4)

    return types.void(x, types.intp, types.intp, out), build


_transpose_tile.reads_vectors = True


@kernel
def transpose(x: Array, out: Array) -> None:
    """`out[:] = x.T`, for float32 arrays with contiguous rows, in tiles that stay in registers."""
    rows, columns = x.shape
    if min(rows, columns) < TILE:
        source, target = (x.T, out) if rows > columns else (x, out.T)  # The long side makes the inner loop.
        for i in range(source.shape[0]):
            for j in range(source.shape[1]):
                target[i, j] = source[i, j]
        return
    for i in range(0, rows, TILE):
        for j in range(0, columns, TILE):
            _transpose_tile(x, min(i, rows - TILE), min(j, columns - TILE), out)  # The last tiles overlap.
