"""One step of an LSTM's or a GRU's gates, after the matrix products, and its backward pass.

Arrays are float32 with contiguous rows. Gates are `[N, gates, H]` in torch's order, and are worked on in place:
forward turns their inputs into their values, and backward turns those into the gradients of the inputs.
The plain twins are `nn.recurrent.LSTM` and `nn.recurrent.GRU`.
"""

from upswing.kernels.compile import Array, kernel
from upswing.kernels.functions import sigmoid, tanh
from upswing.kernels.vector import LANES, load, splat, store


@kernel
def lstm(gates: Array, bias: Array, start: Array, cell: Array, next_cell: Array, output: Array) -> None:
    """`c' = f * c + i * g` and `h' = o * tanh(c')`, with `c = 0` where an episode starts. `bias` is `[4, H]`."""
    for n in range(len(gates)):
        row = gates[n]
        for j in range(0, output.shape[1], LANES):
            write = sigmoid(load(row, 0, j) + load(bias, 0, j))
            keep = sigmoid(load(row, 1, j) + load(bias, 1, j))
            store(row, 0, j, write)
            store(row, 1, j, keep)
            candidate = tanh(load(row, 2, j) + load(bias, 2, j))
            store(row, 2, j, candidate)
            store(row, 3, j, sigmoid(load(row, 3, j) + load(bias, 3, j)))
            held = splat(0.0) if start[n] else load(cell, n, j)
            store(next_cell, n, j, keep * held + write * candidate)
        for j in range(0, output.shape[1], LANES):
            store(output, n, j, load(row, 3, j) * tanh(load(next_cell, n, j)))


@kernel
def lstm_backward(gates: Array, start: Array, cell: Array, next_cell: Array, d_output: Array, d_cell: Array) -> None:
    """`d_cell` comes in as the gradient of `next_cell` and leaves as that of `cell`."""
    for n in range(len(gates)):
        row = gates[n]
        for j in range(0, d_output.shape[1], LANES):
            write, keep, candidate, show = load(row, 0, j), load(row, 1, j), load(row, 2, j), load(row, 3, j)
            squashed, d_shown = tanh(load(next_cell, n, j)), load(d_output, n, j) * show
            d_next = load(d_cell, n, j) + d_shown * (1.0 - squashed * squashed)
            d_kept = splat(0.0) if start[n] else d_next * keep
            store(row, 0, j, d_next * candidate * write * (1.0 - write))
            store(row, 1, j, d_kept * load(cell, n, j) * (1.0 - keep))
            store(row, 2, j, d_next * write * (1.0 - candidate * candidate))
            store(row, 3, j, d_shown * squashed * (1.0 - show))
            store(d_cell, n, j, d_kept)


@kernel
def gru(gates: Array, from_state: Array, state: Array, output: Array) -> None:
    """`h' = n + z * (h - n)` with `n = tanh(gates[2] + r * from_state[2])`. `gates` come from the input."""
    for n in range(len(gates)):
        row, recurrent = gates[n], from_state[n]
        for j in range(0, output.shape[1], LANES):
            store(row, 0, j, sigmoid(load(row, 0, j) + load(recurrent, 0, j)))
            store(row, 1, j, sigmoid(load(row, 1, j) + load(recurrent, 1, j)))
        for j in range(0, output.shape[1], LANES):
            candidate = tanh(load(row, 2, j) + load(row, 0, j) * load(recurrent, 2, j))
            store(row, 2, j, candidate)
            store(output, n, j, candidate + load(row, 1, j) * (load(state, n, j) - candidate))


@kernel
def gru_backward(gates: Array, from_state: Array, state: Array, d_output: Array, d_state: Array) -> None:
    """`d_state` gets the part of the gradient of `state` that does not pass through the gates."""
    for n in range(len(gates)):
        row, recurrent = gates[n], from_state[n]
        for j in range(0, d_output.shape[1], LANES):
            reset, keep, candidate, d = (
                load(row, 0, j),
                load(row, 1, j),
                load(row, 2, j),
                load(d_output, n, j),
            )
            d_candidate = d * (1.0 - keep) * (1.0 - candidate * candidate)
            d_reset = d_candidate * load(recurrent, 2, j) * reset * (1.0 - reset)
            d_keep = d * (load(state, n, j) - candidate) * keep * (1.0 - keep)
            store(row, 0, j, d_reset)
            store(row, 1, j, d_keep)
            store(row, 2, j, d_candidate)
            store(recurrent, 0, j, d_reset)
            store(recurrent, 1, j, d_keep)
            store(recurrent, 2, j, d_candidate * reset)
            store(d_state, n, j, d * keep)
