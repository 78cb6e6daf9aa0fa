"""The distribution over actions: a categorical for each discrete sub-action, and a Gaussian for the rest."""

import math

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
    """Its outputs `[..., logits + means]` follow `ActionLayout`. They start near 0, so the policy starts wide."""

    def __init__(self, input_size: int, layout: ActionLayout, initial_std: float = 1.0) -> None:
        super().__init__()
        self.layout = layout
        real = layout.real_count
        self.linear = dense(input_size, layout.logit_count + real, gain=0.01)
        self.log_std = nn.Parameter(torch.full((real,), math.log(initial_std))) if real else None

    def forward(self, x: Tensor, legal: Tensor | None = None) -> Tensor:
        """`legal [..., logits]` is false for the choices to rule out."""
        outputs = self.linear(x)
        if legal is None:
            return outputs
        return outputs.where(nn.functional.pad(legal, (0, outputs.shape[-1] - legal.shape[-1]), value=True), ILLEGAL)

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """Actions `[..., width]` from `noise`, uniform for discrete columns and normal for real ones.

        Without noise they are the most likely ones.
        """
        parts = [
            choose(outputs[..., logits], None if noise is None else noise[..., column])[..., None].to(outputs.dtype)
            for column, logits in enumerate(self.layout.logit_slices)
        ]
        if self.log_std is not None:
            mean = outputs[..., self.layout.logit_count :]
            parts.append(mean if noise is None else mean + self.log_std.exp() * noise[..., self.layout.real])
        return torch.cat(parts, -1)

    def score(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of `action [..., width]` and the entropy, each `[...]`."""
        scores = [
            score(outputs[..., logits], action[..., column]) for column, logits in enumerate(self.layout.logit_slices)
        ]
        if self.log_std is not None:
            z = (action[..., self.layout.real] - outputs[..., self.layout.logit_count :]) * (-self.log_std).exp()
            log_norm = (self.log_std + HALF_LOG_TAU).sum()
            log_prob = -0.5 * z.square().sum(-1) - log_norm
            scores.append((log_prob, (log_norm + 0.5 * len(self.log_std)).expand(log_prob.shape)))
        log_probs, entropies = zip(*scores, strict=True)
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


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
