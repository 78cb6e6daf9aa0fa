"""`categorical.weighted_sum` for up to `MOST` choices, where a vector along a row would be mostly idle.

Here a vector runs across samples instead, so the work is done on transposes: logits `[choices, N]`.
"""

from upswing.compiler.kernels.categorical import ILLEGAL
from upswing.compiler.kernels.functions import exp, log_of_small, maximum
from upswing.compiler.kernels.jit import Array, kernel
from upswing.compiler.kernels.transpose import transpose
from upswing.compiler.kernels.vector import LANES, load, splat, store, total

MOST = 24


@kernel
def weighted_sum(logits: Array, action: Array, weight: Array, scratch: Array, d_logits: Array) -> float:
    """It takes `[N, choices]`, and transposes a vector's worth at a time into `scratch [choices + 1, LANES]`.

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
