"""The solved examples, and which of them a question may be shown."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from upswing.base.errors import ConfigError
from upswing.prompts.examples import Example, excerpt, folded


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
            self._by_input.setdefault(folded(example.text), []).append(place)
        keys = [(e.text, e.output, e.solution, kept) for e, kept in zip(examples, self._kept, strict=True)]
        self._first_copy = np.array([firsts.setdefault(key, place) for place, key in enumerate(keys)])
        self.available = (self._first_copy == np.arange(len(examples))) & self._kept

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
        if itself := self._by_input.get(folded(text)):
            mask[itself] = False
        return mask & self._kept

    def require_enough(self, text: str, candidates: Sequence[int] | None, shots: int) -> NDArray[np.bool_]:
        """The mask that `offered` gives, if it has `shots` examples at least."""
        mask = self.offered(text, candidates)
        if (count := int(np.count_nonzero(mask))) < shots:
            cause = f"the pool has only {count}"
            if count < (size := len(self) - len(self.removed)):
                cause = (
                    f"the question {excerpt(text)} is offered only {count} of the pool's {size} "
                    "(not itself, not copies, and none outside its candidates)"
                )
            raise ConfigError(f"shots is {shots}, but {cause}. Use fewer shots or more examples.")
        return mask
