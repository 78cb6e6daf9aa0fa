"""Diagonal Gaussians with means `[N, K]` and one `log_std [K]`. The plain twin is `nn.heads.ActionHead`."""

import math

import numpy as np

from upswing.kernels.compile import Array, kernel

HALF_LOG_TAU = np.float32(0.5 * math.log(math.tau))
HALF = np.float32(0.5)


@kernel
def draw(mean: Array, log_std: Array, normal: Array, action: Array) -> None:
    for k in range(mean.shape[1]):
        std = math.exp(log_std[k])
        for i in range(mean.shape[0]):
            action[i, k] = mean[i, k] + std * normal[i, k]


@kernel
def score(mean: Array, log_std: Array, action: Array, log_prob: Array, entropy: Array) -> None:
    """Add the log-density of `action`, and the entropy, to the sums `[N]` over sub-actions."""
    for k in range(mean.shape[1]):
        inverse_std, log_norm = math.exp(-log_std[k]), log_std[k] + HALF_LOG_TAU
        for i in range(mean.shape[0]):
            z = (action[i, k] - mean[i, k]) * inverse_std
            log_prob[i] -= HALF * z * z + log_norm
            entropy[i] += HALF + log_norm


@kernel
def score_backward(
    mean: Array,
    log_std: Array,
    action: Array,
    d_log_prob: Array,
    d_entropy: Array,
    d_mean: Array,
    d_log_std: Array,
) -> None:
    """With `z = (action - mean) / std`: `d_mean = d_log_prob * z / std`, and
    `d_log_std += sum(d_log_prob * (z**2 - 1) + d_entropy)`."""
    for k in range(mean.shape[1]):
        inverse_std, gradient = math.exp(-log_std[k]), np.float32(0)
        for i in range(mean.shape[0]):
            z = (action[i, k] - mean[i, k]) * inverse_std if d_log_prob[i] else np.float32(0)
            d_mean[i, k] = d_log_prob[i] * z * inverse_std
            gradient += d_log_prob[i] * z * z - d_log_prob[i] + d_entropy[i]
        d_log_std[k] += gradient
