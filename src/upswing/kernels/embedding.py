"""A dense layer on one-hot features, as a sum of rows of its transposed weight, `table [features, size]`.

`hot [N, columns]` holds each row's active features, or -1. The plain twin is `nn.Linear` on the one-hot rows.
"""

from upswing.kernels.compile import Array, kernel
from upswing.kernels.vector import LANES, load, store


@kernel
def embed(hot: Array, table: Array, start: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(0, out.shape[1], LANES):
            total = load(start, i, j)
            for column in range(hot.shape[1]):
                if hot[i, column] >= 0:
                    total += load(table, hot[i, column], j)
            store(out, i, j, total)


@kernel
def embed_backward(hot: Array, d_out: Array, d_table: Array) -> None:
    for i in range(d_out.shape[0]):
        for column in range(hot.shape[1]):
            feature = hot[i, column]
            if feature >= 0:
                for j in range(0, d_out.shape[1], LANES):
                    store(d_table, feature, j, load(d_table, feature, j) + load(d_out, i, j))
