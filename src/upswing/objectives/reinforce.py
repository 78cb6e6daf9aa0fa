"""REINFORCE with a learnt baseline (Williams 1992)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import upswing as up
from upswing.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Reinforce(Objective):
    """The plain policy gradient: one pass, Monte Carlo returns, and the critic as a baseline."""

    epochs: int = field(default=1, init=False, repr=False)
    lr: float = 2e-3

    def targets(self, steps: up.Transitions) -> dict[str, Tensor]:
        # With lambda 1, the critic stands in only for rewards past a truncation or the rollout's end.
        advantage = up.returns.gae(*steps, gamma=self.gamma, lam=1.0)
        return {"advantage": steps.standardize(advantage), "return": steps.value + advantage}

    def loss(self, samples: up.Samples) -> Tensor:
        return self.total(samples, -samples.targets["advantage"] * samples.log_prob)
