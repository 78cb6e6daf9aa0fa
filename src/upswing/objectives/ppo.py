"""Proximal policy optimisation (Schulman et al. 2017)."""

import math

from upswing.config.objectives import PPO
from upswing.kernels.compile import inline
from upswing.kernels.scan import MAX_LOG_RATIO
from upswing.objectives.learner import Learner
from upswing.returns import gae
from upswing.rollout import Rollout

CAPPED_RATIO = 0.999 * math.exp(MAX_LOG_RATIO)


def update(config: PPO, learner: Learner, rollout: Rollout) -> None:
    steps = learner.transitions(rollout)
    advantage = gae(*steps, gamma=config.gamma, lam=config.lam)
    learner.fit(
        rollout,
        rollout.minibatches(config.minibatches, config.epochs, learner.rng),
        weight=learner.standardize(rollout, advantage),
        value=steps.value,
        value_target=steps.value + advantage,
        policy_term=clipped_surrogate,
        clip=config.clip,
    )


@inline
def clipped_surrogate(log_prob: float, ratio: float, advantage: float, clip: float) -> tuple[float, float, bool]:
    """`-min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage)`, which is flat where it is clipped."""
    held = min(ratio, 1 + clip) if advantage > 0 else max(ratio, 1 - clip)
    moves = held == ratio and ratio < CAPPED_RATIO
    return -held * advantage, -ratio * advantage * moves, abs(ratio - 1) > clip
