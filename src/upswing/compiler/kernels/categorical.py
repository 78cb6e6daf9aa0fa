"""Categorical distributions from float32 logits `[N, choices]`, without ever storing the probabilities.

The plain twin is `log_softmax` with `gather`. A logit may be -inf.
"""

import math

from upswing.compiler.kernels.jit import Array, inline, kernel
from upswing.compiler.kernels.vector import (
    LANES,
    exp,
    largest,
    load,
    load_or,
    log_of_small,
    maximum,
    splat,
    store,
    total,
    transpose,
)

ILLEGAL = -1e30  # Its probability is exactly 0, and 0 times it is not NaN.
PEAK, LOG_SUM, ENTROPY = range(3)
SUMMARY_SIZE = 3

FEW = 24  # With up to this many choices, a vector along a row would be mostly idle.


@inline
def _peak(logits: Array, i: int) -> float:
    peak = splat(ILLEGAL)
    for j in range(0, logits.shape[1], LANES):
        peak = maximum(peak, load_or(logits, i, j, ILLEGAL))
    return largest(peak)


@inline
def _shifted(logits: Array, i: int, j: int, peak: float) -> float:
    return maximum(load_or(logits, i, j, -math.inf) - peak, ILLEGAL)


@kernel
def summarise(logits: Array, summary: Array) -> None:
    """Fill `summary [N, 3]`: each row's largest logit, `log(sum(exp(logits - largest)))` and entropy."""
    # Three short loops, in which the processor overlaps several rows. In one long loop it would wait.
    for i in range(logits.shape[0]):
        summary[i, PEAK] = _peak(logits, i)
    for i in range(logits.shape[0]):
        mass, moment = splat(0.0), splat(0.0)
        for j in range(0, logits.shape[1], LANES):
            shifted = _shifted(logits, i, j, summary[i, PEAK])
            weight = exp(shifted)
            mass += weight
            moment += weight * shifted
        summary[i, LOG_SUM], summary[i, ENTROPY] = total(mass), total(moment) / total(mass)
    for i in range(logits.shape[0]):
        summary[i, LOG_SUM] = math.log(summary[i, LOG_SUM])
        summary[i, ENTROPY] = summary[i, LOG_SUM] - summary[i, ENTROPY]


@inline
def _choice(logits: Array, action: Array, i: int) -> int:
    """Clamped, since a slot that counts nowhere may hold anything."""
    return min(max(int(action[i]), 0), logits.shape[1] - 1)


@kernel
def pick(logits: Array, summary: Array, action: Array, log_prob: Array, entropy: Array) -> None:
    """Add the log-probability of `action [N]`, and the entropy, to the sums `[N]` over sub-actions."""
    for i in range(logits.shape[0]):
        log_prob[i] += logits[i, _choice(logits, action, i)] - summary[i, PEAK] - summary[i, LOG_SUM]
        entropy[i] += summary[i, ENTROPY]


@kernel
def pick_backward(
    logits: Array, summary: Array, action: Array, d_log_prob: Array, d_entropy: Array, d_logits: Array
) -> None:
    """`d_logits = d_log_prob * (one_hot(action) - p) - d_entropy * p * (log p + entropy)`."""
    for i in range(logits.shape[0]):
        counts = d_log_prob[i] != 0 or d_entropy[i] != 0  # A row that does not may hold NaN.
        for j in range(0, logits.shape[1], LANES):
            log_p = _shifted(logits, i, j, summary[i, PEAK]) - summary[i, LOG_SUM]
            slope = d_log_prob[i] + d_entropy[i] * (log_p + summary[i, ENTROPY])
            store(d_logits, i, j, 0.0 - exp(log_p) * slope if counts else splat(0.0))
        d_logits[i, _choice(logits, action, i)] += d_log_prob[i]


@kernel
def weighted_sum(logits: Array, action: Array, weight: Array, summary: Array, d_logits: Array) -> float:
    """`sum(weight * log p[action])` and its gradient together, with one exponential for each logit."""
    for i in range(logits.shape[0]):
        summary[i, PEAK] = _peak(logits, i)
    for i in range(logits.shape[0]):
        mass = splat(0.0)
        for j in range(0, logits.shape[1], LANES):
            unnormalised = exp(_shifted(logits, i, j, summary[i, PEAK]))
            store(d_logits, i, j, unnormalised)
            mass += unnormalised
        summary[i, LOG_SUM] = total(mass)
    result = 0.0
    for i in range(logits.shape[0]):
        choice, mass_sum = _choice(logits, action, i), summary[i, LOG_SUM]
        for j in range(0, logits.shape[1], LANES):
            store(d_logits, i, j, load(d_logits, i, j) * (-weight[i] / mass_sum))
        d_logits[i, choice] += weight[i]
        result += weight[i] * (logits[i, choice] - summary[i, PEAK] - math.log(mass_sum))
    return result


@kernel
def weighted_sum_of_few(logits: Array, action: Array, weight: Array, scratch: Array, d_logits: Array) -> float:
    """`weighted_sum` for up to `FEW` choices, with vectors that run across the samples.

    It transposes a vector's worth of `logits [N, choices]` at a time into `scratch [choices + 1, LANES]`. `weight` is
    `[1, N]`, and every action is in range.
    """
    result, choices = 0.0, logits.shape[1]
    for first in range(0, len(logits), LANES):
        last = min(first + LANES, len(logits))
        across = scratch[:choices, : last - first]
        transpose(logits[first:last], across)
        peak, mass, weights = splat(ILLEGAL), splat(0.0), load(weight, 0, first)
        for j in range(choices):
            peak = maximum(peak, load(across, j, 0))
        for j in range(choices):
            unnormalised = exp(load(across, j, 0) - peak)
            store(across, j, 0, unnormalised)
            mass += unnormalised
        factor = (0.0 - weights) / mass
        for j in range(choices):
            store(across, j, 0, load(across, j, 0) * factor)
        transpose(across, d_logits[first:last])
        store(scratch, choices, 0, peak)
        result -= total(weights * log_of_small(mass))
        for i in range(first, last):
            d_logits[i, action[i]] += weight[0, i]
            result += weight[0, i] * (logits[i, action[i]] - scratch[choices, i - first])
    return result
