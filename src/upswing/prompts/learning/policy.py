"""The policy that picks examples one after another, from a question's frozen embedding and its words.

The words tell what an embedding blurs, such as how a question begins.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torch.nn.utils.rnn import pad_sequence

from upswing.prompts.settings import Settings

WORD_SCALE = 0.3  # Phrases could learn the training questions by heart, so they learn slowly.
NOISE, DROPPED_PHRASES = 0.06, 0.3
WORD = re.compile(r"\w+|[^\w\s]")
FIRST_WORDS = 64


class SelectionPolicy(nn.Module):
    """For question q, candidate c and pick k, after picks whose embeddings sum to e:

        score = (1 + gain[k]) q.c + (q query[k] + w words + e earlier).(c key) + bias[k, c]

    w marks the question's phrases. `key`, `gain` and `bias` start at zero, where the policy is nearest neighbour.
    The bias alone can hold a fixed set. Each pick is a softmax of score / temperature over the candidates left.
    """

    candidates: Tensor
    vocabulary: Tensor | None

    def __init__(
        self,
        candidates: Tensor,
        *,
        shots: int,
        rank: int,
        temperature: float,
        generator: torch.Generator,
        vocabulary: Tensor | None = None,
    ) -> None:
        """`candidates` are the pool's unit embeddings [N, D], and `vocabulary` the hashes of the phrases to read."""
        super().__init__()
        size, width = candidates.shape
        self.shots, self.temperature = shots, temperature
        self.register_buffer("candidates", candidates, persistent=False)
        query, earlier = torch.randn(2, width, rank, generator=generator) / rank**0.5
        self.query = nn.Parameter(query.repeat(shots, 1, 1))
        self.earlier = nn.Parameter(earlier.clone())
        self.key = nn.Parameter(torch.zeros(width, rank))
        self.gain = nn.Parameter(torch.zeros(shots))
        self.bias = nn.Parameter(torch.zeros(shots, size))
        self.value_weight = nn.Parameter(torch.zeros(width))
        self.value_bias = nn.Parameter(torch.zeros(()))
        known = 0 if vocabulary is None else len(vocabulary)
        self.register_buffer("vocabulary", vocabulary if known else None)
        self.words = nn.Parameter(torch.zeros(known + 1, rank)) if known else None

    def phrases(self, texts: Sequence[str]) -> Tensor:
        """What the other methods take as `phrases` [B, L] for these questions."""
        return torch.zeros(len(texts), 0) if self.vocabulary is None else phrase_indices(self.vocabulary, texts)

    def perturbed(
        self, questions: Tensor, phrases: Tensor, spread: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Questions like these: with noise on embeddings [B, D] of this `spread`, and without some of their phrases."""
        questions = questions + NOISE * spread * torch.randn(questions.shape, generator=generator)
        if self.vocabulary is not None:
            dropped = torch.rand(phrases.shape, generator=generator) < DROPPED_PHRASES
            phrases = phrases.masked_fill(dropped, len(self.vocabulary))
        return questions, phrases

    def add(self, candidates: Tensor, bias: Tensor) -> None:
        """Append candidates [M, D] with their `bias` [K, M]."""
        self.candidates = torch.cat([self.candidates, candidates])
        self.bias = nn.Parameter(torch.cat([self.bias.detach(), bias], dim=1))

    def value(self, questions: Tensor) -> Tensor:
        """The expected standardised reward [B] of questions [B, D]."""
        return questions @ self.value_weight + self.value_bias

    def keys(self) -> Tensor:
        """The candidates' learnt keys [N, rank]."""
        return self.candidates @ self.key

    def forward(
        self, questions: Tensor, offered: Tensor, positions: Tensor, phrases: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The log-probability [B] of ordered draws `positions` [B, K], and their picks' summed entropy [B].

        `questions` [B, D] are embeddings, and `offered` [B, N] masks the candidates that each may be shown.
        """
        log_probs = self.log_probs(questions, offered, positions, phrases)
        return log_probs.gather(2, positions[..., None]).sum((1, 2)), entropy(log_probs)

    def log_probs(self, questions: Tensor, offered: Tensor, positions: Tensor, phrases: Tensor | None) -> Tensor:
        """Each pick's distribution [B, K, N], given the picks before it in `positions` [B, K]."""
        picks = list(positions.split(1, dim=1))
        return torch.stack(list(self._logits(questions, phrases, self.keys(), offered, picks)), dim=1).log_softmax(2)

    @torch.no_grad()
    def draw(
        self,
        questions: Tensor,
        offered: Tensor,
        generator: torch.Generator | None = None,
        *,
        phrases: Tensor | None = None,
        temperature_scale: Tensor | float = 1.0,
        keys: Tensor | None = None,
    ) -> Tensor:
        """Positions [B, K], drawn at `temperature_scale` [B, 1] times the temperature; greedy with no generator."""
        picks: list[Tensor] = []
        for logits in self._logits(questions, phrases, self.keys() if keys is None else keys, offered, picks):
            if generator is None:
                picks.append(logits.argmax(1, keepdim=True))
            else:
                picks.append(torch.multinomial((logits / temperature_scale).softmax(1), 1, generator=generator))
        return torch.cat(picks, dim=1)

    def _logits(
        self, questions: Tensor, phrases: Tensor | None, keys: Tensor, offered: Tensor, picks: list[Tensor]
    ) -> Iterator[Tensor]:
        """Each pick's logits [B, N] in turn. By then `picks` must hold those before it, each [B, 1]."""
        similarity, phrase_query = questions @ self.candidates.T, self._phrase_query(phrases)
        for k in range(self.shots):
            wanted = questions @ self.query[k] + phrase_query
            if k:
                offered = offered.scatter(1, picks[k - 1], False)
                wanted = wanted + self.candidates[torch.cat(picks[:k], dim=1)].sum(1) @ self.earlier
            score = (1 + self.gain[k]) * similarity + wanted @ keys.T + self.bias[k]
            yield (score / self.temperature).masked_fill(~offered, -torch.inf)

    def _phrase_query(self, phrases: Tensor | None) -> Tensor | float:
        if self.words is None or phrases is None:
            return 0.0
        known = phrases < len(self.words) - 1
        counts = known.sum(1)
        summed = embedding_bag(phrases[known], self.words, counts.cumsum(0) - counts, mode="sum")
        return summed * (WORD_SCALE / counts.clamp(min=1).sqrt()[:, None])


def untrained_policy(
    settings: Settings, candidates: Tensor, vocabulary: Tensor | None, generator: torch.Generator
) -> SelectionPolicy:
    """A policy of the run's shape."""
    return SelectionPolicy(
        candidates,
        shots=settings.shots,
        rank=settings.learning.rank,
        temperature=settings.learning.temperature,
        generator=generator,
        vocabulary=vocabulary,
    )


def entropy(log_probs: Tensor) -> Tensor:
    """The summed entropy [B] of the picks' distributions [B, K, N]."""
    return -(log_probs.exp() * log_probs.nan_to_num(neginf=0.0)).sum((1, 2))


def phrase_hashes(text: str) -> list[int]:
    """Hashes of the distinct words and pairs of words with which `text` begins."""
    words = WORD.findall(text.casefold())[:FIRST_WORDS]
    found = dict.fromkeys([*words, *map(" ".join, pairwise(["", *words, ""]))])
    return [zlib.crc32(phrase.encode(errors="replace")) for phrase in found]


def common_phrases(texts: Sequence[str], most: int) -> Tensor:
    """The sorted hashes [V] of the `most` commonest phrases, out of those that two texts have."""
    counts = Counter(phrase for text in dict.fromkeys(texts) for phrase in phrase_hashes(text))
    return torch.tensor(sorted(phrase for phrase, count in counts.most_common(most) if count > 1), dtype=torch.long)


def phrase_indices(vocabulary: Tensor, texts: Sequence[str]) -> Tensor:
    """The positions [B, L] of each text's phrases in `vocabulary` [V]. V stands for padding and for unknown ones."""
    hashes = pad_sequence([torch.tensor(phrase_hashes(text)) for text in texts], batch_first=True, padding_value=-1)
    places = torch.searchsorted(vocabulary, hashes)
    return places.where(vocabulary[places.clamp(max=len(vocabulary) - 1)] == hashes, len(vocabulary))
