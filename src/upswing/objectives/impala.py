"""IMPALA's V-trace (Espeholt et al. 2018), with AlphaStar's UPGO term (Vinyals et al. 2019)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import upswing as up
from upswing.base.settings import option
from upswing.objectives.base import Objective, lam_option

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class IMPALA(Objective):
    """One pass over each rollout with V-trace, which corrects for a policy that has moved since it acted."""

    default_rollout_steps: ClassVar[int] = 16
    tolerates_lag: ClassVar[bool] = True

    epochs: int = field(default=1, init=False, repr=False)
    lr: float = 2e-3
    upgo_weight: float = option(0.0, "The weight of the UPGO term, added to V-trace's policy loss.", at_least=0)
    lam: float = lam_option(1.0)
    rho_max: float = option(1.0, "The cap on the probability ratio that weighs a step's error.", above=0)
    c_max: float = option(1.0, "The cap on the probability ratio that carries the trace.", at_least=0)
    minibatches: int = 1
    standardize: bool = option(True, "Give each rollout's advantages mean 0 and deviation 1.")
    entropy_weight: float = 0.003

    def targets(self, steps: up.Transitions) -> dict[str, Tensor]:
        log_ratio = (steps.log_prob - steps.old_log_prob).where(steps.valid, 0)
        arrays = *steps, log_ratio
        target, advantage = up.returns.vtrace(
            *arrays, gamma=self.gamma, lam=self.lam, rho_max=self.rho_max, c_max=self.c_max
        )
        if self.upgo_weight:
            upgoing = up.returns.upgo(*steps, gamma=self.gamma) - steps.value
            advantage = advantage + self.upgo_weight * log_ratio.clamp(max=0).exp() * upgoing
        return {"advantage": steps.standardize(advantage) if self.standardize else advantage, "return": target}

    def loss(self, samples: up.Samples) -> Tensor:
        return self.total(samples, -samples.targets["advantage"] * samples.log_prob)
