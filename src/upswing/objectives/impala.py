"""IMPALA's V-trace (Espeholt et al. 2018), with AlphaStar's UPGO term (Vinyals et al. 2019)."""

import numpy as np

from upswing.config.objectives import IMPALA
from upswing.data.rollout import Rollout
from upswing.objectives.learner import Learner
from upswing.returns import upgo, vtrace


def update(config: IMPALA, learner: Learner, rollout: Rollout) -> None:
    steps = learner.transitions(rollout)
    log_ratio = np.where(rollout.counted, learner.engine.log_probs(rollout) - rollout.log_prob, 0)
    target, advantage = vtrace(
        *steps, log_ratio, gamma=config.gamma, lam=config.lam, rho_max=config.rho_max, c_max=config.c_max
    )
    if config.upgo_weight:
        rho = np.exp(np.minimum(log_ratio, 0))
        advantage = advantage + config.upgo_weight * rho * (upgo(*steps, gamma=config.gamma) - steps.value)
    learner.fit(
        rollout,
        rollout.minibatches(config.minibatches, 1, learner.rng),
        weight=learner.standardize(rollout, advantage) if config.standardize else advantage,
        value=steps.value,
        value_target=target,
    )
