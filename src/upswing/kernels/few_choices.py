"""`categorical` for up to `MOST` choices, where a vector along a row would be mostly idle.

Here a vector runs across samples instead, so the work is done on transposes: logits `[choices, N]`.
"""

from upswing.kernels.categorical import ENTROPY, ILLEGAL, LOG_SUM, PEAK
from upswing.kernels.compile import Array, kernel
from upswing.kernels.functions import exp, log_of_small, maximum
from upswing.kernels.transpose import transpose
from upswing.kernels.vector import LANES, if_less, load, splat, store, total

MOST = 24


@kernel
def summarise(logits: Array, summary: Array) -> None:
    for i in range(0, logits.shape[1], LANES):
        peak, mass, moment = splat(ILLEGAL), splat(0.0), splat(0.0)
        for j in range(len(logits)):
            peak = maximum(peak, load(logits, j, i))
        for j in range(len(logits)):
            shifted = maximum(load(logits, j, i) - peak, ILLEGAL)
            weight = exp(shifted)
            mass += weight
            moment += weight * shifted
        log_sum = log_of_small(mass)
        store(summary, PEAK, i, peak)
        store(summary, LOG_SUM, i, log_sum)
        store(summary, ENTROPY, i, log_sum - moment / mass)


@kernel
def pick_backward(
    logits: Array, summary: Array, action: Array, d_log_prob: Array, d_entropy: Array, d_logits: Array
) -> None:
    """`action` and the two derivatives are `[1, N]`."""
    for i in range(0, logits.shape[1], LANES):
        on_log_prob, on_entropy = load(d_log_prob, 0, i), load(d_entropy, 0, i)
        # A sample that counts nowhere may hold NaN.
        size = maximum(on_log_prob, 0.0 - on_log_prob) + maximum(on_entropy, 0.0 - on_entropy)
        for j in range(len(logits)):
            log_p = maximum(load(logits, j, i) - load(summary, PEAK, i), ILLEGAL) - load(summary, LOG_SUM, i)
            slope = on_log_prob + on_entropy * (log_p + load(summary, ENTROPY, i))
            distance = load(action, 0, i) - j
            chosen = if_less(distance * distance, 0.25, on_log_prob, 0.0)
            store(d_logits, j, i, if_less(size, 1e-37, 0.0, chosen - exp(log_p) * slope))


@kernel
def weighted_sum(logits: Array, action: Array, weight: Array, scratch: Array, d_logits: Array) -> float:
    """This one takes `[N, choices]`, and transposes a vector's worth at a time into `scratch [choices + 1, LANES]`.

    `weight` is `[1, N]`, and every action is in range.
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
