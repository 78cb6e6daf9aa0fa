"""Keeps an update from moving the policy so far that it forgets what it has learnt."""

import math

from torch import Tensor

from upswing.base.guards import Alerts
from upswing.compiler.kernels.scan import MAX_LOG_RATIO
from upswing.envs.rollout import Rollout

RUNAWAY_KL, CAREFUL_KL = 1.0, 0.05
CHECK_PERIOD = 32  # Measuring an update takes two passes, so with no limit in force it is done only this often.
MOST_SHRINKING, MOST_GROWTH, LEAST_FACTOR = 0.1, 1.5, 1e-8


class KLLimit:
    """`factor` multiplies the learning rate. It falls when an update passes the limit, and then grows back to 1.

    Without a `max_kl`, only a runaway update is refused, and a careful limit holds until the factor is back.
    """

    def __init__(self, max_kl: float | None, alerts: Alerts) -> None:
        self._max_kl, self._alerts, self.factor = max_kl, alerts, 1.0

    def is_due(self, updates: int) -> bool:
        return bool(self._max_kl) or self.factor < 1 or updates < 2 or updates % CHECK_PERIOD == 0

    def accepts(self, kl: float, lr: float) -> bool:
        """Whether an update that moved the policy by `kl` may stand. If not, undo it and take it again."""
        if not self._max_kl and self.factor == 1:
            if kl <= RUNAWAY_KL:
                return True
            self._alerts.warn(
                "runaway-kl",
                f"One update moved the policy by a KL divergence of {kl:.3g}, where about 0.01 is usual. It was "
                f"undone, and steps are smaller for as long as they must be. Lower the learning rate, which is {lr:g}.",
            )
        limit = self._max_kl or CAREFUL_KL
        # The divergence grows as the square of the step, and the aim is half of the limit.
        change = math.sqrt(limit / 2 / max(kl, 1e-30)) if math.isfinite(kl) else 0.0
        self.factor = max(LEAST_FACTOR, min(1.0, self.factor * min(MOST_GROWTH, max(MOST_SHRINKING, change))))
        return kl <= limit or self.factor == LEAST_FACTOR


def divergence(before: Tensor, after: Tensor, rollout: Rollout) -> Tensor:
    """The KL divergence between two policies, from their log-probabilities `[T, B, A]` of the rollout's actions."""
    valid = rollout.tensor(rollout.valid, after.device)[: rollout.steps]
    log_ratio = (after - before).where(valid, 0).clamp(max=MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).sum() / valid.sum()
