"""Text to token ids, and back."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, Self

from torch import Tensor

from upswing.text.sequences import END, lengths_of

Unit = Literal["word", "char"]
# Byte-order marks inside joined files, zero-width spaces and DOS's end-of-file mark.
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


def split(line: str, unit: Unit) -> list[str]:
    """The line's tokens. Accents are composed, and any run of white space is one space."""
    words = unicodedata.normalize("NFC", line.translate(INVISIBLE)).split()
    return words if unit == "word" else list(" ".join(words))


class Vocabulary:
    """Id 0 is the end, ids 1 to n are `tokens`, and id n + 1 stands for every other token.

    No text maps to a special id by its spelling, so a corpus may contain `<unk>` or any other marker.
    `capped` says that training lines had other tokens; only then may a generator write the unknown one.
    """

    def __init__(self, tokens: Sequence[str], unit: Unit, *, capped: bool = False) -> None:
        self.tokens, self.unit, self.capped = list(tokens), unit, capped
        self.unknown = len(self.tokens) + 1
        self._ids = {token: index for index, token in enumerate(self.tokens, start=END + 1)}
        self._spellings = ["", *self.tokens, "<unk>" if unit == "word" else "\ufffd"]

    @classmethod
    def of(cls, counts: Counter[str], unit: Unit, *, limit: int) -> Self:
        """The `limit` commonest tokens."""
        return cls([token for token, _ in counts.most_common(limit)], unit, capped=len(counts) > limit)

    @property
    def inputs(self) -> int:
        """How many ids a model reads."""
        return self.unknown + 1

    @property
    def outputs(self) -> int:
        """How many ids a generator chooses from."""
        return self.unknown + self.capped

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token, self.unknown) for token in tokens]

    def decode(self, tokens: Tensor) -> list[str]:
        """The text of each sequence of `[T, N]`."""
        join = (" " if self.unit == "word" else "").join
        rows = zip(tokens.T.tolist(), lengths_of(tokens).tolist(), strict=True)
        return [join([self._spellings[token] for token in row[:length]]) for row, length in rows]
