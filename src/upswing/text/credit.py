"""From the score of a whole sequence to the weight of each token in REINFORCE. Tensors are `[T, N]`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from upswing.losses import policy_loss
from upswing.returns import lambda_returns
from upswing.text.model import LanguageModel
from upswing.text.sampling import CHUNK_ROWS, complete, prefix_states
from upswing.text.sequences import resized

# A generator that matches its text has no evidence against any token, so a discount changes the noise, not the goal.
DENSE_DISCOUNT = 0.8


def token_rewards(
    policy: LanguageModel,
    tokens: Tensor,
    score: Callable[[Tensor], Tensor],
    *,
    completions: int,
    rng: np.random.Generator,
) -> Tensor:
    """Each token's reward: the mean `score` of `policy`'s completions of the prefix that ends with it.

    A sequence's last token takes the sequence's own score, as every token does with no completions. `score`
    maps `[T, N]` to `[N]`, and is called on `tokens` first.
    """
    chosen = policy.chosen(tokens)
    rewards = score(tokens).double() * chosen
    time, row = chosen[1:].nonzero(as_tuple=True)
    if completions == 0 or len(time) == 0:
        return rewards

    states, tokens = prefix_states(policy, tokens), resized(tokens, policy.longest)
    totals = rewards.new_zeros(len(time))
    for start in range(0, len(time) * completions, CHUNK_ROWS):
        prefix = torch.arange(start, min(start + CHUNK_ROWS, len(time) * completions)) // completions
        kept, source = time[prefix] + 1, row[prefix]
        state = tuple(part[kept, source] for part in states)
        totals.index_add_(0, prefix, score(complete(policy, tokens[:, source], kept, state, rng)).double())
    rewards[time, row] = totals / completions
    return rewards


def advantages(rewards: Tensor, chosen: Tensor, *, completed: bool) -> Tensor:
    """`rewards` less a baseline that does not depend on the token, so the gradient keeps its mean.

    With completions, the previous token's reward estimates the value of this very prefix, at no cost. Without
    them, and for the first token, the other sequences stand in.
    """
    baseline = mean_of_others(rewards, chosen)
    if completed:
        baseline[1:] = rewards[:-1]
    return (rewards - baseline) * chosen


def dense_advantages(evidence: Tensor, chosen: Tensor) -> Tensor:
    """From a reward for every token: the discounted sum of those to come, less the other sequences'."""
    nothing = torch.zeros_like(evidence)
    to_come = lambda_returns(evidence, nothing, nothing, ~chosen, ~chosen, gamma=DENSE_DISCOUNT, lam=1.0)
    return (to_come - mean_of_others(to_come, chosen)) * chosen


def kl_costs(log_ratio: Tensor, chosen: Tensor) -> Tensor:
    """From each token's log-ratio, the weights that make REINFORCE estimate the gradient of the KL."""
    to_come = log_ratio.flip(0).cumsum(0).flip(0)
    return (to_come - mean_of_others(to_come, chosen)) * chosen


def mean_of_others(values: Tensor, chosen: Tensor) -> Tensor:
    """At each step, the mean of the other sequences still going. A lone one takes the first step's."""
    values = values * chosen
    others = chosen.sum(1, keepdim=True) - chosen.long()
    means = (values.sum(1, keepdim=True) - values) / others.clamp(min=1)
    return means.where(others > 0, means[0])


def generator_loss(log_probs: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """REINFORCE per sequence. A mean per token would divide by a number that the policy itself controls."""
    return policy_loss(log_probs, weights.float(), valid=chosen) * chosen.sum() / chosen.shape[1]
