"""One update: a rollout goes through the normalisers and the objective, under the guards."""

from upswing.config.objectives import AWR, IMPALA, PPO, Reinforce
from upswing.data.rollout import Rollout
from upswing.objectives import awr, impala, ppo, reinforce
from upswing.objectives.learner import Learner
from upswing.training.guards import Health, all_or_nothing, check_rescoring, policy_shift
from upswing.training.normalisers import Normalisers


def update(rollout: Rollout, learner: Learner, normalisers: Normalisers, health: Health, *, earlier: int) -> None:
    """`earlier` is the number of updates before this one."""
    engine = learner.engine
    if not rollout.counted.any():
        return
    if earlier == 0:
        check_rescoring(engine, rollout)
    if learner.config.normalize_returns:
        normalisers.see_rewards(rollout)
    learner.metrics = {}
    with all_or_nothing(engine):
        try:
            _apply_objective(learner, rollout)
        finally:
            # It takes a pass over the rollout, so after the first few updates it is measured only now and then.
            if learner.metrics.get("grad_norm") and (earlier < 2 or earlier % 32 == 0):
                health.see_shift(policy_shift(engine, rollout), learner.lr)
    if engine.policy.network.normalize_observations:
        normalisers.see_observations(rollout)


def _apply_objective(learner: Learner, rollout: Rollout) -> None:
    match objective := learner.config:
        case PPO():
            ppo.update(objective, learner, rollout)
        case IMPALA():
            impala.update(objective, learner, rollout)
        case AWR():
            awr.update(objective, learner, rollout)
        case Reinforce():
            reinforce.update(objective, learner, rollout)
