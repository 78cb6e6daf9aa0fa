"""Proximal policy optimisation (Schulman et al. 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import upswing as up
from upswing.base.settings import option
from upswing.objectives.base import Objective, lam_option
from upswing.objectives.minibatches import Passes

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class PPO(Objective):
    """Several passes over each rollout, with a clipped probability ratio."""

    lam: float = lam_option(0.95)
    critic_lam: float | None = option(None, "Lambda for the critic's targets; by default lam.", at_least=0, at_most=1)
    epochs: int = 10
    minibatches: int = 8
    clip: float = option(0.2, "How far a probability ratio may move from 1 and still earn more.", above=0)
    target_kl: float | None = option(None, "End an update after an epoch whose mean KL is over this.", above=0)
    value_clip: float | None = option(None, "How far a value may move in one update and still earn more.", above=0)

    def targets(self, steps: up.Transitions) -> dict[str, Tensor]:
        advantage = error = up.returns.gae(*steps, gamma=self.gamma, lam=self.lam)
        if self.critic_lam is not None:
            error = up.returns.gae(*steps, gamma=self.gamma, lam=self.critic_lam)
        return {"advantage": steps.standardize(advantage), "return": steps.value + error, "value": steps.value}

    def loss(self, samples: up.Samples) -> Tensor:
        ratio = samples.ratio
        surrogate = up.losses.clipped_surrogate(ratio, samples.targets["advantage"], self.clip)
        samples.log("clip_fraction", (ratio - 1).abs() > self.clip)

        error = (samples.value - samples.targets["return"]).square()
        if self.value_clip:
            old = samples.targets["value"]
            held = samples.value.clamp(old - self.value_clip, old + self.value_clip)
            error = error.maximum((held - samples.targets["return"]).square())
        return self.total(samples, -surrogate, error)

    def draw(self) -> Passes:
        return Passes(self.epochs, self.minibatches, self.target_kl)
