"""Fetching rows of a rollout by slot, as a policy's features. The plain twin is `nn.inputs.Inputs`."""

import math

import numpy as np

from upswing.kernels.compile import Array, kernel


@kernel
def gather(source: Array, index: Array, out: Array) -> None:
    for j in range(out.shape[1]):
        for i in range(out.shape[0]):
            out[i, j] = source[index[i], j]


@kernel
def normalise(obs: Array, index: Array, mean: Array, scale: Array, clip: float, out: Array) -> None:
    """`out = clamp((obs[index] - mean) * scale)`, where an inf or NaN reads as 0."""
    limit = np.float32(clip)
    for j in range(out.shape[1]):
        for i in range(out.shape[0]):
            value = obs[index[i], j]
            value = value if math.isfinite(value) else np.float32(0)
            out[i, j] = min(max((value - mean[j]) * scale[j], -limit), limit)


@kernel
def find_hot(obs: Array, index: Array, choices: Array, hot: Array) -> None:
    """The one-hot feature that each column of `obs[index]` turns on, or -1 if it holds no choice."""
    for i in range(hot.shape[0]):
        first = 0
        for j in range(len(choices)):
            hot[i, j] = first + int(obs[index[i], j]) if 0 <= obs[index[i], j] < choices[j] else -1
            first += choices[j]


@kernel
def mark(hot: Array, out: Array) -> None:
    """Turn those features on in `out`, which must be zeros."""
    for i in range(hot.shape[0]):
        for j in range(hot.shape[1]):
            if hot[i, j] >= 0:
                out[i, hot[i, j]] = 1


@kernel
def remember(taken: Array, start: Array, blank: float, following: Array, final: Array) -> None:
    """Show `taken [N, K]` with the next observation, unless it starts an episode, and with the final one."""
    for i in range(taken.shape[0]):
        for j in range(taken.shape[1]):
            final[i, j] = taken[i, j]
            following[i, j] = blank if start[i] else taken[i, j]
