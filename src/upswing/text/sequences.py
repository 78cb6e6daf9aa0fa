"""Sequences of token ids: stored without padding, and batched time first.

Id 0 is the end token. It also pads a batch, and is the input from which the first token is predicted.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

END = 0


class Sequences:
    """Sequences laid end to end, so that one long line costs no memory in the others."""

    def __init__(self, ids: NDArray[np.int32], lengths: NDArray[np.int64]) -> None:
        self.ids, self.lengths = ids, lengths
        self._starts = np.cumsum(lengths) - lengths

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[NDArray[np.int32]]:
        return (self.ids[start : start + n] for start, n in zip(self._starts, self.lengths, strict=True))

    def shuffled(self, size: int, rng: np.random.Generator, *, by_length: bool = False) -> list[NDArray[np.int64]]:
        """The rows of each batch of an epoch. `by_length` puts lines together whose lengths are roughly alike."""
        count = math.ceil(len(self) / size)
        if not by_length:
            return np.array_split(rng.permutation(len(self)), count)
        batches = np.array_split(np.argsort(self.lengths * rng.uniform(0.75, 1.25, len(self))), count)
        return [batches[index] for index in rng.permutation(count)]

    def batch(self, rows: NDArray[np.int64]) -> Tensor:
        """The chosen sequences as `[T, N]`, each followed by at least one end token."""
        lengths = self.lengths[rows]
        time = np.arange(lengths.max() + 1)[:, None]
        ids = self.ids.take(self._starts[rows] + time, mode="clip")
        return torch.from_numpy(np.where(time < lengths, ids, END)).long()


def lengths_of(tokens: Tensor) -> Tensor:
    """How many tokens come before the first end token: `[T, N] -> [N]`."""
    return (tokens != END).cumprod(0).sum(0)


def resized(tokens: Tensor, steps: int) -> Tensor:
    """`[T, N]` cut or padded to `[steps, N]`."""
    return torch.nn.functional.pad(tokens, (0, 0, 0, steps - len(tokens)), value=END)


def after_start(tokens: Tensor) -> Tensor:
    """`[T, N] -> [T + 1, N]`: row t is the input from which token t is predicted."""
    return torch.nn.functional.pad(tokens, (0, 0, 1, 0), value=END)
