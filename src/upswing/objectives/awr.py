"""Advantage-weighted regression (Peng et al. 2019)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import upswing as up
from upswing.base.settings import option
from upswing.objectives.base import Objective, lam_option
from upswing.objectives.minibatches import Replayed

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class AWR(Objective):
    """Imitate replayed actions, the more the better they turned out."""

    epochs: int = field(default=1, init=False, repr=False)
    minibatches: int = field(default=1, init=False, repr=False)
    beta: float = option(1.0, "The temperature of the weights; lower favours the best actions more.", above=0)
    lam: float = lam_option(0.95)
    max_weight: float = option(20.0, "The cap on a sample's weight.", above=0)
    replay_steps: int = option(8192, "Steps that the replay holds, rounded up to whole rollouts.", at_least=1)
    batches: int = option(64, "Optimizer steps after each rollout.", at_least=1)
    batch_size: int = option(256, "Replayed steps in each optimizer step.", at_least=1)

    def targets(self, steps: up.Transitions) -> dict[str, Tensor]:
        advantage = up.returns.gae(*steps, gamma=self.gamma, lam=self.lam)
        scaled = steps.standardize(advantage)  # Over the valid steps alone.
        weight = up.losses.awr_weights(scaled, beta=self.beta, max_weight=self.max_weight, standardize=False)
        share = steps.mean(weight).square() / steps.mean(weight.square())
        steps.log("effective_samples", share)
        return {"weight": weight, "return": steps.value + advantage}

    def loss(self, samples: up.Samples) -> Tensor:
        return self.total(samples, -samples.targets["weight"] * samples.log_prob)

    def draw(self) -> Replayed:
        return Replayed(self.replay_steps, self.batches, self.batch_size)
