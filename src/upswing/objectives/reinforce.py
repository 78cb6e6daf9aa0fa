"""REINFORCE with a learnt baseline (Williams 1992)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import upswing as up
from upswing.objectives.base import Objective, defaulting, ordered

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Reinforce(Objective, ordered("lr", "gamma", "minibatches", "entropy_weight")):  # type: ignore[misc]
    """The plain policy gradient: one pass, Monte Carlo returns, and the critic as a baseline."""

    epochs: ClassVar[int] = 1  # type: ignore[misc]

    lr: float = defaulting("lr", 2e-3)
    gamma: float = defaulting("gamma", 0.99)
    minibatches: int = defaulting("minibatches", 4)
    entropy_weight: float = defaulting("entropy_weight", 0.0)

    def targets(self, steps: up.Transitions) -> dict[str, Tensor]:
        # With lambda 1, the critic stands in only for rewards past a truncation or the rollout's end.
        advantage = up.returns.gae(*steps, gamma=self.gamma, lam=1.0)
        return {"advantage": steps.standardize(advantage), "return": steps.value + advantage}

    def loss(self, samples: up.Samples) -> Tensor:
        return self.total(samples, -samples.targets["advantage"] * samples.log_prob)
