"""A pool and its questions, embedded. Questions are numbered through the splits: train, dev, then test."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from upswing.prompts.examples import Example
from upswing.prompts.pool import Pool

NAMES = ("train", "dev", "test")


@dataclass(frozen=True)
class Splits:
    """`pool_vectors` [N, D] and `question_vectors` [Q, D] have unit length. `sizes` counts each split."""

    pool: Pool
    pool_vectors: Tensor
    questions: list[Example]
    question_vectors: Tensor
    sizes: Mapping[str, int]

    def numbers(self, name: str) -> range:
        """The numbers of a split's questions."""
        start = sum(self.sizes[earlier] for earlier in NAMES[: NAMES.index(name)])
        return range(start, start + self.sizes[name])

    def examples(self, name: str) -> list[Example]:
        return [self.questions[number] for number in self.numbers(name)]

    def offered(self, numbers: Iterable[int]) -> Tensor:
        """A mask [B, N] of the examples that each of these questions may be shown."""
        questions = (self.questions[number] for number in numbers)
        return torch.from_numpy(np.stack([self.pool.offered(q.text, q.candidates) for q in questions]))
