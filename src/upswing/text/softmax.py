"""Drawing from, and scoring under, a softmax over a vocabulary: by a kernel on a CPU, and in plain torch elsewhere.

Both overwrite their float32 `logits [N, V]`. Choice 0 is barred in the rows where `may_end [N]` is false.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upswing.base.tensors import is_plain_memory
from upswing.compiler.kernels import tokens

# Colder than this is greedy for all purposes, and its inverse would soon overflow.
GREEDY_BELOW = 1e-6


def draw(logits: Tensor, uniform: NDArray[np.float64], temperature: float, may_end: Tensor | None = None) -> Tensor:
    """The token `[N]` at each row's quantile `uniform`. The logits become multiples of the probabilities."""
    may_end = _everywhere(logits) if may_end is None else may_end
    token = may_end.new_empty(len(logits), dtype=torch.int64)
    if is_plain_memory(logits):
        tokens.draw(logits.numpy(), may_end.numpy(), 1 / temperature, uniform, token.numpy())
        return token
    logits[:, 0].masked_fill_(~may_end, -math.inf)
    running = logits.copy_((logits / temperature).softmax(-1)).cumsum(-1)
    quantile = running.new_tensor(uniform.astype(np.float32).clip(max=1 - 1e-6))[:, None] * running[:, -1:]
    return torch.searchsorted(running, quantile, right=True)[:, 0].clamp(max=logits.shape[1] - 1)


def pick(
    logits: Tensor, target: Tensor, upstream: Tensor | None, d_bias: Tensor, may_end: Tensor | None = None
) -> Tensor:
    """The log-probability `[N]` of `target [N]`.

    Given `upstream [N]`, the logits become the gradient of `upstream @ log_prob`, and its rows add to `d_bias [V]`.
    """
    may_end = _everywhere(logits) if may_end is None else may_end
    if is_plain_memory(logits):
        log_prob, scale = logits.new_empty(len(logits)), logits.new_empty(0) if upstream is None else upstream
        parts = logits, may_end, target.contiguous(), scale.contiguous(), log_prob, d_bias[None]
        tokens.pick(*(part.numpy() for part in parts))
        return log_prob
    logits[:, 0].masked_fill_(~may_end, -math.inf)
    log_prob = logits.copy_(logits.log_softmax(-1)).gather(1, target[:, None])[:, 0]
    if upstream is not None:
        logits.exp_().mul_(-upstream[:, None]).scatter_add_(1, target[:, None], upstream[:, None])
        d_bias += logits.sum(0)
    return log_prob


def _everywhere(logits: Tensor) -> Tensor:
    return logits.new_ones(len(logits), dtype=torch.bool)
