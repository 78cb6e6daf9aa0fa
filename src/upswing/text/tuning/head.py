"""A language model's output layer and softmax, a few rows at a time, so that a batch's logits never exist at once."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from upswing.text import softmax
from upswing.text.tuning.weights import onednn_takes

CHUNK_LOGITS = 2**23
FEW_ROWS = 64


class Head:
    """From features `[M, F]` to tokens' log-probabilities. Without a `layer`, the features are the logits."""

    def __init__(self, layer: nn.Linear | None) -> None:
        self._layer = layer
        self._mean_row = torch.empty(0) if layer is None else layer.weight.detach().mean(0)

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """Float32 `[M, V]`, up to a constant in each row."""
        if self._layer is None:
            return features.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        # GPT-2's logits lie near -100, where bf16 counts in halves. So their mean goes before they are rounded.
        weight, offset = self._layer.weight, -(features * self._mean_row).sum(-1)
        if len(features) <= FEW_ROWS and weight.is_cpu and onednn_takes(weight.dtype):
            # oneDNN rearranges the second matrix of a product. With few rows, that had better be the small one.
            product = torch.ops.mkldnn._linear_pointwise(weight, features.contiguous(), offset, "none", [], "").T
        else:
            product = torch.addmm(offset[:, None], features, weight.T)
        logits = product.contiguous().float()
        return logits if self._layer.bias is None else logits.add_(self._layer.bias)

    @torch.no_grad()
    def log_prob(self, features: Tensor, target: Tensor, temperature: float) -> Tensor:
        """The log-probability `[M]` of `target [M]`."""
        chunks = self._chunks(features, temperature)
        return torch.cat([softmax.pick(logits, target[rows], None, logits.new_empty(0)) for rows, logits in chunks])

    def backward(
        self, features: Tensor, target: Tensor, temperature: float, loss: Callable[[slice, Tensor], Tensor]
    ) -> None:
        """Add the gradient of `loss(rows, log_prob of those rows)`, summed over the chunks, to all the weights.

        A chunk's logits are made once. They turn into the gradient of its log-probabilities, and are then dropped.
        """
        d_features = torch.empty_like(features)
        for rows, logits in self._chunks(features.detach(), temperature):
            ones, unused = logits.new_ones(len(logits)), logits.new_zeros(logits.shape[1])
            log_prob = softmax.pick(logits, target[rows], ones, unused).requires_grad_()
            (slope,) = torch.autograd.grad(loss(rows, log_prob), log_prob)
            d_logits = logits.mul_(slope[:, None] / temperature).to(features.dtype)
            d_features[rows] = self._pass_back(features.detach()[rows], d_logits)
        if features.requires_grad:
            features.backward(d_features)

    @torch.no_grad()
    def _pass_back(self, features: Tensor, d_logits: Tensor) -> Tensor:
        if self._layer is None:
            return d_logits
        weight, bias = self._layer.weight, self._layer.bias
        if weight.requires_grad:
            weight.grad = d_logits.T @ features if weight.grad is None else weight.grad.addmm_(d_logits.T, features)
        if bias is not None and bias.requires_grad:
            bias.grad = d_logits.sum(0) if bias.grad is None else bias.grad.add_(d_logits.sum(0))
        return d_logits @ weight

    def _chunks(self, features: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
        size = max(FEW_ROWS, CHUNK_LOGITS // (features.shape[1] if self._layer is None else self._layer.out_features))
        for start in range(0, len(features), size):
            logits = self.logits(features[start : start + size])
            yield slice(start, start + size), logits if temperature == 1 else logits.div_(temperature)
