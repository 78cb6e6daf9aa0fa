"""Episodes that cost no call: AWR's target policy, worked out from predicted rewards."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from upswing.prompts.predictor import RewardPredictor
from upswing.prompts.splits import Splits

# The predictor is fitted again whenever the calls have grown by the first factor, and at the end by the second.
GROWTH, LAST_GROWTH = 1.6, 1.05
SOFTNESS = 0.3  # AWR's temperature, in standard deviations of a question's predicted gains.


class Imagined(NamedTuple):
    """Episodes of the questions `numbers` [B] with the picks `positions` [B, K].

    `weights` [B, K, N] is what each example's log-probability counts for as each pick, given the other picks.
    """

    numbers: Tensor
    positions: Tensor
    weights: Tensor


class Imagination:
    """It has no episodes and no proposals until it `is_ready`."""

    def __init__(self, splits: Splits, shots: int, generator: torch.Generator) -> None:
        self._splits, self._generator = splits, generator
        self._predictor = RewardPredictor(splits, shots)
        self._evidence: tuple[Tensor, Tensor] | None = None

    @property
    def is_ready(self) -> bool:
        return self._evidence is not None

    def state(self) -> dict[str, Any]:
        return {"predictor": self._predictor.state(), "evidence": self._evidence}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._predictor.load_state(state["predictor"])
        if state["evidence"]:
            self._predict(*state["evidence"])

    def observe(self, calls: Tensor, results: Tensor, *, last: bool) -> None:
        """Take in all `calls` [C, 1 + K] so far, and their `results` [C]. With `last`, no more will come."""
        fitted = len(self._evidence[0]) if self._evidence else 0
        if len(calls) > fitted * (LAST_GROWTH if last else GROWTH) and results.min() < results.max():
            self._predictor.tune(calls, results)
            self._predict(calls, results)

    def episodes(self, count: int) -> Imagined:
        rows = torch.randint(len(self._numbers), (count,), generator=self._generator)
        logits = self._logits[rows]
        positions = self._sample(logits)
        taken = torch.zeros_like(logits, dtype=torch.bool).scatter_(2, positions[..., None], True)
        weights = logits.masked_fill(taken.any(1, keepdim=True) & ~taken, -torch.inf).softmax(2)
        return Imagined(self._numbers[rows], positions, weights * self._stakes[rows, :, None])

    def propose(self, numbers: Tensor, heat: Tensor) -> Tensor:
        """Promising picks [B, K] for these questions, at `heat` [B] times the temperature."""
        rows = torch.searchsorted(self._numbers, numbers).clamp(max=len(self._numbers) - 1)
        logits = self._logits[rows].nan_to_num(neginf=0.0) * (self._numbers[rows] == numbers)[:, None, None]
        offered = self._splits.offered(numbers.tolist())[:, None]
        return self._sample((logits / heat[:, None, None]).masked_fill(~offered, -torch.inf))

    def _predict(self, calls: Tensor, results: Tensor) -> None:
        self._numbers, gains = self._predictor.gains(calls, results)
        offered = self._splits.offered(self._numbers.tolist())[:, None]
        size = offered.sum(2, keepdim=True)
        advantage = (gains - (gains * offered).sum(2, keepdim=True) / size) * offered
        spread = (advantage.square().sum(2, keepdim=True) / size).sqrt().clamp(min=1e-9)
        self._logits = (advantage / (SOFTNESS * spread)).masked_fill(~offered, -torch.inf)
        # A question counts for as much as the choice of its examples matters.
        stakes = advantage.amax(2)
        self._stakes = stakes / stakes.sum(1).mean().clamp(min=1e-9)
        self._order = self._stakes.sum(0).argsort(descending=True, stable=True).tolist()
        self._evidence = calls, results

    def _sample(self, logits: Tensor) -> Tensor:
        """Distinct picks [B, K] from `logits` [B, K, N]. The pick that matters most has the first choice."""
        positions = torch.zeros(logits.shape[:2], dtype=torch.long)
        noisy = logits - torch.empty_like(logits).exponential_(generator=self._generator).clamp_(min=1e-30).log_()
        for k in self._order:
            positions[:, k] = noisy[:, k].argmax(1)
            noisy.scatter_(2, positions[:, k, None, None].expand(-1, logits.shape[1], 1), -torch.inf)
        return positions
