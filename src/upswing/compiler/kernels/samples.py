"""Shuffling and measuring a rollout's samples. Each is a few calls of NumPy or torch in one, which are its twin.

As a rule there is one agent, and a loop of one turn costs more than its body. So the loop over agents is outermost.
"""

import functools

import numpy as np

from upswing.compiler.kernels.jit import Array, Kernel, kernel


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


@kernel
def splice(truncated: Array, start: Array, index: Array, place: Array) -> int:
    """Fill the `index [2T + 1, B, A]` and `place [T + 1, B]` of `Rollout.with_final_observations`. Gives its rows."""
    steps, envs, agents = truncated.shape
    for t in range(steps + 1):
        for b in range(envs):
            place[t, b] = 0
    for a in range(agents):
        for t in range(steps):
            for b in range(envs):
                place[t + 1, b] |= truncated[t, b, a] & start[t + 1, b, a]
    rows = 0
    for b in range(envs):
        for t in range(steps):
            place[t + 1, b] += place[t, b] + 1
        rows = max(rows, place[steps, b] + 1)
    for a in range(agents):
        for t in range(steps + 1):
            for b in range(envs):
                index[place[t, b], b, a] = (t * envs + b) * agents + a
                if t and place[t, b] > place[t - 1, b] + 1:
                    index[place[t, b] - 1, b, a] = ((steps + t) * envs + b) * agents + a
        for b in range(envs):
            for row in range(place[steps, b] + 1, rows):
                index[row, b, a] = index[row - 1, b, a]
    return rows


@kernel
def scaled_steps(reward: Array, valid: Array, unit: float, values: Array, place: Array, out: Array) -> None:
    """`out [3, T, B, A]` gets each valid `reward / unit`, the row `place [T, B]` of `values`, and the row after it."""
    for a in range(reward.shape[2]):
        for t in range(reward.shape[0]):
            for b in range(reward.shape[1]):
                out[0, t, b, a] = np.float32(reward[t, b, a] if valid[t, b, a] else 0.0) / np.float32(unit)
                out[1, t, b, a], out[2, t, b, a] = values[place[t, b], b, a], values[place[t, b] + 1, b, a]


@kernel
def are_bounded(obs: Array, log_prob: Array, reward: Array, largest: float) -> bool:
    """Whether the first two are finite, and no reward's size is over `largest`. All are flat."""
    are_all = True
    for i in range(len(obs)):
        are_all &= abs(obs[i]) < np.inf
    for i in range(len(reward)):
        are_all &= (abs(log_prob[i]) < np.inf) & (abs(reward[i]) <= largest)
    return are_all


@kernel
def add_moments(x: Array, counted: Array, mean: Array, deviations: Array, count: Array, out: Array) -> None:
    """Take `x[counted]` into each column's running `mean`, its sum of squared `deviations` and their `count [1]`.

    `out [2, K]` gets the shift and the scale that normalise. A column that has never varied has its size as its unit.
    """
    old, new = count[0], counted.sum()
    count[0] = old + new
    for k in range(x.shape[1]):
        own_mean, variance = _mean_and_variance(x[:, k], counted)
        shift, share = own_mean - mean[k], new / count[0]
        deviations[k] += variance * new + shift**2 * (old * share)
        mean[k] += shift * share
        spread = np.sqrt(deviations[k] / count[0])
        unit = spread if spread > 1e-7 * abs(mean[k]) else abs(mean[k])
        out[0, k], out[1, k] = mean[k], 1 / unit if unit > 1e-30 else 1.0


@functools.partial(Kernel, fastmath={"reassoc"})
def _mean_and_variance(x: Array, counted: Array) -> tuple[float, float]:
    count, total, squares = 0, 0.0, 0.0
    for i in range(len(x)):
        count, total = count + counted[i], total + (x[i] if counted[i] else 0.0)
    mean = total / count
    for i in range(len(x)):
        squares += (x[i] - mean) ** 2 if counted[i] else 0.0
    return mean, squares / count


@kernel
def standardize(x: Array, counted: Array, rounding: float, out: Array) -> None:
    """All are flat. `out` is 0 where it is not counted, and everywhere if the deviation is `rounding` of the mean."""
    mean, variance = _mean_and_variance(x, counted)
    deviation = np.sqrt(variance)
    factor = 0.0 if deviation <= rounding * abs(mean) else 1 / deviation
    for i in range(len(x)):
        out[i] = (x[i] - mean) * factor if counted[i] else 0.0


@kernel
def share_explained(returns: Array, errors: Array, counted: Array) -> float:
    """`1 - var(errors) / var(returns)`, or 0 where that is not finite."""
    share = 1 - _mean_and_variance(errors, counted)[1] / _mean_and_variance(returns, counted)[1]
    return share if np.isfinite(share) else 0.0


@kernel
def discounted_squares(reward: Array, valid: Array, start: Array, gamma: float, running: Array) -> float:
    """The sum of squares of each agent's discounted return so far, which `running [B, A]` carries."""
    squares = np.float64(0)
    for a in range(reward.shape[2]):
        for t in range(reward.shape[0]):
            for b in range(reward.shape[1]):
                if valid[t, b, a]:
                    running[b, a] = reward[t, b, a] + (0.0 if start[t, b, a] else gamma * running[b, a])
                    squares += running[b, a] ** 2
    return squares
