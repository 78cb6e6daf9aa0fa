"""The distribution over actions: a categorical for each discrete sub-action, and a Gaussian for the rest."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from upswing.compiler.kernels.categorical import ILLEGAL
from upswing.nn.spaces.actions import ActionLayout

HALF_LOG_TAU = 0.5 * math.log(math.tau)


def dense(input_size: int, output_size: int, gain: float) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class ActionHead(nn.Module):
    """Its outputs `[..., logits + means]` follow `ActionLayout`. They start near 0, so the policy starts wide.

    An `own` module gives them in place of a dense layer. If that has `choose` and `score`, the distribution is its own
    too, and so is the number of outputs.
    """

    def __init__(
        self, input_size: int, layout: ActionLayout, initial_std: float = 1.0, own: "OwnHead | None" = None
    ) -> None:
        super().__init__()
        self.layout, real = layout, layout.real_count
        self.module: Any = own and own.module
        self.output_size = own.output_size if own else layout.logit_count + real
        self.has_own_distribution = bool(own and own.has_own_distribution)
        if not own:
            self.linear = dense(input_size, self.output_size, gain=0.01)
        has_std = real and not self.has_own_distribution
        self.log_std = nn.Parameter(torch.full((real,), math.log(initial_std))) if has_std else None

    def forward(self, x: Tensor, legal: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
        """`legal [..., logits]` is false for the choices to rule out. `rows [N, rows, size]` are those of entities."""
        if self.module is None:
            outputs = self.linear(x)
        else:
            given = x.flatten(0, -2), *(() if rows is None else (rows,))
            outputs = self.module(*given).unflatten(0, x.shape[:-1])
        if legal is None:
            return outputs
        if self.output_size > self.layout.logit_count:
            legal = nn.functional.pad(legal, (0, self.output_size - self.layout.logit_count), value=True)
        return outputs.where(legal, ILLEGAL)

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """Actions `[..., width]` from `noise`, uniform for discrete columns and normal for real ones.

        Without noise they are the most likely ones.
        """
        if self.has_own_distribution:
            drawn = self.module.choose(outputs.flatten(0, -2), None if noise is None else noise.flatten(0, -2))
            return drawn.to(outputs.dtype).unflatten(0, outputs.shape[:-1])
        parts = [
            choose(logits, None if noise is None else noise[..., column])[..., None].to(outputs.dtype)
            for column, logits in enumerate(self._logits(outputs))
        ]
        if self.layout.pairs:
            first = ((parts[0] + 0.5) / self.layout.pairs[1]).floor()
            parts = [first, parts[0] - first * self.layout.pairs[1]]
        if self.log_std is not None:
            mean = outputs[..., self.layout.logit_count :]
            parts.append(mean if noise is None else mean + self.log_std.exp() * noise[..., self.layout.real])
        return torch.cat(parts, -1)

    def score(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `action [..., width]` and the entropy, each `[...]`."""
        if self.has_own_distribution:
            log_prob, entropy = self.module.score(outputs.flatten(0, -2), action.flatten(0, -2))
            return log_prob.reshape(action.shape[:-1]), entropy.reshape(action.shape[:-1])
        if self.layout.pairs:
            action = action[..., :1] * self.layout.pairs[1] + action[..., 1:]
        scores = [score(logits, action[..., column]) for column, logits in enumerate(self._logits(outputs))]
        if self.log_std is not None:
            z = (action[..., self.layout.real] - outputs[..., self.layout.logit_count :]) * (-self.log_std).exp()
            log_norm = (self.log_std + HALF_LOG_TAU).sum()
            log_prob = -0.5 * z.square().sum(-1) - log_norm
            scores.append((log_prob, (log_norm + 0.5 * len(self.log_std)).expand(log_prob.shape)))
        log_probs, entropies = zip(*scores, strict=True)
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])

    def _logits(self, outputs: Tensor) -> list[Tensor]:
        """Each choice's. An exported pointer takes any number of rows, so only `outputs` say how many it has.

        Pairs are one choice, so that the first is weighed by the second choices that it leaves open.
        """
        layout = self.layout
        if layout.pairs:
            n = outputs.shape[-1] // (1 + layout.pairs[1])
            return [(outputs[..., :n, None] + outputs[..., n:].unflatten(-1, (n, layout.pairs[1]))).flatten(-2)]
        if layout.width == len(layout.choices) == 1:
            return [outputs]
        return [outputs[..., logits] for logits in layout.logit_slices]


class OwnHead(NamedTuple):
    module: Any
    output_size: int
    has_own_distribution: bool


def choose(logits: Tensor, uniform: Tensor | None) -> Tensor:
    """The first choice whose cumulative probability passes `uniform [...]`, or without it the most likely."""
    if uniform is None:
        return logits.argmax(-1)
    cumulative = logits.softmax(-1).cumsum(-1)
    # Rounding can leave the total just under `uniform`. The last legal choice is the first to reach the total.
    return torch.minimum((cumulative <= uniform[..., None]).sum(-1), cumulative.argmax(-1))


def score(logits: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of `choice [...]`, given as floats, and the entropy."""
    log_p = logits.log_softmax(-1)
    index = choice.long().clamp(0, logits.shape[-1] - 1)
    return log_p.gather(-1, index[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)
