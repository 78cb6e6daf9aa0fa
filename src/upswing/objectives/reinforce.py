"""REINFORCE with a learnt baseline (Williams 1992)."""

from upswing.config.objectives import Reinforce
from upswing.data.rollout import Rollout
from upswing.objectives.learner import Learner
from upswing.returns import gae


def update(config: Reinforce, learner: Learner, rollout: Rollout) -> None:
    steps = learner.transitions(rollout)
    # With lambda 1, the critic stands in only for rewards past a truncation or the rollout's end.
    advantage = gae(*steps, gamma=config.gamma, lam=1.0)
    learner.fit(
        rollout,
        rollout.minibatches(config.minibatches, 1, learner.rng),
        weight=learner.standardize(rollout, advantage),
        value=steps.value,
        value_target=steps.value + advantage,
    )
