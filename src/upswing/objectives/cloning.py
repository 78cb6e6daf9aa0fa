"""Behaviour cloning (Pomerleau 1988)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import upswing as up
from upswing.objectives.base import Objective, lam_option

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Cloning(Objective):
    """Imitate recorded actions, good or bad. The critic learns their returns, so that training can go on online."""

    gamma: float = 0.99  # That of the objectives that go on from its critic, not the longer one for data.
    epochs: int = 8
    minibatches: int = 8
    lam: float = lam_option(0.95)

    def targets(self, steps: up.Transitions) -> dict[str, Tensor]:
        returns = up.returns.lambda_returns(*steps, gamma=self.gamma, lam=self.lam)
        return {"weight": returns.new_ones(returns.shape), "return": returns}

    def loss(self, samples: up.Samples) -> Tensor:
        return self.total(samples, -samples.targets["weight"] * samples.log_prob)
