"""Proximal policy optimisation (Schulman et al. 2017)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import upswing as up
from upswing.config.fields import option
from upswing.data.draws import Passes
from upswing.objectives.base import Objective, defaulting, lam_option, ordered

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class PPO(Objective, ordered("lr", "gamma", "lam", "epochs", "minibatches", "clip", "entropy_weight")):  # type: ignore[misc]
    """Several passes over each rollout, with a clipped probability ratio."""

    lr: float = defaulting("lr", 1e-3)
    gamma: float = defaulting("gamma", 0.99)
    lam: float = lam_option(0.95)
    epochs: int = defaulting("epochs", 10)
    minibatches: int = defaulting("minibatches", 8)
    clip: float = option(0.2, "How far a probability ratio may move from 1 and still earn more.", above=0)
    entropy_weight: float = defaulting("entropy_weight", 0.0)
    _: KW_ONLY
    target_kl: float | None = option(None, "End an update after an epoch whose mean KL is over this.", above=0)
    value_clip: float | None = option(None, "How far a value may move in one update and still earn more.", above=0)

    def targets(self, steps: up.Transitions) -> dict[str, Tensor]:
        advantage = up.returns.gae(*steps, gamma=self.gamma, lam=self.lam)
        return {"advantage": steps.standardize(advantage), "return": steps.value + advantage, "value": steps.value}

    def loss(self, samples: up.Samples) -> Tensor:
        ratio, advantage = samples.ratio, samples.targets["advantage"]
        surrogate = (ratio * advantage).minimum(ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
        samples.log("clip_fraction", (ratio - 1).abs() > self.clip)

        error = (samples.value - samples.targets["return"]).square()
        if self.value_clip:
            old = samples.targets["value"]
            held = samples.value.clamp(old - self.value_clip, old + self.value_clip)
            error = error.maximum((held - samples.targets["return"]).square())
        return self.total(samples, -surrogate, error)

    def draw(self) -> Passes:
        return Passes(self.epochs, self.minibatches, self.target_kl)
