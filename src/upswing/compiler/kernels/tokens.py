"""Softmax over a vocabulary, in place on float32 logits `[N, V]` that are made for one use.

With thousands of choices the exponential is the cost, so each is taken once and left where its logit was.
Choice 0 is the end token, which is barred in the rows where `may_end [N]` is false.
"""

import math

from upswing.compiler.kernels.jit import Array, inline, kernel
from upswing.compiler.kernels.vector import LANES, exp, largest, load, load_or, maximum, splat, store, total


@inline
def _exponentiate(logits: Array, i: int, may_end: bool, scale: float) -> tuple[float, float]:
    """Replace row i by `exp(scale * (row - peak))`. Returns the peak, and the sum of the new row."""
    if not may_end:
        logits[i, 0] = -math.inf
    peaks = splat(-math.inf)
    for j in range(0, logits.shape[1], LANES):
        peaks = maximum(peaks, load_or(logits, i, j, -math.inf))
    peak, mass = largest(peaks), splat(0.0)
    for j in range(0, logits.shape[1], LANES):
        weight = exp((load_or(logits, i, j, -math.inf) - peak) * scale)
        store(logits, i, j, weight)
        mass += weight
    return peak, total(mass)


@kernel
def draw(logits: Array, may_end: Array, scale: float, uniform: Array, token: Array) -> None:
    """The first token at which the running sum of `exp(scale * logits)` passes `uniform [N]` times the whole.

    The search steps over whole vectors, then within one. Where rounding leaves it short, it takes the last
    token that has any weight. The plain twin is `searchsorted(cumsum(softmax(scale * logits)), uniform)`.
    """
    for i in range(logits.shape[0]):
        left = uniform[i] * _exponentiate(logits, i, may_end[i], scale)[1]
        first, within = 0, left
        for j in range(0, logits.shape[1], LANES):
            mass = total(load(logits, i, j))
            if mass > 0:
                first, within = j, left
                left -= mass
                if left < 0:
                    break
        token[i] = first
        for j in range(first, min(first + LANES, logits.shape[1])):
            if logits[i, j] > 0:
                token[i] = j
                within -= logits[i, j]
                if within < 0:
                    break


@kernel
def pick(logits: Array, may_end: Array, target: Array, upstream: Array, log_prob: Array, d_bias: Array) -> None:
    """`log_prob = log_softmax(logits)[target]`, both `[N]`.

    Unless `upstream [N]` is empty, the logits become their gradient,
    `upstream * (one_hot(target) - softmax)`, and its sum over the rows is added to `d_bias [1, V]`.
    """
    for i in range(logits.shape[0]):
        logit = logits[i, target[i]] if may_end[i] or target[i] != 0 else -math.inf
        peak, mass = _exponentiate(logits, i, may_end[i], 1.0)
        log_prob[i] = logit - peak - math.log(mass)
        if upstream.shape[0]:
            logits[i, target[i]] -= mass
            factor = -upstream[i] / mass
            for j in range(0, logits.shape[1], LANES):
                gradient = load(logits, i, j) * factor
                store(logits, i, j, gradient)
                store(d_bias, 0, j, load(d_bias, 0, j) + gradient)
