"""The pool of solved examples, and the questions that are shown them.

Questions are numbered through the splits: train, dev, then test.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upswing.base.errors import ConfigError
from upswing.prompts.data.examples import Example, excerpt, normalize_text

SPLITS = ("train", "dev", "test")


class Pool:
    """A question is never offered an example with its own input, nor a second copy of an example.

    An example that is `removed` keeps its position, so that lists of candidates stay true. `available` masks
    those that are neither removed nor copies.
    """

    def __init__(self, examples: Sequence[Example], removed: Iterable[int] = ()) -> None:
        self.examples, self.removed = list(examples), sorted(set(removed))
        self._kept = np.ones(len(examples), dtype=bool)
        self._kept[self.removed] = False
        firsts: dict[tuple[object, ...], int] = {}
        self._by_input: dict[str, list[int]] = {}
        for place, example in enumerate(examples):
            self._by_input.setdefault(normalize_text(example.text), []).append(place)
        keys = [(e.text, e.output, e.solution, kept) for e, kept in zip(examples, self._kept, strict=True)]
        self._first_copy = np.array([firsts.setdefault(key, place) for place, key in enumerate(keys)])
        self.available = (self._first_copy == np.arange(len(examples))) & self._kept

    @classmethod
    def without_held_out(cls, examples: Sequence[Example], splits: Mapping[str, Sequence[Example]]) -> "Pool":
        """A question that is only in dev or test is no example, or its answer could reach a prompt that is scored."""
        inputs = {name: {normalize_text(question.text) for question in splits[name]} for name in SPLITS}
        held_out = (inputs["dev"] | inputs["test"]) - inputs["train"]
        removed = [place for place, example in enumerate(examples) if normalize_text(example.text) in held_out]
        if len(removed) == len(examples):
            raise ConfigError("Every example of the pool is a dev or test question, and those leave it. Give others.")
        return cls(examples, removed)

    def __len__(self) -> int:
        return len(self.examples)

    def texts(self) -> list[str]:
        """What the encoder sees of each example. Its output often tells its kind better than its input."""
        return [f"{example.text}\n{example.output}" for example in self.examples]

    def take(self, picks: Iterable[int]) -> list[Example]:
        return [self.examples[pick] for pick in picks]

    def offered(self, text: str, candidates: Sequence[int] | None = None) -> NDArray[np.bool_]:
        """A mask [N] of the examples that the question `text` may be shown."""
        if candidates is None:
            mask = self.available.copy()
        elif max(candidates, default=0) >= len(self):
            raise ConfigError(
                f"The question {excerpt(text)} lists candidate {max(candidates)}, "
                f"and the pool's positions run from 0 to {len(self) - 1}."
            )
        else:
            mask = np.zeros(len(self), dtype=bool)
            mask[self._first_copy[list(candidates)]] = True
        if itself := self._by_input.get(normalize_text(text)):
            mask[itself] = False
        return mask & self._kept

    def require_enough(self, text: str, candidates: Sequence[int] | None, shots: int) -> NDArray[np.bool_]:
        """The mask that `offered` gives, if it has `shots` examples at least."""
        mask = self.offered(text, candidates)
        count, size = int(np.count_nonzero(mask)), len(self) - len(self.removed)
        if count < shots:
            cause = f"the pool has only {count}"
            if count < size:
                cause = (
                    f"the question {excerpt(text)} is offered only {count} of the pool's {size} "
                    "(not itself, not copies, and none outside its candidates)"
                )
            raise ConfigError(f"shots is {shots}, but {cause}. Use fewer shots or more examples.")
        return mask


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
        start = sum(self.sizes[earlier] for earlier in SPLITS[: SPLITS.index(name)])
        return range(start, start + self.sizes[name])

    def examples(self, name: str) -> list[Example]:
        return [self.questions[number] for number in self.numbers(name)]

    def unseen(self, name: str) -> list[int]:
        """The numbers of those of a split's questions that are not also training questions."""
        trained = {normalize_text(question.text) for question in self.examples("train")}
        return [number for number in self.numbers(name) if normalize_text(self.questions[number].text) not in trained]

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
