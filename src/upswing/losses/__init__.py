"""Policy-gradient losses for hand-written training loops."""

from upswing.losses.policy import (
    VTraceLoss,
    awr_loss,
    clipped_surrogate,
    policy_loss,
    ppo_loss,
    reinforce_loss,
    upgo_loss,
    vtrace_loss,
)
from upswing.losses.scoring import log_prob, log_prob_and_entropy
from upswing.losses.weights import awr_weights, effective_sample_share

__all__ = [
    "VTraceLoss",
    "awr_loss",
    "awr_weights",
    "clipped_surrogate",
    "effective_sample_share",
    "log_prob",
    "log_prob_and_entropy",
    "policy_loss",
    "ppo_loss",
    "reinforce_loss",
    "upgo_loss",
    "vtrace_loss",
]
