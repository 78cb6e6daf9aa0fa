"""A loss as both engines see it: from each sample's three scores to the loss's derivatives in them.

    loss = mean(policy_term + value_weight * (value - target)**2 - entropy_weight * entropy)

Only the policy term differs between objectives. The plain twins are in `upswing.losses`.
"""

import functools
import math

import numpy as np

from upswing.kernels.compile import Array, Kernel, inline
from upswing.kernels.program import PerStep, Program
from upswing.kernels.scan import MAX_LOG_RATIO

LOG_PROB, ENTROPY, VALUE = range(3)  # The rows of the scores, and of the derivatives.
COUNTS, OLD_LOG_PROB, WEIGHT, TARGET = range(4)  # The columns of the targets.
SHARE, VALUE_WEIGHT, ENTROPY_WEIGHT, CLIP = range(4)
TOTALS = ("samples", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction")


@inline
def weighted_log_prob(log_prob: float, ratio: float, weight: float, clip: float) -> tuple[float, float, bool]:
    """A policy term gives its value, its derivative in the log-probability, and whether it was clipped."""
    return -weight * log_prob, -weight, False


class Loss:
    """Holds a target for each of `slots` samples, and one more row, -1, that counts for nothing and pads."""

    def __init__(
        self, policy_term: Kernel, slots: int, value_weight: float, entropy_weight: float, clip: float
    ) -> None:
        self.targets = np.zeros((slots + 1, 4), np.float32)
        self.settings = np.array([1, value_weight, entropy_weight, clip], np.float32)
        self.totals = np.zeros(len(TOTALS))
        self._kernel = _terms(policy_term)

    def record(self, program: Program, index: Array | PerStep, scores: Array, derivatives: Array) -> None:
        """Add the call that fills `derivatives [3, N]` from the `scores [3, N]` of the slots `index [N]`."""
        program.add(self._kernel, index, scores, self.targets, self.settings, derivatives, self.totals)


@functools.cache
def _terms(policy_term: Kernel) -> Kernel:
    def terms(index: Array, scores: Array, targets: Array, settings: Array, derivatives: Array, totals: Array) -> None:
        share, value_weight, entropy_weight = (
            settings[SHARE],
            settings[VALUE_WEIGHT],
            settings[ENTROPY_WEIGHT],
        )
        samples = policy_sum = value_sum = entropy_sum = kl_sum = clipped_sum = 0.0
        for i in range(len(index)):
            slot = index[i]
            if not targets[slot, COUNTS]:
                derivatives[LOG_PROB, i] = derivatives[ENTROPY, i] = derivatives[VALUE, i] = 0
                continue
            log_ratio = scores[LOG_PROB, i] - targets[slot, OLD_LOG_PROB]
            ratio = math.exp(np.float32(MAX_LOG_RATIO) if log_ratio > MAX_LOG_RATIO else log_ratio)
            term, slope, clipped = policy_term(scores[LOG_PROB, i], ratio, targets[slot, WEIGHT], settings[CLIP])
            error = scores[VALUE, i] - targets[slot, TARGET]
            derivatives[LOG_PROB, i] = share * slope
            derivatives[ENTROPY, i] = -share * entropy_weight
            derivatives[VALUE, i] = share * value_weight * (error + error)

            samples += 1
            policy_sum += term
            value_sum += error * error
            entropy_sum += scores[ENTROPY, i]
            kl_sum += ratio - 1 - min(log_ratio, MAX_LOG_RATIO)
            clipped_sum += clipped
        for i, part in enumerate((samples, policy_sum, value_sum, entropy_sum, kl_sum, clipped_sum)):
            totals[i] += part

    return Kernel(terms)
