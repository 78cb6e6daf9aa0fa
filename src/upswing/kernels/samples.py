"""Shuffling and measuring a rollout's samples. Each is a few of NumPy's calls in one, and those are its plain twin."""

import numpy as np

from upswing.kernels.compile import Array, kernel


def permutations(count: int, size: int, rng: np.random.Generator) -> Array:
    """`[count, size]`: each row is `range(size)` in a random order."""
    orders = np.empty((count, size), np.int64)
    _shuffle(rng.random(orders.shape), orders)
    return orders


@kernel
def _shuffle(uniform: Array, orders: Array) -> None:
    """Fisher and Yates's, from the inside out."""
    for n in range(len(orders)):
        for i in range(orders.shape[1]):
            j = min(int(uniform[n, i] * (i + 1)), i)
            orders[n, i] = orders[n, j]
            orders[n, j] = i


def moments(x: Array, counted: Array) -> Array:
    """`[2, K]`: the mean and the variance of each column of the float32 `x[counted]`, in float64."""
    out = np.empty((2, x.shape[1]))
    _moments(x, counted, out)
    return out


@kernel
def _moments(x: Array, counted: Array, out: Array) -> None:
    for k in range(x.shape[1]):
        count, total, squares = 0, 0.0, 0.0
        for i in range(len(x)):
            count, total = count + counted[i], total + (x[i, k] if counted[i] else 0.0)
        mean = total / count
        for i in range(len(x)):
            squares += (x[i, k] - mean) ** 2 if counted[i] else 0.0
        out[0, k], out[1, k] = mean, squares / count
