"""The policy that picks examples one after another, on frozen embeddings."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from upswing.prompts.words import look_up

WORD_SCALE = 0.3  # Phrases could learn the training questions by heart, so they learn slowly.
NOISE, DROPPED_PHRASES = 0.06, 0.3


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
        size = 0 if vocabulary is None else len(vocabulary)
        self.register_buffer("vocabulary", vocabulary if size else None)
        self.words = nn.Parameter(torch.zeros(size + 1, rank)) if size else None

    def phrases(self, texts: Sequence[str]) -> Tensor:
        """What the other methods take as `phrases` [B, L] for these questions."""
        return torch.zeros(len(texts), 0) if self.vocabulary is None else look_up(self.vocabulary, texts)

    def blurred(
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
        heat: Tensor | float = 1.0,
        keys: Tensor | None = None,
    ) -> Tensor:
        """Positions [B, K], sampled at `heat` [B, 1] times the temperature, or greedy without a generator."""
        picks: list[Tensor] = []
        for logits in self._logits(questions, phrases, self.keys() if keys is None else keys, offered, picks):
            if generator is None:
                picks.append(logits.argmax(1, keepdim=True))
            else:
                picks.append(torch.multinomial((logits / heat).softmax(1), 1, generator=generator))
        return torch.cat(picks, dim=1)

    def _logits(
        self, questions: Tensor, phrases: Tensor | None, keys: Tensor, offered: Tensor, picks: list[Tensor]
    ) -> Iterator[Tensor]:
        """Each pick's logits [B, N] in turn. By then `picks` must hold those before it, each [B, 1]."""
        similarity, worded = questions @ self.candidates.T, self._worded(phrases)
        for k in range(self.shots):
            wanted = questions @ self.query[k] + worded
            if k:
                offered = offered.scatter(1, picks[k - 1], False)
                wanted = wanted + self.candidates[torch.cat(picks[:k], dim=1)].sum(1) @ self.earlier
            score = (1 + self.gain[k]) * similarity + wanted @ keys.T + self.bias[k]
            yield (score / self.temperature).masked_fill(~offered, -torch.inf)

    def _worded(self, phrases: Tensor | None) -> Tensor | float:
        if self.words is None or phrases is None:
            return 0.0
        known = phrases < len(self.words) - 1
        counts = known.sum(1)
        summed = embedding_bag(phrases[known], self.words, counts.cumsum(0) - counts, mode="sum")
        return summed * (WORD_SCALE / counts.clamp(min=1).sqrt()[:, None])


def entropy(log_probs: Tensor) -> Tensor:
    """The summed entropy [B] of the picks' distributions [B, K, N]."""
    return -(log_probs.exp() * log_probs.nan_to_num(neginf=0.0)).sum((1, 2))
