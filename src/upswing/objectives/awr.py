"""Advantage-weighted regression (Peng et al. 2019)."""

import numpy as np
import torch

from upswing.config.objectives import AWR
from upswing.data.replay import Replay
from upswing.data.rollout import Rollout
from upswing.losses import awr_weights, effective_sample_share
from upswing.objectives.learner import Learner
from upswing.returns import gae


def update(config: AWR, learner: Learner, rollout: Rollout) -> None:
    learner.replay = learner.replay or Replay(learner.engine.policy, rollout.steps, rollout.envs, config.replay_steps)
    past = learner.replay.add(rollout)
    steps = learner.transitions(past)
    advantage = gae(*steps, gamma=config.gamma, lam=config.lam)
    weights = awr_weights(torch.from_numpy(advantage[past.counted]), beta=config.beta, max_weight=config.max_weight)
    weight = np.zeros_like(advantage)
    weight[past.counted] = weights.numpy()
    learner.metrics["effective_samples"] = effective_sample_share(weights)
    learner.fit(
        past,
        learner.replay.sample(config.batches, config.batch_size, learner.rng),
        weight=weight,
        value=steps.value,
        value_target=steps.value + advantage,
    )
