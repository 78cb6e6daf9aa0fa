"""From logits to the log-probability of an action, in one fused pass that stores no probabilities."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from upswing.base.errors import ShapeError
from upswing.base.tensors import is_plain_memory, require_shape, require_tensors
from upswing.compiler.kernels import categorical
from upswing.compiler.kernels.vector import LANES


def log_prob(
    logits: Tensor, action: Tensor, *, action_mask: Tensor | None = None, valid: Tensor | None = None
) -> Tensor:
    """`log_softmax(logits)[action]`, from logits `[..., N]` and whole numbers `[...]`.

    `action_mask [..., N]` is true for legal actions. Where `valid [...]` is false the result is 0, whatever
    the logits and the action hold.
    """
    return log_prob_and_entropy(logits, action, action_mask=action_mask, valid=valid)[0]


def log_prob_and_entropy(
    logits: Tensor, action: Tensor, *, action_mask: Tensor | None = None, valid: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`log_prob`, and the entropy of each distribution, both `[...]`."""
    require_tensors(logits=logits, action=action, action_mask=action_mask, valid=valid)
    if logits.ndim == 0 or logits.shape[-1] == 0 or not logits.is_floating_point():
        raise ShapeError(f"logits must be floats of shape [..., actions], not {logits.dtype} {list(logits.shape)}.")
    require_shape(logits.shape[:-1], "which is that of the logits without their last axis", action=action, valid=valid)
    require_shape(logits.shape, "the same as the logits", action_mask=action_mask)
    if action.is_floating_point():
        raise ShapeError(f"action must hold whole numbers, not {action.dtype}. Use action.long().")
    action = action.long()
    if action_mask is not None:
        logits = logits.masked_fill(action_mask == 0, max(categorical.ILLEGAL, torch.finfo(logits.dtype).min))
    if valid is not None:
        valid = valid != 0
        action = action * valid

    if is_plain_memory(action) and action.numel():
        _require_in_range(action.numpy(), logits.shape[-1])
        if action_mask is not None:
            _require_legal(action, action_mask, valid)
    if logits.dtype == torch.float32 and is_plain_memory(logits) and is_plain_memory(action):
        picked, entropy = fused_scores(logits, action)
    else:
        picked, entropy = plain_scores(logits if valid is None else logits.where(valid[..., None], 0), action)
    return (picked, entropy) if valid is None else (picked.where(valid, 0), entropy.where(valid, 0))


def weighted_log_prob(logits: Tensor, action: Tensor, weight: np.ndarray) -> Tensor:
    """`sum(weight * log_prob(logits, action))` as a single node of the graph, which matters at small sizes.

    The tensors must be plain memory, the logits float32, and `weight` shaped as `action`.
    """
    choices = _rows(action.long())
    _require_in_range(choices.reshape(action.shape), logits.shape[-1])
    return _FusedSum.apply(logits, choices, np.ascontiguousarray(weight, np.float32).reshape(-1))


def fused_scores(logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The fused pass, which a function mode such as the doctor's sees as one operation."""
    if has_torch_function_variadic(logits, action):
        return handle_torch_function(fused_scores, (logits, action), logits, action)
    return _Fused.apply(logits, action)


def plain_scores(logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The plain twin of the fused pass."""
    log_p = logits.log_softmax(-1)
    entropy = -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1)
    return log_p.gather(-1, action[..., None])[..., 0], entropy


def _require_in_range(action: np.ndarray, choices: int) -> None:
    # Seen as unsigned, a negative number is a huge one, so one pass checks both ends.
    if action.view(np.uint64).max() >= choices:
        index = np.argwhere((action < 0) | (action >= choices))[0].tolist()
        raise ShapeError(
            f"action{index} is {action[tuple(index)]}, but the logits have actions 0 to {choices - 1}. "
            "Mark padding with `valid`."
        )


def _require_legal(action: Tensor, action_mask: Tensor, valid: Tensor | None) -> None:
    if action_mask.is_floating_point() and (action_mask < 0).any():
        raise ShapeError("action_mask has negative entries. Give 1 for a legal action and 0 for an illegal one.")
    illegal = action_mask.gather(-1, action[..., None])[..., 0] == 0
    if len(places := (illegal if valid is None else illegal & valid).nonzero()):
        raise ShapeError(
            f"action{places[0].tolist()} is one that action_mask rules out. Check that the two line up, and mark "
            "padding with `valid`."
        )


def _rows(tensor: Tensor, *row: int) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1, *row)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        rows = _rows(logits, logits.shape[-1])
        summary = np.empty((len(rows), categorical.SUMMARY_SIZE), np.float32)
        picked, entropy = np.zeros(action.shape, np.float32), np.zeros(action.shape, np.float32)
        categorical.summarise(rows, summary)
        categorical.pick(rows, summary, _rows(action), picked.reshape(-1), entropy.reshape(-1))
        context.save_for_backward(logits, action)
        context.summary = summary
        return torch.from_numpy(picked), torch.from_numpy(entropy)

    @staticmethod
    def backward(context: Any, d_log_prob: Tensor, d_entropy: Tensor) -> tuple[Tensor, None]:
        logits, action = context.saved_tensors
        if torch.is_grad_enabled():  # The caller wants a second derivative, which needs a graph.
            scores = plain_scores(logits, action)
            return torch.autograd.grad(scores, logits, (d_log_prob, d_entropy), create_graph=True)[0], None
        choices = logits.shape[-1]
        d_logits = np.empty(logits.shape, np.float32)
        derivatives = _rows(d_log_prob), _rows(d_entropy), d_logits.reshape(-1, choices)
        categorical.pick_backward(_rows(logits, choices), context.summary, _rows(action), *derivatives)
        return torch.from_numpy(d_logits), None


class _FusedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, action: np.ndarray, weight: np.ndarray) -> Tensor:
        rows = _rows(logits, logits.shape[-1])
        gradient = np.empty_like(rows)
        if rows.shape[1] <= categorical.FEW:
            scratch = np.empty((rows.shape[1] + 1, LANES), np.float32)
            result = categorical.weighted_sum_of_few(rows, action, weight[None], scratch, gradient)
        else:
            summary = np.empty((len(rows), categorical.SUMMARY_SIZE), np.float32)
            result = categorical.weighted_sum(rows, action, weight, summary, gradient)
        context.save_for_backward(logits)
        context.action, context.weight, context.unused = action, weight, [gradient.reshape(logits.shape)]
        return torch.from_numpy(np.array(result, np.float32))

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        (logits,), wants_graph = context.saved_tensors, torch.is_grad_enabled()
        if context.unused and not wants_graph:
            # Autograd may write into the gradient that it is given, so this one serves only once.
            gradient = torch.from_numpy(context.unused.pop())
            return gradient if slope.item() == 1 else gradient.mul_(slope), None, None
        with torch.enable_grad():
            picked = plain_scores(logits.flatten(0, -2), torch.from_numpy(context.action))[0]
            result = picked @ torch.from_numpy(context.weight)
        return torch.autograd.grad(result, logits, slope, create_graph=wants_graph)[0], None, None
