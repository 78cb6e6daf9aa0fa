"""A language model's output layer and softmax, a few rows at a time, so that a batch's logits never exist at once.

The plain twin is `linear`, `log_softmax` and `gather`. Where `may_end [M]` is given, token 0 is barred in the rows
where it is false, as if its logit were -inf.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from upswing.base.tensors import is_plain_memory
from upswing.compiler.kernels import tokens

# Colder than this is greedy for all purposes, and its inverse would soon overflow.
GREEDY_BELOW = 1e-6


class Head:
    """From features `[M, F]` to tokens' log-probabilities. Without a `layer`, the features are the logits."""

    chunk_logits = 2**19  # So many stay in the processor's cache while they are made and used.
    min_chunk_rows = 32  # With fewer, a product spends its time reading the weights.

    def __init__(self, layer: nn.Linear | None) -> None:
        self.layer = layer

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """Float32 `[M, V]`, up to a constant in each row. The caller may overwrite them."""
        if self.layer is None:
            return features.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return self.layer(features)

    def chunks(self, features: Tensor, temperature: float = 1.0) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's rows, and their logits over `temperature`."""
        vocabulary = features.shape[1] if self.layer is None else self.layer.out_features
        size = max(self.min_chunk_rows, self.chunk_logits // vocabulary)
        for start in range(0, len(features), size):
            logits = self.logits(features[start : start + size])
            yield slice(start, start + size), logits if temperature == 1 else logits.div_(temperature)

    def log_prob(
        self, features: Tensor, target: Tensor, temperature: float = 1.0, may_end: Tensor | None = None
    ) -> Tensor:
        """The log-probability `[M]` of `target [M]`. Its backward pass makes the logits again."""
        return _LogProb.apply(self, target, temperature, may_end, features, *self._parameters())

    def nll(self, features: Tensor, target: Tensor, may_end: Tensor | None = None) -> Tensor:
        """`-log_prob(...).sum()`. Each row's slope is known, so one pass gives the gradients too."""
        return _Nll.apply(self, target, may_end, features, *self._parameters())

    def backward(
        self, features: Tensor, target: Tensor, temperature: float, loss: Callable[[slice, Tensor], Tensor]
    ) -> None:
        """Add the gradient of `loss(rows, log_prob of those rows)`, summed over the chunks, to all the weights.

        A chunk's logits are made once, and a large layer's gradient has no second copy.
        """
        for parameter in self._parameters():
            if parameter is not None and parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        d_weight, d_bias = (None if parameter is None else parameter.grad for parameter in self._parameters())
        d_features = torch.empty_like(features)
        for rows, logits in self.chunks(features.detach(), temperature):
            log_prob = pick(logits, target[rows], upstream=logits.new_ones(len(logits))).requires_grad_()
            (slope,) = torch.autograd.grad(loss(rows, log_prob), log_prob)
            d_logits = logits.mul_(slope[:, None] / temperature).to(features.dtype)
            d_features[rows] = self._pass_back(features[rows], d_logits, d_weight)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
        if features.requires_grad:
            features.backward(d_features)

    def gradients(
        self, features: Tensor, target: Tensor, upstream: Tensor, temperature: float, may_end: Tensor | None
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """`log_prob`, and the gradients of `upstream @ log_prob` for float32 features, the weight and the bias."""
        log_prob, d_features = features.new_empty(len(features)), torch.empty_like(features)
        d_weight, d_bias = (None if each is None else torch.zeros_like(each) for each in self._parameters())
        for rows, logits in self.chunks(features, temperature):
            slope = upstream[rows] / temperature
            log_prob[rows] = pick(logits, target[rows], _rows_of(may_end, rows), upstream=slope, d_bias=d_bias)
            d_features[rows] = self._pass_back(features[rows], logits, d_weight)
        return log_prob, (d_features, d_weight, d_bias)

    @torch.no_grad()
    def _pass_back(self, features: Tensor, d_logits: Tensor, d_weight: Tensor | None) -> Tensor:
        """Add a chunk's part to `d_weight`, and return the gradient of its features."""
        if d_weight is not None:
            d_weight.addmm_(d_logits.T, features)
        return d_logits if self.layer is None else d_logits @ self.layer.weight

    def _parameters(self) -> tuple[Tensor | None, Tensor | None]:
        return (None, None) if self.layer is None else (self.layer.weight, self.layer.bias)


class _LogProb(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, target: Tensor, temperature: float, may_end: Tensor | None, features: Tensor, *_: Any
    ) -> Tensor:
        ctx.head, ctx.temperature = head, temperature
        ctx.save_for_backward(features, target, may_end)
        log_prob = features.new_empty(len(features), dtype=torch.float32)
        for rows, logits in head.chunks(features, temperature):
            log_prob[rows] = pick(logits, target[rows], _rows_of(may_end, rows))
        return log_prob

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, target, may_end = ctx.saved_tensors
        return None, None, None, None, *ctx.head.gradients(features, target, upstream, ctx.temperature, may_end)[1]


class _Nll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, target: Tensor, may_end: Tensor | None, features: Tensor, *_: Any) -> Tensor:
        log_prob, gradients = head.gradients(features, target, -features.new_ones(len(features)), 1.0, may_end)
        ctx.save_for_backward(*gradients)
        return -log_prob.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if each is None else upstream * each for each in ctx.saved_tensors)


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
    logits: Tensor,
    target: Tensor,
    may_end: Tensor | None = None,
    *,
    upstream: Tensor | None = None,
    d_bias: Tensor | None = None,
) -> Tensor:
    """The log-probability `[N]` of `target [N]`. It overwrites the float32 `logits [N, V]`.

    Given `upstream [N]`, they become the gradient of `upstream @ log_prob`, and its rows add to `d_bias [V]`.
    """
    d_bias = logits.new_zeros(logits.shape[1]) if d_bias is None else d_bias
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


def _rows_of(may_end: Tensor | None, rows: slice) -> Tensor | None:
    return None if may_end is None else may_end[rows]
