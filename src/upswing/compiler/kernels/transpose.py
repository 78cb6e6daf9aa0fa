"""Transposes, in tiles that stay in registers. The plain twin is `out[:] = x.T`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from upswing.compiler.kernels.jit import Array, kernel

TILE = 8
ROW = ir.VectorType(ir.FloatType(), TILE)
# Interleaving each row with the one half a tile below it, log2(TILE) times over, transposes the tile.
HALVES = [[half + k // 2 + k % 2 * TILE for k in range(TILE)] for half in (0, TILE // 2)]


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
    """`out[:] = x.T`, for float32 arrays with contiguous rows."""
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
