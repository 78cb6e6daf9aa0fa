"""A user's lines, as a vocabulary and the sequences to train on."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike

import numpy as np

from upswing.base.errors import DataError
from upswing.base.guards import Alerts
from upswing.base.reading import read_text
from upswing.text.files import MAX_BYTES, read_column
from upswing.text.options import SeqGAN
from upswing.text.sequences import Sequences
from upswing.text.vocabulary import Vocabulary, split

Lines = str | PathLike[str] | Iterable[str]
TEXT_COLUMNS = ("text", "sentence", "caption", "smiles", "line")
# Held-out NLL is measured every epoch, and more lines than this add time but no precision.
MAX_HELD_OUT = 2_000


def read_lines(source: Lines, *, encoding: str | None = None, column: str | None = None) -> dict[int, str]:
    """The lines of a file or an iterable, or the cells of a table's `column`, that are not blank, by their number."""
    if isinstance(source, str | PathLike):
        text = read_text(source, max_bytes=MAX_BYTES, encoding=encoding)
        if table := read_column(text, str(source), column, TEXT_COLUMNS):
            rows, column = table
            entries = ["" if row.is_blank(column) else row.text(column) for row in rows]
        else:
            entries = text.splitlines()
    elif isinstance(source, Iterable):
        entries = list(source)
    else:
        raise DataError(f"The text must be a path or a list of strings, not {type(source).__name__}.")
    lines = {}
    for number, line in enumerate(entries, start=1):
        if not isinstance(line, str):
            raise DataError(f"Line {number:,} is {line!r:.60}, not a string. Give one string per sequence.")
        if words := split(line, "word"):
            lines[number] = " ".join(words)
    if not lines:
        raise DataError(f"There is nothing but white space in {_name(source)}.")
    return lines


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
        return longest if lengths.min() == longest else 1, longest

    @property
    def digest(self) -> str:
        """Tells whether a file gives the corpus that a run was made with."""
        words = "\n".join(self.vocabulary.tokens).encode(errors="replace")
        return hashlib.sha256(words + self.train.ids.tobytes()).hexdigest()[:16]


def read_corpus(
    source: Lines, config: SeqGAN, *, seed: int, alerts: Alerts, encoding: str | None = None, column: str | None = None
) -> Corpus:
    """Tokenise `source` and set its held-out lines aside. Whatever is left out is reported to `alerts`."""
    name, lines = _name(source), read_lines(source, encoding=encoding, column=column)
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


def _name(source: Lines) -> str:
    return str(source) if isinstance(source, str | PathLike) else "the text"
