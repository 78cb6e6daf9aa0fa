"""The one objective of tuning. GRPO, RLOO and their relatives are its settings.

With A a reply's advantage within its group, and `ratio` a token's probability now over that when it was written:

    weight = A - kl_weight * (the log-ratio to the reference model, from this token on, less the other rows')
    loss   = -mean(min(ratio * weight, clamp(ratio, 1 - clip, 1 + clip) * weight))

In expectation its gradient is that of `reward - kl_weight * KL`, but a group whose advantages are all 0 is left out,
KL and all, unless `kl_everywhere`. A labelled reply has the same loss with AWR's weight and a ratio of 1, which is
maximum likelihood.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from upswing.losses import clipped_surrogate
from upswing.returns import lambda_returns
from upswing.text.baselines import kl_penalties, leave_one_out_mean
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


def turn_returns(rewards: Tensor, played: Tensor, gamma: float) -> Tensor:
    """What each episode earned from each turn on `[K, N]`, given the `rewards` of the turns that it `played`."""
    is_last, zero = played & ~pad(played[1:], (0, 0, 0, 1)), torch.zeros_like(rewards)
    return lambda_returns(rewards, zero, zero, is_last, torch.zeros_like(is_last), gamma=gamma, lam=1.0)


def token_weights(completions: Completions, returns: Tensor, log_ratio: Tensor | None, config: Tuning) -> Tensor:
    """Each token's weight `[T, K * N]` with its share of the mean, for the K turns of N episodes.

    `returns [K, N]` are NaN where no reward applies. A turn is judged against the same turn of the group's other
    episodes. Where those have all ended, it keeps the advantage of the turn before.
    """
    size, valid = config.group_size, completions.valid & ~returns.isnan().flatten()
    if config.skip_truncated:
        valid = valid & ~completions.truncated
    counted = valid[0].view(len(returns), -1, size)
    advantage = advantages(returns.nan_to_num().view(-1, size), counted.flatten(0, 1), config).view_as(counted)
    for turn in range(1, len(returns)):
        advantage[turn] += advantage[turn - 1] * counted[turn] * (counted[turn].sum(1, keepdim=True) == 1)
    weights = advantage.flatten() * valid
    if log_ratio is not None:
        if not config.kl_everywhere:
            valid = valid & advantage.any(2, keepdim=True).expand_as(counted).flatten()
        groups = zip(log_ratio.split(size, dim=1), valid.split(size, dim=1), strict=True)
        weights = weights - config.kl_weight * torch.cat([kl_penalties(*group) for group in groups], dim=1)
    # A constant, since dividing by the tokens that were written would make a long wrong answer cheaper.
    tokens = config.length if config.average == "token" else completions.valid.sum(0).clamp(min=1)
    return (weights / tokens / returns.shape[1]).float()


class ClippedLoss:
    """The loss of one batch over its passes, a few tokens at a time. The first pass sets the old probabilities."""

    def __init__(self, weights: Tensor, clip: float) -> None:
        self._weights, self._clip = weights, clip
        self._old_log_prob = torch.full_like(weights, torch.nan)
        self.total, self.tokens, self.clipped = 0.0, 0, 0

    @property
    def nll(self) -> float:
        """The mean over the tokens of the first pass, by their weights."""
        return -float((self._weights * self._old_log_prob).nansum() / self._weights.sum())

    def __call__(self, places: tuple[Tensor, Tensor], log_prob: Tensor) -> Tensor:
        weight, old = self._weights[places], self._old_log_prob[places]
        self._old_log_prob[places] = old = log_prob.detach().where(old.isnan(), old)
        ratio = (log_prob - old).exp()
        surrogate = clipped_surrogate(ratio, weight, self._clip)
        loss = -surrogate.sum()
        self.total, self.tokens = self.total + loss.item(), self.tokens + len(log_prob)
        self.clipped += int((surrogate < ratio * weight).sum())
        return loss
