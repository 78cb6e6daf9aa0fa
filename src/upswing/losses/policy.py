"""The losses. Each is a mean over the valid samples, to be minimised.

Samples have a shape such as `[T, B]`, which advantages, rewards and old log-probabilities share. Then `logits` is
`[T, B, N]` with `action [T, B]`, or `[T, B, S, N]` with `action [T, B, S]` for S sub-actions, whose log-probabilities
add up. `valid` has the shape of the samples or of the actions; what it rules out may hold anything. `action_mask`,
shaped as the logits, is true for legal actions. Weights are held constant, so the gradient of a policy loss reaches
only the logits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from upswing import returns
from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.base.tensors import require_shape, require_tensors
from upswing.compiler.kernels.scan import MAX_LOG_RATIO
from upswing.losses import scoring
from upswing.losses.weights import awr_weights


class VTraceLoss(NamedTuple):
    """`policy` trains the logits. `value` is half the squared distance of the values from their targets."""

    policy: Tensor
    value: Tensor


def policy_loss(log_prob: Tensor, weight: Tensor, *, valid: Tensor | None = None) -> Tensor:
    """`-mean(weight * log_prob)`, for any kind of distribution. All three have one shape."""
    require_tensors(log_prob=log_prob, weight=weight, valid=valid)
    _require_graph(log_prob, "log-probabilities")
    require_shape(log_prob.shape, "the same as log_prob", weight=weight, valid=valid)
    return -_mean(_only(valid, weight.detach()) * _only(valid, log_prob), valid)


def reinforce_loss(
    logits: Tensor,
    action: Tensor,
    advantage: Tensor,
    *,
    valid: Tensor | None = None,
    action_mask: Tensor | None = None,
) -> Tensor:
    """`-mean(advantage * log pi(action))`."""
    log_prob, valid = _score(logits, action, valid, action_mask, advantage=advantage)
    return policy_loss(log_prob, advantage, valid=valid)


def awr_loss(
    logits: Tensor,
    action: Tensor,
    advantage: Tensor,
    *,
    beta: float,
    max_weight: float = 20.0,
    standardize: bool = True,
    valid: Tensor | None = None,
    action_mask: Tensor | None = None,
) -> Tensor:
    """`-mean(awr_weights(advantage) * log pi(action))`."""
    log_prob, valid = _score(logits, action, valid, action_mask, advantage=advantage)
    if valid is not None:
        log_prob, advantage = log_prob[valid], advantage[valid]
    return policy_loss(log_prob, awr_weights(advantage, beta=beta, max_weight=max_weight, standardize=standardize))


def ppo_loss(
    logits: Tensor,
    action: Tensor,
    advantage: Tensor,
    old_log_prob: Tensor,
    *,
    clip: float = 0.2,
    valid: Tensor | None = None,
    action_mask: Tensor | None = None,
) -> Tensor:
    """`-mean(clipped_surrogate(ratio, advantage, clip))`, with `ratio = pi(action) / exp(old_log_prob)`."""
    if not clip > 0:
        raise ConfigError(f"clip must be above 0, not {clip}.")
    log_prob, valid = _score(logits, action, valid, action_mask, advantage=advantage, old_log_prob=old_log_prob)
    ratio = _only(valid, log_prob - old_log_prob.detach()).clamp(max=MAX_LOG_RATIO).exp()
    advantage = _only(valid, advantage.detach())
    return -_mean(clipped_surrogate(ratio, advantage, clip), valid)


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's objective for each sample: `min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage)`."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def upgo_loss(
    logits: Tensor,
    action: Tensor,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float = 1.0,
    old_log_prob: Tensor | None = None,
    valid: Tensor | None = None,
    action_mask: Tensor | None = None,
) -> Tensor:
    """`-mean(rho * (upgo(...) - value) * log pi(action))`, with `rho = min(1, pi / mu)` given `old_log_prob`."""
    log_prob, valid = _score(logits, action, valid, action_mask, reward=reward, old_log_prob=old_log_prob)
    with torch.no_grad():
        cut = _cut_before_invalid(truncated, valid)
        weight = returns.upgo(reward, value, next_value, terminated, cut, gamma=gamma) - value
        if old_log_prob is not None:
            weight = weight * (log_prob - old_log_prob).clamp(max=0).exp()
    return policy_loss(log_prob, weight, valid=valid)


def vtrace_loss(
    logits: Tensor,
    action: Tensor,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    old_log_prob: Tensor,
    *,
    gamma: float,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    valid: Tensor | None = None,
    action_mask: Tensor | None = None,
) -> VTraceLoss:
    """IMPALA's two losses, from the advantage and the value target that `returns.vtrace` gives."""
    log_prob, valid = _score(logits, action, valid, action_mask, reward=reward, old_log_prob=old_log_prob)
    with torch.no_grad():
        steps = reward, value, next_value, terminated, _cut_before_invalid(truncated, valid)
        target, advantage = returns.vtrace(
            *steps, log_prob - old_log_prob, gamma=gamma, lam=lam, rho_max=rho_max, c_max=c_max
        )
    value_loss = 0.5 * _mean(_only(valid, value - target).square(), valid)
    return VTraceLoss(policy_loss(log_prob, advantage, valid=valid), value_loss)


def _score(
    logits: Tensor, action: Tensor, valid: Tensor | None, action_mask: Tensor | None, **samples: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each sample's log-probability and whether it is valid. The first of `samples` says what a sample is."""
    require_tensors(logits=logits, action=action, valid=valid, **samples)
    _require_graph(logits, "logits")
    first = next(iter(samples.values()))
    # Two axes are always [T, B]. Taking the second for sub-actions would let a weight [T] through.
    has_sub_actions = action.ndim > 2 and getattr(first, "ndim", None) == action.ndim - 1
    shape = action.shape[:-1] if has_sub_actions else action.shape
    require_shape(shape, "one number for each sample", **samples)
    if has_sub_actions and valid is not None and valid.shape == shape:
        valid = valid[..., None].expand(action.shape)
    log_prob = scoring.log_prob(logits, action, action_mask=action_mask, valid=valid)
    valid = None if valid is None else valid != 0
    if has_sub_actions:
        return log_prob.sum(-1), None if valid is None else valid.any(-1)
    return log_prob, valid


def _require_graph(tensor: Tensor, name: str) -> None:
    if torch.is_grad_enabled() and not tensor.requires_grad:
        message = (
            f"The {name} given to this loss carry no graph, so it cannot train the policy. Look for .detach(), "
            ".data, NumPy or torch.no_grad() between the policy and the loss. To only measure the loss, call it "
            "under torch.no_grad()."
        )
        raise GuardError(Finding("detached-graph", message))


def _cut_before_invalid(truncated: Tensor, valid: Tensor | None) -> Tensor:
    if valid is None:
        return truncated
    require_shape(valid.shape, "the same as reward", truncated=truncated)
    return (truncated != 0) | ~valid.roll(-1, 0)


def _only(valid: Tensor | None, values: Tensor) -> Tensor:
    return values if valid is None else values.where(valid != 0, 0)


def _mean(terms: Tensor, valid: Tensor | None) -> Tensor:
    return terms.sum() / (max(terms.numel(), 1) if valid is None else valid.count_nonzero().clamp(min=1))
