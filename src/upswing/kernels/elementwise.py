"""Activations, copies and sums over 2-D float32 arrays with contiguous rows. The plain twins are torch's own."""

from upswing.kernels import functions
from upswing.kernels.compile import Array, inline, kernel
from upswing.kernels.vector import LANES, Vector, if_less, load, splat, store


@kernel
def tanh(x: Array) -> None:
    for i in range(x.shape[0]):
        for j in range(0, x.shape[1], LANES):
            store(x, i, j, functions.tanh(load(x, i, j)))


@kernel
def tanh_backward(y: Array, gradient: Array) -> None:
    """Carry `gradient` back, in place, through the tanh whose output was `y`."""
    for i in range(y.shape[0]):
        for j in range(0, y.shape[1], LANES):
            output = load(y, i, j)
            store(gradient, i, j, load(gradient, i, j) * (1.0 - output * output))


@inline
def _positive(x: Vector) -> Vector:
    """1 or 0. Choosing between a loaded value and 0 instead would compile to a masked store, which is slow."""
    return if_less(0.0, x, 1.0, 0.0)


@kernel
def relu(x: Array) -> None:
    for i in range(x.shape[0]):
        for j in range(0, x.shape[1], LANES):
            value = load(x, i, j)
            store(x, i, j, value * _positive(value))


@kernel
def relu_backward(y: Array, gradient: Array) -> None:
    """Carry `gradient` back, in place, through the ReLU whose output was `y`."""
    for i in range(y.shape[0]):
        for j in range(0, y.shape[1], LANES):
            store(gradient, i, j, load(gradient, i, j) * _positive(load(y, i, j)))


@kernel
def add(a: Array, b: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, load(a, i, j) + load(b, i, j))


@kernel
def add_rows(x: Array, out: Array) -> None:
    """`out[0] += x.sum(0)`."""
    for j in range(0, x.shape[1], LANES):
        column = load(out, 0, j)
        for i in range(x.shape[0]):
            column += load(x, i, j)
        store(out, 0, j, column)


@kernel
def copy_unless(cleared: Array, x: Array, out: Array) -> None:
    """`out[i] = 0 if cleared[i] else x[i]`: how memory is reset at an episode's start."""
    for i in range(out.shape[0]):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, splat(0.0) if cleared[i] else load(x, i, j))


@kernel
def copy(x: Array, out: Array) -> None:
    """`out[:] = x` for any strides, so also a transpose."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = x[i, j]


@kernel
def clear(out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, splat(0.0))


@kernel
def copy_rows(x: Array, out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, load(x, i, j))
