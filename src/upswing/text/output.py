"""The output layer and its softmax, a few rows at a time.

All logits of a batch would fill tens of megabytes, and softmax would cross them several times. Here a chunk
is made, used and overwritten while it is in the processor's cache. The plain twin is `linear`, `log_softmax`
and `gather`, with the end token's logit at -inf where `may_end` is false.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from upswing.text.softmax import pick

CHUNK_LOGITS = 2**19
# With fewer rows than this, a product spends its time reading the weights.
MIN_CHUNK_ROWS = 32


def chunked_logits(hidden: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows of `hidden [M, H]`, and their logits `[rows, V]` in one reused buffer."""
    size = max(MIN_CHUNK_ROWS, CHUNK_LOGITS // len(weight))
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    for start in range(0, len(hidden), size):
        part = hidden[start : start + size]
        yield slice(start, start + size), torch.addmm(bias, part, weight.T, out=buffer[: len(part)])


def output_log_prob(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor, may_end: Tensor) -> Tensor:
    """The log-probability `[M]` of `target [M]`. The backward pass makes the logits again."""
    return _LogProb.apply(hidden, weight, bias, target, may_end)


def output_nll(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor, may_end: Tensor) -> Tensor:
    """`-output_log_prob(...).sum()`. Each row's weight is known, so one pass gives the gradients too."""
    return _Nll.apply(hidden, weight, bias, target, may_end)


def _sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor, may_end: Tensor, upstream: Tensor | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The log-probabilities, and the gradients of `(upstream * log_prob).sum()` if `upstream` is given."""
    log_prob, d_bias = hidden.new_empty(len(hidden)), torch.zeros_like(bias)
    gradients = () if upstream is None else (torch.empty_like(hidden), torch.zeros_like(weight), d_bias)
    for rows, logits in chunked_logits(hidden, weight, bias):
        log_prob[rows] = pick(logits, target[rows], None if upstream is None else upstream[rows], d_bias, may_end[rows])
        if gradients:
            torch.mm(logits, weight, out=gradients[0][rows])
            gradients[1].addmm_(logits.T, hidden[rows])
    return log_prob, gradients


class _LogProb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _sweep(*inputs, upstream=None)[0]  # type: ignore[misc]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_sweep(*ctx.saved_tensors, upstream=upstream)[1], None, None  # type: ignore[misc]


class _Nll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor, may_end: Tensor) -> Tensor:
        log_prob, gradients = _sweep(hidden, weight, bias, target, may_end, -hidden.new_ones(len(hidden)))
        ctx.save_for_backward(*gradients)
        return -log_prob.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(upstream * gradient for gradient in ctx.saved_tensors), None, None
