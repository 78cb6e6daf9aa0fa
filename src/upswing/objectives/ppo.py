"""Proximal policy optimisation (Schulman et al. 2017)."""

import math

from upswing.config.objectives import PPO
from upswing.data.rollout import Rollout
from upswing.kernels.compile import inline
from upswing.kernels.functions import clamp, minimum
from upswing.kernels.scan import MAX_LOG_RATIO
from upswing.kernels.vector import Vector, if_less
from upswing.objectives.learner import Learner
from upswing.returns import gae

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
def clipped_surrogate(log_prob: Vector, ratio: Vector, advantage: Vector, clip: float) -> tuple[Vector, Vector, Vector]:
    """`-min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage)`, which is flat where it is clipped."""
    free, held = ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage
    slope = if_less(held, free, 0.0, if_less(CAPPED_RATIO, ratio, 0.0, 0.0 - free))
    clipped = if_less(ratio, 1 - clip, 1.0, if_less(1 + clip, ratio, 1.0, 0.0))
    return 0.0 - minimum(free, held), slope, clipped
