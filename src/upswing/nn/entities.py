"""Layers for a set of rows. All rows share their weights, so neither their order nor their number matters."""

import math
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import MultiDiscrete
from torch import Tensor, nn

from upswing.nn.heads import dense


class Rows(NamedTuple):
    values: Tensor  # [N, rows, features]
    present: Tensor  # [N, rows]


class RowScaling(nn.Module):
    """Each feature has the same statistics in every row. `has_gaps` once a row of zeros has come before another."""

    mean: Tensor
    scale: Tensor
    has_gaps: Tensor

    def __init__(self, width: int, clip: float) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("has_gaps", torch.zeros(()))

    def forward(self, values: Tensor, present: Tensor) -> Rows:
        return Rows(((values - self.mean) * self.scale).clamp(-self.clip, self.clip), present)


class EntityEncoder(nn.Module):
    """Deep sets (Zaheer et al. 2017). Each row is read beside the other inputs, so that it can be weighed by them."""

    def __init__(self, width: int, context_size: int, size: int) -> None:
        super().__init__()
        self.first, self.second = dense(width, size, gain=math.sqrt(2)), dense(size, size, gain=math.sqrt(2))
        self.context = dense(context_size, size, gain=1.0) if context_size else None
        self.output_size = context_size + 2 * size + 1

    def forward(self, rows: Rows, context: Tensor) -> tuple[Tensor, Tensor]:
        """`context [N, ...]` with the rows' mean, maximum and number; and each row's features, `[N, rows, size]`."""
        hidden = self.first(rows.values)
        if self.context:
            hidden = hidden + self.context(context)[:, None]
        each = self.second(hidden.relu()).relu()
        kept, count = each * rows.present[..., None], rows.present.float().sum(1, keepdim=True)
        return torch.cat([context, kept.sum(1) / count.clamp(min=1), kept.amax(1), count.log1p() - 2], 1), each


class Pointer(nn.Module):
    """A head that scores each row, given the trunk's features (Vinyals et al. 2015).

    For `MultiDiscrete([rows, n])`, each row also scores the n second choices that would follow it.
    """

    def __init__(self, input_size: int, action_space: Any, row_size: int) -> None:
        super().__init__()
        second = int(action_space.nvec[1]) if isinstance(action_space, MultiDiscrete) else 0
        self.query, self.scores = dense(input_size, row_size, gain=0.1), dense(row_size, 1 + second, gain=0.01)

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        scores = self.scores((rows + self.query(x)[:, None]).relu())
        return scores[..., 0] if scores.shape[-1] == 1 else torch.cat([scores[..., 0], scores[..., 1:].flatten(1)], 1)
