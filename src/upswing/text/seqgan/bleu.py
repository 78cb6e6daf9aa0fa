"""Sentence BLEU against one large set of references, as the text GAN literature uses it.

The scores equal NLTK's `sentence_bleu` with equal weights and smoothing method 1, averaged over the samples.
NLTK recounts every reference for every sample; here each n-gram is counted once.
"""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from upswing.base.errors import ConfigError
from upswing.base.settings import checked

Sentences = Sequence[Sequence[Hashable]]
Counts = NDArray[np.int64]
NO_MATCH = 0.1  # Method 1 counts this much in place of zero matches.


def bleu(samples: Sentences, references: Sentences, *, max_order: int = 5) -> dict[int, float]:
    """Mean BLEU-n of the tokenised `samples` against all `references`, for n from 1 to `max_order`."""
    _require("samples", samples, 1)
    _require("references", references, 1)
    matches = []
    for gram, sentence, count in _count_grams([*samples, *references], max_order):
        sampled = sentence < len(samples)
        most = _largest(gram, np.where(sampled, 0, count))
        matches.append(np.bincount(sentence[sampled], np.minimum(count, most)[sampled], len(samples)))
    lengths, available = _lengths(samples), np.unique(_lengths(references))
    closest = {length: _closest(length, available) for length in np.unique(lengths)}
    return _scores(np.array(matches), lengths, np.array([closest[length] for length in lengths]))


def self_bleu(samples: Sentences, *, max_order: int = 5) -> dict[int, float]:
    """Mean BLEU-n of each sample against all the others. Higher means less diverse."""
    _require("samples", samples, 2)
    matches = []
    for gram, sentence, count in _count_grams(samples, max_order):
        # The others clip a count only in the one sentence that has more of the n-gram than any of them.
        top = count == _largest(gram, count)
        alone = top & (np.bincount(gram, top)[gram] == 1)
        clipped = np.where(alone, _largest(gram, np.where(top, 0, count)), count)
        matches.append(np.bincount(sentence, clipped, len(samples)))
    lengths = _lengths(samples)
    available, times = np.unique(lengths, return_counts=True)
    closest = {own: _closest(own, available[(available != own) | (times > 1)]) for own in available}
    return _scores(np.array(matches), lengths, np.array([closest[length] for length in lengths]))


def _count_grams(sentences: Sentences, max_order: int) -> Iterator[tuple[Counts, Counts, Counts]]:
    """For each order, one entry per n-gram and sentence that has it: its id, the sentence and the count."""
    ids: dict[Hashable, int] = {}
    token = np.array([ids.setdefault(word, len(ids)) for words in sentences for word in words], np.int64)
    lengths = _lengths(sentences)
    sentence = np.repeat(np.arange(len(sentences)), lengths)
    end = np.cumsum(lengths)[sentence]
    start, gram = np.arange(len(token)), np.zeros_like(token)
    for last in range(checked("max_order", max_order, int, at_least=1)):
        fits = start + last < end[start]
        start = start[fits]
        # An n-gram is an (n-1)-gram and a token. Renumbering the pairs keeps the ids small at any order.
        gram = np.unique(gram[fits] * len(ids) + token[start + last], return_inverse=True)[1]
        pair, count = np.unique(gram * len(sentences) + sentence[start], return_counts=True)
        yield pair // len(sentences), pair % len(sentences), count


def _largest(gram: Counts, count: Counts) -> Counts:
    """For each entry, the largest count among the entries of its n-gram."""
    largest = np.zeros(len(gram), np.int64)
    np.maximum.at(largest, gram, count)
    return largest[gram]


def _scores(matches: NDArray[np.float64], lengths: Counts, closest: Counts) -> dict[int, float]:
    """From the clipped matches `[order, sample]`, and each sample's own and closest reference length."""
    order = np.arange(1, len(matches) + 1)[:, None]
    precision = np.maximum(matches, NO_MATCH) / np.maximum(lengths - order + 1, 1)
    brevity = np.minimum(1 - closest / np.maximum(lengths, 1), 0)
    scores = np.exp(brevity + np.cumsum(np.log(precision), axis=0) / order) * (matches[0] > 0)
    return dict(enumerate(scores.mean(axis=1).tolist(), start=1))


def _closest(length: int, ascending: Counts) -> int:
    """The nearest length, and the shorter of two that are equally near."""
    return int(ascending[np.abs(ascending - length).argmin()])


def _lengths(sentences: Sentences) -> Counts:
    return np.fromiter(map(len, sentences), np.int64, len(sentences))


def _require(name: str, sentences: Sentences, least: int) -> None:
    if len(sentences) < least:
        raise ConfigError(f"BLEU needs {least} or more {name}, not {len(sentences)}.")
    if any(isinstance(sentence, str) for sentence in sentences):
        raise ConfigError(f"BLEU's {name} are lists of tokens, not strings. Split them, as in line.split().")
