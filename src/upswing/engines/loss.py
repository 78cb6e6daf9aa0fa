"""A loss as both engines see it: from each sample's three scores to the loss's derivatives in them.

    loss = mean(policy_term + value_weight * (value - target)**2 - entropy_weight * entropy)

Only the policy term differs between objectives. The plain twins are in `upswing.losses`.
"""

import functools

import numpy as np

from upswing.kernels import inputs
from upswing.kernels.compile import Array, Kernel, inline
from upswing.kernels.functions import exp, minimum
from upswing.kernels.program import PerStep, Program
from upswing.kernels.scan import MAX_LOG_RATIO
from upswing.kernels.vector import LANES, Vector, if_less, load, splat, store, total

LOG_PROB, ENTROPY, VALUE = range(3)  # The rows of the scores, and of the derivatives.
COUNTS, OLD_LOG_PROB, WEIGHT, TARGET = range(4)  # The columns of the targets.
SHARE, VALUE_WEIGHT, ENTROPY_WEIGHT, CLIP = range(4)
TOTALS = ("samples", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction")


@inline
def weighted_log_prob(log_prob: Vector, ratio: Vector, weight: Vector, clip: float) -> tuple[Vector, Vector, Vector]:
    """A policy term gives its value, its derivative in the log-probability, and 1 where it was clipped."""
    return 0.0 - weight * log_prob, 0.0 - weight, splat(0.0)


class Loss:
    """Holds a target for each of `slots` samples, and one more row, -1, that counts for nothing and pads."""

    def __init__(
        self, policy_term: Kernel, slots: int, value_weight: float, entropy_weight: float, clip: float
    ) -> None:
        self.targets = np.zeros((slots + 1, 4), np.float32)
        self.settings = np.array([1, value_weight, entropy_weight, clip], np.float32)
        self._totals: dict[int, Array] = {}  # By thread.
        self._kernel = _terms(policy_term)

    def record(
        self, program: Program, index: Array | PerStep, scores: Array, derivatives: Array, thread: int = 0
    ) -> None:
        """Add the call that fills `derivatives [3, N]` from the `scores [3, N]` of the slots `index [N]`."""
        totals = self._totals.setdefault(thread, np.zeros(len(TOTALS)))
        targets = np.zeros((self.targets.shape[1], scores.shape[1]), np.float32)
        program.add(inputs.gather, self.targets, index, targets.T)
        program.add(self._kernel, scores, targets, self.settings, derivatives, totals)

    def take_means(self) -> dict[str, float]:
        """The terms' means over the samples that were seen since the last call, if any were."""
        samples, *sums = sum(self._totals.values(), np.zeros(len(TOTALS))).tolist()
        for totals in self._totals.values():
            totals.fill(0)
        return {name: each / samples for name, each in zip(TOTALS[1:], sums, strict=True)} if samples else {}


@functools.cache
def _terms(policy_term: Kernel) -> Kernel:
    def terms(scores: Array, targets: Array, settings: Array, derivatives: Array, totals: Array) -> None:
        samples = policy_sum = value_sum = entropy_sum = kl_sum = clipped_sum = splat(0.0)
        for i in range(0, scores.shape[1], LANES):
            counts, log_prob = load(targets, COUNTS, i), load(scores, LOG_PROB, i)
            log_ratio = _if_counted(counts, minimum(log_prob - load(targets, OLD_LOG_PROB, i), MAX_LOG_RATIO))
            ratio = exp(log_ratio)
            term, slope, clipped = policy_term(log_prob, ratio, load(targets, WEIGHT, i), settings[CLIP])
            error = _if_counted(counts, load(scores, VALUE, i) - load(targets, TARGET, i))
            share = counts * settings[SHARE]
            store(derivatives, LOG_PROB, i, share * _if_counted(counts, slope))
            store(derivatives, ENTROPY, i, share * -settings[ENTROPY_WEIGHT])
            store(derivatives, VALUE, i, share * settings[VALUE_WEIGHT] * (error + error))

            samples += counts
            policy_sum += _if_counted(counts, term)
            value_sum += error * error
            entropy_sum += _if_counted(counts, load(scores, ENTROPY, i))
            kl_sum += ratio - 1.0 - log_ratio
            clipped_sum += counts * clipped
        for i, part in enumerate((samples, policy_sum, value_sum, entropy_sum, kl_sum, clipped_sum)):
            totals[i] += total(part)

    return Kernel(terms)


@inline
def _if_counted(counts: Vector, x: Vector) -> Vector:
    """A choice and not a product, since a slot that counts nowhere may hold NaN."""
    return if_less(0.0, counts, x, 0.0)
