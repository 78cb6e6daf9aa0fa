"""A user's lines, as a vocabulary and the sequences to train on.

Id 0 is the end token. It also pads a batch, which is time first, and the first token is predicted from it.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upswing.base.errors import DataError
from upswing.base.guards import Alerts
from upswing.text.files import Lines, name_of, read_lines, split_words
from upswing.text.seqgan.options import SeqGAN

Unit = Literal["word", "char"]
END = 0
# Held-out NLL is measured every epoch, and more lines than this add time but no precision.
MAX_HELD_OUT = 2_000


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


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    train: Sequences
    held_out: Sequences

    @property
    def length_range(self) -> tuple[int, int]:
        """The shortest and longest sequence that a generator may write. Lines of one length fix it."""
        lengths = np.concatenate([self.train.lengths, self.held_out.lengths])
        longest = int(lengths.max())
        shortest = longest if lengths.min() == longest else 1
        return shortest, longest

    @property
    def digest(self) -> str:
        """Tells whether a file gives the corpus that a run was made with."""
        words = "\n".join(self.vocabulary.tokens).encode(errors="replace")
        return hashlib.sha256(words + self.train.ids.tobytes()).hexdigest()[:16]


def read_corpus(
    source: Lines, config: SeqGAN, *, seed: int, alerts: Alerts, encoding: str | None = None, column: str | None = None
) -> Corpus:
    """Tokenise `source` and set its held-out lines aside. Whatever is left out is reported to `alerts`."""
    name, lines = name_of(source), read_lines(source, encoding=encoding, column=column)
    counts: Counter[str] = Counter()
    kept, too_long = [], []
    for number, line in lines.items():
        tokens = split(line, config.tokens)
        if len(tokens) > config.max_length:
            too_long.append(number)
        else:
            kept.append(line)
            counts.update(tokens)

    if too_long:
        message = (
            f"{len(too_long):,} of the {len(lines):,} lines of {name} have more than {config.max_length:,} "
            f"tokens, first line {too_long[0]:,}."
        )
        advice = "Raise max_length, or put one shorter sequence on each line."
        if not kept:
            raise DataError(f"{message} {advice}")
        alerts.warn("long-lines", f"{message} They are left out. {advice}")
    if config.tokens == "word" and counts.total() < 1.5 * len(kept) and len(counts) > 0.9 * len(kept):
        alerts.warn(
            "no-spaces",
            f"Most lines of {name} are a single word, so a generator can only copy them. For names, codes or "
            "a script without spaces, use character tokens: --tokens char.",
        )
    vocabulary = Vocabulary.of(counts, config.tokens, limit=config.max_vocabulary)
    if vocabulary.capped:
        share = 1 - sum(counts[token] for token in vocabulary.tokens) / counts.total()
        alerts.warn(
            "rare-tokens",
            f"{name} has {len(counts):,} different tokens. All but the commonest {config.max_vocabulary:,} "
            f"({share:.1%} of the text) become one unknown token. Raise max_vocabulary to keep them.",
        )

    order = np.random.default_rng(seed).permutation(len(kept))
    rows = [vocabulary.encode(split(kept[index], config.tokens)) for index in order]
    held_out = min(int(config.held_out * len(rows)), MAX_HELD_OUT)
    return Corpus(vocabulary, Sequences.of(rows[held_out:]), Sequences.of(rows[:held_out]))


def split(line: str, unit: Unit) -> list[str]:
    """The line's tokens. Among characters, any run of white space is one space."""
    words = split_words(line)
    return words if unit == "word" else list(" ".join(words))


def lengths_of(tokens: Tensor) -> Tensor:
    """How many tokens come before the first end token: `[T, N] -> [N]`."""
    return (tokens != END).cumprod(0).sum(0)


def resized(tokens: Tensor, steps: int) -> Tensor:
    """`[T, N]` cut or padded to `[steps, N]`."""
    return torch.nn.functional.pad(tokens, (0, 0, 0, steps - len(tokens)), value=END)


def after_start(tokens: Tensor) -> Tensor:
    """`[T, N] -> [T + 1, N]`: row t is the input from which token t is predicted."""
    return torch.nn.functional.pad(tokens, (0, 0, 1, 0), value=END)
