"""The five ways to choose examples that a run compares."""

import zlib
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from upswing.prompts.data.pool import Splits
from upswing.prompts.learning.policy import SelectionPolicy

BATCH = 512
Method = Literal["zero-shot", "random", "fixed", "nearest", "learnt"]
TITLES: dict[Method, str] = {
    "zero-shot": "zero-shot",
    "random": "random",
    "fixed": "best fixed set",
    "nearest": "nearest neighbour",
    "learnt": "learnt",
}

SIMPLEST_FIRST: tuple[Method, ...] = ("zero-shot", "fixed", "random", "nearest", "learnt")


def compared_methods(zero_shot: bool) -> list[Method]:
    return [method for method in TITLES if zero_shot or method != "zero-shot"]


class Methods:
    """Each gives a question the same examples every time. `policy` must have finished learning."""

    def __init__(self, policy: SelectionPolicy, fixed: Sequence[int], seed: int) -> None:
        self.policy, self.fixed, self._seed = policy, tuple(fixed), seed
        self._keys = policy.keys().detach()

    def refreshed(self) -> "Methods":
        """For a policy that has gained candidates."""
        return Methods(self.policy, self.fixed, self._seed)

    def picks(self, method: Method, texts: Sequence[str], vectors: Tensor, offered: Tensor) -> list[tuple[int, ...]]:
        """Positions in the pool for questions with embeddings [B, D], out of those `offered` [B, N]."""
        shots, size = self.policy.shots, offered.shape[1]
        if method == "zero-shot":
            return [()] * len(texts)
        if method == "learnt":
            picks = self.policy.draw(vectors, offered, phrases=self.policy.phrases(texts), keys=self._keys)
            return list(map(tuple, picks.tolist()))
        if method == "fixed":
            return fixed_picks(self.fixed, offered, shots)
        if method == "nearest":
            return _top(vectors @ self.policy.candidates.T, offered, shots)
        seeds = ([self._seed, zlib.crc32(text.encode(errors="replace"))] for text in texts)
        scores = np.stack([np.random.default_rng(seed).random(size) for seed in seeds])
        return _top(torch.from_numpy(scores), offered, shots)


def picks_for(splits: Splits, methods: Methods, method: Method, numbers: Sequence[int]) -> list[tuple[int, ...]]:
    """What `method` picks for the questions with these numbers."""
    picks = []
    for start in range(0, len(numbers), BATCH):
        batch = list(numbers[start : start + BATCH])
        texts = [splits.questions[number].text for number in batch]
        picks += methods.picks(method, texts, splits.question_vectors[batch], splits.offered(batch))
    return picks


def fixed_picks(fixed: Sequence[int], offered: Tensor, shots: int) -> list[tuple[int, ...]]:
    """The set `fixed` for each row of `offered` [B, N]. Early examples replace any not offered."""
    scores = torch.zeros(offered.shape[1])
    scores[list(fixed)] = torch.arange(len(fixed), 0, -1.0)
    return _top(scores.expand(offered.shape), offered, shots)


def _top(scores: Tensor, offered: Tensor, shots: int) -> list[tuple[int, ...]]:
    # Unlike topk, argmax gives a tie to the earlier example, as the policy does.
    scores, picks = scores.masked_fill(~offered, -torch.inf), []
    for _ in range(shots):
        picks.append(scores.argmax(1, keepdim=True))
        scores.scatter_(1, picks[-1], -torch.inf)
    return list(map(tuple, torch.cat(picks, dim=1).tolist()))
