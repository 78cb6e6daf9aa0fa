"""Weights on log-probabilities, made from advantages."""

import math

import torch
from torch import Tensor

from upswing.base.errors import ConfigError

ROUNDING = 1e-6  # A deviation below this share of the mean is only float32's rounding.


def awr_weights(advantage: Tensor, *, beta: float, max_weight: float = 20.0, standardize: bool = True) -> Tensor:
    """`min(exp(advantage / beta), max_weight)`, in the shape of `advantage` and with no gradient.

    Advantages are first standardised. Without that, if all are negative they are shifted until the best has
    weight 1, so the weights never all vanish.
    """
    if not (beta > 0 and max_weight > 0):
        raise ConfigError(f"beta and max_weight must be above 0, not {beta} and {max_weight}.")
    advantage = advantage.detach()
    if advantage.numel() == 0:
        return advantage
    advantage = standardized(advantage) if standardize else advantage - advantage.max().clamp(max=0)
    return (advantage / beta).clamp(max=math.log(max_weight)).exp()


def effective_sample_share(weight: Tensor) -> float:
    """`sum(w)**2 / (n * sum(w**2))`: 1 for equal weights, and 1/n when one sample has all the weight."""
    weight = weight.detach().cpu().double()
    squares = float(weight.square().sum())
    return float(weight.sum()) ** 2 / (weight.numel() * squares) if squares else 0.0


def standardized(advantage: Tensor, valid: Tensor | None = None) -> Tensor:
    """Mean 0 and deviation 1 where `valid`, else 0. Advantages that differ only by rounding give zeros, not noise."""
    if valid is None:
        deviation, mean = torch.std_mean(advantage, correction=0)
    else:
        count = valid.sum()
        mean = advantage.where(valid, 0).sum() / count
        mean = mean + (advantage - mean).where(valid, 0).sum() / count  # What rounding took from a long sum.
        centred = (advantage - mean).where(valid, 0)
        unit = centred.abs().max().clamp(min=torch.finfo(centred.dtype).tiny)  # Keeps the squares in range.
        deviation = unit * ((centred / unit).square().sum() / count).sqrt()
    result = (advantage - mean) / deviation.masked_fill(deviation <= ROUNDING * mean.abs(), math.inf)
    return result if valid is None else result.where(valid, 0)
