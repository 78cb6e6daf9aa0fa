"""Drop-in replacements for the functions of DI-engine's `ding.rl_utils.upgo`.

Arguments, values and gradients are DI-engine's: gamma is 1, no episode ends, and `rhos` is not clipped. The one
difference is that a `[T, B]` mask is applied, where DI-engine documents it and then ignores it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing import returns
from upswing.base.errors import ShapeError
from upswing.base.tensors import is_constant_array, is_plain_memory
from upswing.compiler.kernels.scan import upgoing
from upswing.losses.scoring import log_prob, weighted_log_prob

__all__ = ["tb_cross_entropy", "upgo_loss", "upgo_returns"]


class RankError(ShapeError, AssertionError):
    """DI-engine asserts on ranks, so `except AssertionError` catches this too."""


def tb_cross_entropy(logit: Tensor, label: Tensor, mask: Tensor | None = None) -> Tensor:
    """The log-probability of each label, `[T, B]`. Despite the name, it is not negated.

    `logit [T, B, N]` goes with `label [T, B]`, and `logit [T, B, S, N]` with `label [T, B, S]`, summed over S.
    Each log-probability is multiplied by `mask`, which has the shape of `label`, or `[T, B]`.
    """
    _check_labels(logit, label, mask)
    picked = log_prob(logit, label)
    if mask is not None:
        picked = picked * _per_label(mask, label)
    return picked if label.ndim == 2 else picked.sum(-1)


def upgo_returns(rewards: Tensor, bootstrap_values: Tensor) -> Tensor:
    """UPGO's returns `[T, B]` from `rewards [T, B]` and `bootstrap_values [T + 1, B]`, differentiable in both."""
    _check_values(rewards, bootstrap_values)
    if is_constant_array(rewards) and is_constant_array(bootstrap_values):
        return torch.from_numpy(_returns(rewards.numpy(force=True), bootstrap_values.numpy(force=True)))
    never = torch.zeros_like(rewards, dtype=torch.bool)
    return returns.upgo(rewards, bootstrap_values[:-1], bootstrap_values[1:], never, never)


def upgo_loss(
    target_output: Tensor,
    rhos: Tensor,
    action: Tensor,
    rewards: Tensor,
    bootstrap_values: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """`-mean(rhos * (upgo_returns - values) * log pi(action))` over T x B. Only the logits get a gradient."""
    _check_labels(target_output, action, mask)
    _check_values(rewards, bootstrap_values)
    if not action.shape[:2] == rhos.shape == rewards.shape:
        raise RankError(
            f"rhos {list(rhos.shape)} and rewards {list(rewards.shape)} must both be [T, B], {list(action.shape[:2])}."
        )
    floats = target_output, rhos, rewards, bootstrap_values
    fusable = action.dtype == torch.int64 and action.numel() and (mask is None or is_constant_array(mask))
    if not (fusable and all(tensor.dtype == torch.float32 and is_plain_memory(tensor) for tensor in floats)):
        with torch.no_grad():
            advantage = rhos * (upgo_returns(rewards, bootstrap_values) - bootstrap_values[:-1])
        return -(advantage * tb_cross_entropy(target_output, action, mask)).mean()

    ratio, reward, values = (tensor.numpy(force=True) for tensor in floats[1:])
    weight = _per_label(ratio * (values[:-1] - _returns(reward, values)) / reward.size, action)
    if mask is not None:
        weight = weight * _per_label(mask.numpy(force=True), action)
    return weighted_log_prob(
        target_output, action, weight if action.ndim == 2 else np.broadcast_to(weight, action.shape)
    )


def _returns(rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
    return returns.compiled_scan(upgoing, (rewards, values[:-1], values[1:], None, None))


def _per_label(array: Any, label: Tensor) -> Any:
    return array if array.ndim == label.ndim else array[..., None]


def _check_labels(logit: Tensor, label: Tensor, mask: Tensor | None) -> None:
    if label.ndim not in (2, 3) or logit.shape[:-1] != label.shape:
        raise RankError(
            f"logit {list(logit.shape)} and label {list(label.shape)} must be [T, B, N] and [T, B], "
            "or [T, B, S, N] and [T, B, S]."
        )
    if mask is not None and mask.shape not in (label.shape, label.shape[:2]):
        raise RankError(f"mask {list(mask.shape)} must be [T, B] or shaped as label, {list(label.shape)}.")


def _check_values(rewards: Tensor, values: Tensor) -> None:
    if rewards.ndim == 0 or values.shape != (rewards.shape[0] + 1, *rewards.shape[1:]):
        raise RankError(
            f"rewards {list(rewards.shape)} and bootstrap_values {list(values.shape)} must be [T, B] and [T + 1, B]."
        )
