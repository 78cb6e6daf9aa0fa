"""CommNet's input encoder, for observations that are sets of active features."""

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.nn.spaces.leaves import leaves_of


class EmbeddingSum(nn.Module):
    """The sum of one learnt vector for each active feature. Use it as `Network(encoder=EmbeddingSum)`.

    A discrete entry's value is a feature. A Box's entries are counts, which weigh their vectors. The cost
    follows the number of entries, however many values each has.
    """

    offsets: Tensor

    def __init__(self, space: Space[Any], size: int = 64) -> None:
        super().__init__()
        leaf, *more = leaves_of(space, "obs")
        if more or leaf.path:
            raise ConfigError(f"EmbeddingSum needs a space that is not nested, but the env has {space}.")
        self.counts = leaf.choices is None
        choices = torch.ones(leaf.size, dtype=torch.long) if leaf.choices is None else torch.tensor(leaf.choices)
        self.register_buffer("offsets", choices.cumsum(0) - choices - torch.as_tensor(leaf.start), persistent=False)
        self.vectors = nn.Parameter(torch.randn(int(choices.sum()), size) / math.sqrt(leaf.size))

    def forward(self, obs: Tensor) -> Tensor:
        """`[N, *space.shape]` to `[N, size]`."""
        obs = obs.reshape(obs.shape[0], -1)
        if self.counts:
            return obs @ self.vectors
        return nn.functional.embedding_bag(obs + self.offsets, self.vectors, mode="sum")
