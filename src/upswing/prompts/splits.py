"""A pool and its questions, embedded. Questions are numbered through the splits: train, dev, then test."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from upswing.prompts.examples import Example, folded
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

    def unseen(self, name: str) -> list[int]:
        """The numbers of those of a split's questions that are not also training questions."""
        trained = {folded(question.text) for question in self.examples("train")}
        return [number for number in self.numbers(name) if folded(self.questions[number].text) not in trained]

    def training_on(self, numbers: list[int]) -> "Splits":
        """The same pool with only these questions, numbered anew."""
        questions, sizes = [self.questions[number] for number in numbers], {"train": len(numbers), "dev": 0, "test": 0}
        return Splits(self.pool, self.pool_vectors, questions, self.question_vectors[numbers], sizes)

    def offered(self, numbers: Iterable[int]) -> Tensor:
        """A mask [B, N] of the examples that each of these questions may be shown."""
        listed, narrowed = list(numbers), self._narrowed
        mask = np.tile(self.pool.available, (len(listed), 1))
        for row, number in enumerate(listed):
            if number in narrowed:
                mask[row] = self.pool.offered(self.questions[number].text, self.questions[number].candidates)
        return torch.from_numpy(mask)

    @cached_property
    def _narrowed(self) -> set[int]:
        """The questions that may not be shown all that is available."""
        masks = (self.pool.offered(question.text, question.candidates) for question in self.questions)
        return {number for number, mask in enumerate(masks) if not np.array_equal(mask, self.pool.available)}
