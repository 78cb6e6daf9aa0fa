"""The one objective of tuning. GRPO, RLOO and their relatives are its settings.

With A a completion's advantage within its group, and `ratio` a token's probability now over that when it was written:

    weight = A - kl_weight * (the log-ratio to the starting model, from this token on, less the other rows')
    loss   = -mean(min(ratio * weight, clamp(ratio, 1 - clip, 1 + clip) * weight))

On the defaults its gradient is, in expectation, exactly that of `reward - kl_weight * KL`.
"""

import torch
from torch import Tensor

from upswing.losses import clipped_surrogate
from upswing.text.rewards import kl_penalties, leave_one_out_mean
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.sampler import Completions


def advantages(rewards: Tensor, counted: Tensor, config: Tuning) -> Tensor:
    """From rewards `[groups, size]`, of which only the `counted` ones take part. Equal rewards give exact zeros."""
    rewards = (rewards - rewards.gather(1, counted.long().argmax(1, keepdim=True))) * counted
    members = counted.sum(1, keepdim=True)
    centred = (rewards - rewards.sum(1, keepdim=True) / members.clamp(min=1)) * counted
    advantage = centred if config.baseline == "group" else (rewards - leave_one_out_mean(rewards, counted)) * counted
    if config.scale_advantages:
        deviation = (centred.square().sum(1, keepdim=True) / (members - 1)).sqrt()
        advantage = (advantage / deviation).where(deviation > 0, 0)
    return advantage * (members > 1)


def token_weights(completions: Completions, rewards: Tensor, log_ratio: Tensor | None, config: Tuning) -> Tensor:
    """Each token's weight `[T, N]` with its share of the mean, from `rewards [N]` and `log_ratio [T, N]`."""
    size, valid = config.group_size, completions.valid
    if config.skip_truncated:
        valid = valid & ~completions.truncated
    weights = advantages(rewards.view(-1, size), valid[0].view(-1, size), config).flatten() * valid
    if log_ratio is not None:
        groups = zip(log_ratio.split(size, dim=1), valid.split(size, dim=1), strict=True)
        weights = weights - config.kl_weight * torch.cat([kl_penalties(*group) for group in groups], dim=1)
    # A constant, since dividing by the tokens that were written would make a long wrong answer cheaper.
    tokens = config.max_new_tokens if config.average == "token" else completions.valid.sum(0)
    return (weights / tokens / len(rewards)).float()


class ClippedLoss:
    """The loss of one batch over its passes, a few tokens at a time. The first pass sets the old probabilities."""

    def __init__(self, weights: Tensor, clip: float) -> None:
        self._weights, self._clip = weights, clip
        self._old_log_prob = torch.full_like(weights, torch.nan)
        self.total, self.tokens, self.clipped = 0.0, 0, 0

    def __call__(self, places: tuple[Tensor, Tensor], log_prob: Tensor) -> Tensor:
        weight, old = self._weights[places], self._old_log_prob[places]
        self._old_log_prob[places] = old = log_prob.detach().where(old.isnan(), old)
        ratio = (log_prob - old).exp()
        surrogate = clipped_surrogate(ratio, weight, self._clip)
        loss = -surrogate.sum()
        self.total, self.tokens = self.total + loss.item(), self.tokens + len(log_prob)
        self.clipped += int((surrogate < ratio * weight).sum())
        return loss
