"""The words of a text as numbers. They tell what a sentence's embedding blurs, such as how a question begins."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

WORD = re.compile(r"\w+|[^\w\s]")
FIRST_WORDS = 64


def phrases(text: str) -> list[int]:
    """Hashes of the distinct words and pairs of words with which `text` begins."""
    words = WORD.findall(text.casefold())[:FIRST_WORDS]
    found = dict.fromkeys([*words, *map(" ".join, pairwise(["", *words, ""]))])
    return [zlib.crc32(phrase.encode(errors="replace")) for phrase in found]


def common_phrases(texts: Sequence[str], most: int) -> Tensor:
    """The sorted hashes [V] of the `most` commonest phrases, out of those that two texts have."""
    counts = Counter(phrase for text in dict.fromkeys(texts) for phrase in phrases(text))
    return torch.tensor(sorted(phrase for phrase, count in counts.most_common(most) if count > 1), dtype=torch.long)


def look_up(vocabulary: Tensor, texts: Sequence[str]) -> Tensor:
    """The positions [B, L] of each text's phrases in `vocabulary` [V]. V stands for padding and for unknown ones."""
    hashes = pad_sequence([torch.tensor(phrases(text)) for text in texts], batch_first=True, padding_value=-1)
    places = torch.searchsorted(vocabulary, hashes)
    return places.where(vocabulary[places.clamp(max=len(vocabulary) - 1)] == hashes, len(vocabulary))
