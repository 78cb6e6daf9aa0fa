"""Drop-in replacements for the functions of DI-engine's `ding.rl_utils.upgo`.

Arguments, values and gradients are DI-engine's: gamma is 1, no episode ends, and `rhos` is not clipped. The one
difference is that a `[T, B]` mask is applied, where DI-engine documents it and then ignores it.
"""

import torch
from torch import Tensor

from upswing import returns
from upswing.base.errors import ShapeError
from upswing.losses import log_prob

__all__ = ["tb_cross_entropy", "upgo_loss", "upgo_returns"]


class RankError(ShapeError, AssertionError):
    """DI-engine asserts on ranks, so `except AssertionError` catches this too."""


def tb_cross_entropy(logit: Tensor, label: Tensor, mask: Tensor | None = None) -> Tensor:
    """The log-probability of each label, `[T, B]`. Despite the name, it is not negated.

    `logit [T, B, N]` goes with `label [T, B]`, and `logit [T, B, S, N]` with `label [T, B, S]`, summed over S.
    Each log-probability is multiplied by `mask`, which has the shape of `label`, or `[T, B]`.
    """
    if label.ndim not in (2, 3) or logit.shape[:-1] != label.shape:
        raise RankError(
            f"logit {list(logit.shape)} and label {list(label.shape)} must be [T, B, N] and [T, B], "
            "or [T, B, S, N] and [T, B, S]."
        )
    picked = log_prob(logit, label)
    if mask is not None:
        if mask.shape not in (label.shape, label.shape[:2]):
            raise RankError(f"mask {list(mask.shape)} must be [T, B] or shaped as label, {list(label.shape)}.")
        picked = picked * (mask if mask.ndim == label.ndim else mask[..., None])
    return picked if label.ndim == 2 else picked.sum(-1)


def upgo_returns(rewards: Tensor, bootstrap_values: Tensor) -> Tensor:
    """UPGO's returns `[T, B]` from `rewards [T, B]` and `bootstrap_values [T + 1, B]`, differentiable in both."""
    if rewards.ndim == 0 or bootstrap_values.shape != (rewards.shape[0] + 1, *rewards.shape[1:]):
        raise RankError(
            f"rewards {list(rewards.shape)} and bootstrap_values {list(bootstrap_values.shape)} "
            "must be [T, B] and [T + 1, B]."
        )
    return returns.upgo_without_ends(rewards, bootstrap_values)


def upgo_loss(
    target_output: Tensor,
    rhos: Tensor,
    action: Tensor,
    rewards: Tensor,
    bootstrap_values: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """`-mean(rhos * (upgo_returns - values) * log pi(action))` over T x B. Only the logits get a gradient."""
    picked = tb_cross_entropy(target_output, action, mask)
    if not picked.shape == rhos.shape == rewards.shape:
        raise RankError(
            f"rhos {list(rhos.shape)} and rewards {list(rewards.shape)} must both be [T, B], {list(picked.shape)}."
        )
    with torch.no_grad():
        weight = rhos * (bootstrap_values[:-1] - upgo_returns(rewards, bootstrap_values))
    return (weight * picked).mean()
