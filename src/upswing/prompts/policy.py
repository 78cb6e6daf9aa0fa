"""The policy that picks examples one after another, on frozen embeddings."""

import torch
from torch import Tensor, nn


class SelectionPolicy(nn.Module):
    """For question q, candidate c and pick k, after picks whose embeddings sum to e:

        score = (1 + gain[k]) q.c + (q query[k] + e earlier).(c key) + bias[k, c]

    `key`, `gain` and `bias` start at zero, where the policy is nearest neighbour. The bias alone can hold a
    fixed set. Each pick is a softmax of score / temperature over the candidates that are left.
    """

    candidates: Tensor

    def __init__(
        self, candidates: Tensor, *, shots: int, rank: int, temperature: float, generator: torch.Generator
    ) -> None:
        """`candidates` are the pool's unit embeddings [N, D]."""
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

    def value(self, questions: Tensor) -> Tensor:
        """The expected standardised reward [B] of questions [B, D]."""
        return questions @ self.value_weight + self.value_bias

    def keys(self) -> Tensor:
        """The candidates' learnt keys [N, rank]."""
        return self.candidates @ self.key

    def forward(self, questions: Tensor, offered: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability [B] of ordered draws `positions` [B, K], and their picks' summed entropy [B].

        `questions` [B, D] are embeddings, and `offered` [B, N] masks the candidates that each may be shown.
        """
        similarity, keys = questions @ self.candidates.T, self.keys()
        log_prob = entropy = questions.new_zeros(len(questions))
        for k in range(self.shots):
            log_probs = self._logits(questions, similarity, keys, offered, positions[:, :k]).log_softmax(1)
            log_prob = log_prob + log_probs.gather(1, positions[:, k : k + 1])[:, 0]
            entropy = entropy - (log_probs.exp() * log_probs.nan_to_num(neginf=0.0)).sum(1)
        return log_prob, entropy

    @torch.no_grad()
    def draw(
        self,
        questions: Tensor,
        offered: Tensor,
        generator: torch.Generator | None = None,
        *,
        heat: Tensor | float = 1.0,
        keys: Tensor | None = None,
    ) -> Tensor:
        """Positions [B, K], sampled at `heat` [B, 1] times the temperature, or greedy without a generator."""
        similarity = questions @ self.candidates.T
        keys = self.keys() if keys is None else keys
        positions = torch.zeros(len(questions), 0, dtype=torch.long)
        for _ in range(self.shots):
            logits = self._logits(questions, similarity, keys, offered, positions)
            if generator is None:
                pick = logits.argmax(1, keepdim=True)
            else:
                pick = torch.multinomial((logits / heat).softmax(1), 1, generator=generator)
            positions = torch.cat([positions, pick], dim=1)
        return positions

    def _logits(self, questions: Tensor, similarity: Tensor, keys: Tensor, offered: Tensor, taken: Tensor) -> Tensor:
        """The next pick's logits [B, N] after the picks `taken` [B, k]."""
        k = taken.shape[1]
        wanted = questions @ self.query[k]
        if k:
            wanted = wanted + self.candidates[taken].sum(1) @ self.earlier
        score = (1 + self.gain[k]) * similarity + wanted @ keys.T + self.bias[k]
        return (score / self.temperature).masked_fill(~offered.scatter(1, taken, False), -torch.inf)
