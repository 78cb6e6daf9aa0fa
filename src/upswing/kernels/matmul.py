"""Matrix products for the small batches of acting and recurrence, where BLAS spends its time setting up.

All arrays are 2-D float32. The plain twin of each kernel is `torch.addmm`.
"""

import numpy as np

from upswing.kernels.compile import Array, Kernel, kernel
from upswing.kernels.vector import LANES, load, load_whole, splat, store, total

DEPTH_BLOCK = 128  # This many rows of a strip of `b` stay in the first-level cache.


@kernel
def matmul(a: Array, b: Array, start: Array, out: Array) -> None:
    """`out = start + a @ b`, in tiles of four rows by one vector that stay in registers.

    `a` may have any strides, so its transpose is free. The other three have contiguous rows. `start` may be
    `out` itself, or one row broadcast.
    """
    rows, depth = a.shape
    last = rows - 1
    for first in range(0, depth, DEPTH_BLOCK):
        source = out if first else start
        # Unsigned, or every step of the inner loop would allow for a negative index.
        begin, end = np.uintp(first), np.uintp(min(first + DEPTH_BLOCK, depth))
        for j in range(0, out.shape[1], LANES):
            for i0 in range(0, rows, 4):
                # A tile that overhangs computes the last row more than once, which needs no second loop.
                i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
                sum0, sum1 = load(source, i0, j), load(source, i1, j)
                sum2, sum3 = load(source, i2, j), load(source, i3, j)
                if j + LANES <= out.shape[1]:
                    for k in range(begin, end):
                        strip = load_whole(b, k, j)
                        sum0, sum1 = sum0 + a[i0, k] * strip, sum1 + a[i1, k] * strip
                        sum2, sum3 = sum2 + a[i2, k] * strip, sum3 + a[i3, k] * strip
                else:
                    for k in range(begin, end):
                        strip = load(b, k, j)
                        sum0, sum1 = sum0 + a[i0, k] * strip, sum1 + a[i1, k] * strip
                        sum2, sum3 = sum2 + a[i2, k] * strip, sum3 + a[i3, k] * strip
                store(out, i0, j, sum0)
                store(out, i1, j, sum1)
                store(out, i2, j, sum2)
                store(out, i3, j, sum3)


@kernel
def matmul_pair(a: Array, b: Array, start: Array, out: Array) -> None:
    """`matmul` for one or two rows, in tiles of two rows by two vectors. The columns must fill those tiles."""
    last = len(a) - 1
    for j in range(0, out.shape[1], 2 * LANES):
        left0, right0 = load_whole(start, 0, j), load_whole(start, 0, j + LANES)
        left1, right1 = load_whole(start, last, j), load_whole(start, last, j + LANES)
        for k in range(np.uintp(a.shape[1])):
            left, right = load_whole(b, k, j), load_whole(b, k, j + LANES)
            left0, right0 = left0 + a[0, k] * left, right0 + a[0, k] * right
            left1, right1 = left1 + a[last, k] * left, right1 + a[last, k] * right
        store(out, 0, j, left0)
        store(out, 0, j + LANES, right0)
        store(out, last, j, left1)
        store(out, last, j + LANES, right1)


def product_for(rows: int, columns: int) -> Kernel:
    """The quickest kernel for `start + a @ b` of this shape."""
    return matmul_pair if rows <= 2 and columns % (2 * LANES) == 0 else matmul


@kernel
def row_dots(a: Array, b: Array, start: Array, out: Array) -> None:
    """`out = start + a @ b.T`, for results too narrow to fill a vector. `a` and `b` have contiguous rows."""
    for j in range(out.shape[1]):
        for i in range(out.shape[0]):
            dot = splat(0.0)
            for k in range(0, a.shape[1], LANES):
                dot += load(a, i, k) * load(b, j, k)
            out[i, j] = start[i, j] + total(dot)
