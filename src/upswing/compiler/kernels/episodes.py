"""Running sums over a rollout's rewards."""

import numpy as np

from upswing.compiler.kernels.jit import Array, kernel

TOTAL, ARRIVALS, LENGTH = range(3)


@kernel
def tally(reward: Array, valid: Array, start: Array, ended: Array, running: Array, finished: Array) -> None:
    """Carry each env's `running [B, 3]` sums through `[T, B, A]` steps. Where an episode ended they move to
    `finished [T, B, 3]`."""
    for t in range(reward.shape[0]):
        for b in range(reward.shape[1]):
            stepped = False
            for a in range(reward.shape[2]):
                if valid[t, b, a]:
                    running[b, TOTAL] += reward[t, b, a]
                    running[b, ARRIVALS] += start[t, b, a]
                    stepped = True
            running[b, LENGTH] += stepped
            if ended[t, b]:
                for i in range(3):
                    finished[t, b, i], running[b, i] = running[b, i], 0


@kernel
def discounted_squares(reward: Array, valid: Array, start: Array, gamma: float, running: Array) -> float:
    """The sum of squares of each agent's discounted return so far, which `running [B, A]` carries."""
    squares = np.float64(0)
    for t in range(reward.shape[0]):
        for b in range(reward.shape[1]):
            for a in range(reward.shape[2]):
                if valid[t, b, a]:
                    running[b, a] = reward[t, b, a] + (0.0 if start[t, b, a] else gamma * running[b, a])
                    squares += running[b, a] ** 2
    return squares
