"""The stock losses, differentiated by hand: from each sample's three scores to the loss's derivatives in them.

    loss = mean(policy_term + value_weight * (value - target)**2 - entropy_weight * entropy)

Only the policy term differs between them. The plain twins are the objectives' own `loss` methods.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from upswing.data.rollout import Rollout, flat
from upswing.kernels import inputs
from upswing.kernels.compile import Array, Kernel, inline
from upswing.kernels.functions import clamp, exp, minimum
from upswing.kernels.program import PerStep, Program
from upswing.kernels.scan import MAX_LOG_RATIO
from upswing.kernels.vector import LANES, Vector, if_less, load, splat, store, total
from upswing.objectives.base import Objective

LOG_PROB, ENTROPY, VALUE = range(3)  # The rows of the scores, and of the derivatives.
COUNTS, OLD_LOG_PROB, WEIGHT, TARGET = range(4)  # The columns of the targets.
SHARE, VALUE_WEIGHT, ENTROPY_WEIGHT, CLIP = range(4)
TOTALS = ("samples", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction")
CAPPED_RATIO = 0.999 * math.exp(MAX_LOG_RATIO)


@inline
def weighted_log_prob(log_prob: Vector, ratio: Vector, weight: Vector, clip: float) -> tuple[Vector, Vector, Vector]:
    """A policy term gives its value, its derivative in the log-probability, and 1 where it was clipped."""
    return 0.0 - weight * log_prob, 0.0 - weight, splat(0.0)


@inline
def clipped_surrogate(log_prob: Vector, ratio: Vector, advantage: Vector, clip: float) -> tuple[Vector, Vector, Vector]:
    """`-min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage)`, which is flat where it is clipped."""
    free, held = ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage
    slope = if_less(held, free, 0.0, if_less(CAPPED_RATIO, ratio, 0.0, 0.0 - free))
    clipped = if_less(ratio, 1 - clip, 1.0, if_less(1 + clip, ratio, 1.0, 0.0))
    return 0.0 - minimum(free, held), slope, clipped


# Each stock loss's policy term, and the target that weighs it.
STOCK_TERMS = {
    "PPO.loss": (clipped_surrogate, "advantage"),
    "IMPALA.loss": (weighted_log_prob, "advantage"),
    "Reinforce.loss": (weighted_log_prob, "advantage"),
    "AWR.loss": (weighted_log_prob, "weight"),
    "Cloning.loss": (weighted_log_prob, "weight"),
}


def stock_term(objective: Objective, targets: Mapping[str, Tensor]) -> tuple[Kernel, str] | None:
    """The entry of `STOCK_TERMS`, if the objective's loss is exactly the one that it stands for."""
    methods = type(objective).loss, type(objective).total
    if not all(getattr(each, "__globals__", {}).get("__package__") == "upswing.objectives" for each in methods):
        return None
    term = STOCK_TERMS.get(methods[0].__qualname__)
    if term is None or getattr(objective, "value_clip", None):
        return None
    return term if all(name in targets and targets[name].ndim == 3 for name in (term[1], "return")) else None


class FusedLoss:
    """Holds a target for each of a rollout's slots, and one more row, -1, that counts for nothing and pads."""

    def __init__(self, rollout: Rollout, policy_term: Kernel, weight: str) -> None:
        self._rollout, self._kernel, self._weight = rollout, _terms(policy_term), weight
        self.targets = np.zeros((rollout.log_prob.size + 1, 4), np.float32)
        self.settings = np.zeros(4, np.float32)
        self._totals: dict[int, Array] = {}  # By thread.

    def load(self, objective: Objective, targets: Mapping[str, Tensor]) -> None:
        rollout = self._rollout
        columns = rollout.counted, rollout.log_prob, targets[self._weight].numpy(), targets["return"].numpy()
        for column, array in enumerate(columns):
            self.targets[:-1, column] = array.ravel()
        self.settings[:] = 1, objective.value_weight, objective.entropy_weight, getattr(objective, "clip", 0)
        self._all_count, self._is_clipped = rollout.counted.all(), self._kernel is _terms(clipped_surrogate)

    def share_out(self, index: np.ndarray) -> None:
        """Make the loss a mean over the valid slots of `index`."""
        self.settings[SHARE] = 1 / (index.size if self._all_count else flat(self._rollout.valid)[index].sum())

    def record(
        self, program: Program, index: Array | PerStep, scores: Array, derivatives: Array, thread: int = 0
    ) -> None:
        """Add the call that fills `derivatives [3, N]` from the `scores [3, N]` of the slots `index [N]`."""
        totals = self._totals.setdefault(thread, np.zeros(len(TOTALS)))
        targets = np.zeros((self.targets.shape[1], scores.shape[1]), np.float32)
        program.add(inputs.gather, self.targets, index, targets.T)
        program.add(self._kernel, scores, targets, self.settings, derivatives, totals)

    def take_means(self) -> dict[str, float]:
        """The terms' means over the samples that were seen since the last call."""
        samples, *sums = sum(self._totals.values(), np.zeros(len(TOTALS))).tolist()
        for totals in self._totals.values():
            totals.fill(0)
        means = {name: each / samples for name, each in zip(TOTALS[1:], sums, strict=True)}
        _, value_weight, entropy_weight, _ = self.settings.tolist()
        means["loss"] = means["policy_loss"] + value_weight * means["value_loss"] - entropy_weight * means["entropy"]
        return {name: mean for name, mean in means.items() if self._is_clipped or name != "clip_fraction"}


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
