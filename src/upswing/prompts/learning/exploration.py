"""Chooses the calls of a round: the policy's own draws, and other sets to try beside them."""

import math
from collections import Counter
from itertools import filterfalse

import torch
from torch import Tensor

from upswing.prompts.data.pool import Splits
from upswing.prompts.learning.model_based import ModelBasedTargets
from upswing.prompts.learning.policy import SelectionPolicy
from upswing.prompts.options import Learning
from upswing.prompts.rewards.calls import Call, CallLog

# How often a retry is drawn before it is given up for not being new.
REDRAWS = 16
# The share of repeats that get a retry though their question is well served: the best may be yet unseen.
RETRY_SHARE = 0.05
# An alternative is drawn at one of these times the temperature. The last is as good as random.
ALTERNATIVE_SCALES = torch.tensor([1.0, 3.0, 3.0, 1e4])


class Explorer:
    """`phrases` [Q, L] are the training questions'. `visits` [Q] counts each one's draws."""

    def __init__(
        self,
        splits: Splits,
        calls: CallLog,
        learning: Learning,
        policy: SelectionPolicy,
        phrases: Tensor,
        model_based: ModelBasedTargets | None,
        generator: torch.Generator,
    ) -> None:
        self._splits, self._calls, self._learning, self._generator = splits, calls, learning, generator
        self._policy, self._phrases, self._model_based = policy, phrases, model_based
        self.visits = torch.zeros(splits.sizes["train"], dtype=torch.long)

    def episodes(self, budget: int) -> tuple[list[Call], list[Call]]:
        """Draws for the least visited questions, and AWR's other tries, until `budget` new calls are spent."""
        learning, known = self._learning, self._calls.known
        order = (self.visits + torch.rand(len(self.visits), generator=self._generator, dtype=torch.float64)).argsort()
        numbers = order[torch.arange(learning.episodes) % len(order)].tolist()
        calls = self._draw(numbers)
        untried = self._alternatives(calls) if self._model_based else {}
        if learning.algo == "awr":
            untried |= self._retries([call for call in calls if call not in untried])
        drawn, others, new = [], [], set[Call]()
        for call in calls:
            other = untried.pop(call, None)
            wanted = [each for each in (call, other) if each and each not in known and each not in new]
            if wanted and len(new) == budget:
                break
            new.update(wanted[: budget - len(new)])
            drawn.append(call)
            if other in new:
                others.append(other)
        self.visits += torch.bincount(torch.tensor(numbers[: len(drawn)], dtype=torch.long), minlength=len(order))
        return drawn, others

    def _alternatives(self, calls: list[Call]) -> dict[Call, Call]:
        """A second set for each draw's question. The pair tells the examples' worth from the question's difficulty."""
        numbers = [number for number, _ in calls]
        if self._model_based and self._model_based.is_ready:
            drawn = torch.randint(len(ALTERNATIVE_SCALES), (len(calls),), generator=self._generator)
            others = _paired(numbers, self._model_based.propose(torch.tensor(numbers), ALTERNATIVE_SCALES[drawn]))
        else:
            others = self._draw(numbers, temperature_scale=ALTERNATIVE_SCALES[-1])
        pairs = zip(calls, others, strict=True)
        return {call: other for call, other in pairs if other != call and other not in self._calls.known}

    def _retries(self, calls: list[Call]) -> dict[Call, Call]:
        """An untried draw for each repeat whose question has not yet had the best reward seen anywhere.

        A low temperature keeps the policy near its favourite, so it would never find a useful example that is
        far from the question. AWR learns from any behaviour, so a retry's temperature doubles with every two
        tries.
        """
        known = self._calls.known
        top = max(filterfalse(math.isnan, known.values())) if self._calls.varied() else None
        served = {number for (number, _), reward in known.items() if reward == top}
        tries = Counter(number for number, _ in known)
        repeats = [call for call in dict.fromkeys(calls) if call in known]
        retried_anyway = (torch.rand(len(repeats), generator=self._generator) < RETRY_SHARE).tolist()
        stuck = [call for call, anyway in zip(repeats, retried_anyway, strict=True) if anyway or call[0] not in served]
        untried: dict[Call, Call] = {}
        for redraw in range(REDRAWS):
            stuck = [call for call in stuck if call not in untried]
            if not stuck:
                break
            numbers = [number for number, _ in stuck]
            doublings = torch.tensor([[(tries[number] - 1 + redraw) / 2] for number in numbers])
            redrawn = self._draw(numbers, temperature_scale=2 ** doublings.clamp(max=10))
            untried |= {call: new for call, new in zip(stuck, redrawn, strict=True) if new not in known}
        return untried

    def _draw(self, numbers: list[int], temperature_scale: Tensor | float = 1.0) -> list[Call]:
        questions, offered = self._splits.question_vectors[numbers], self._splits.offered(numbers)
        picks = self._policy.draw(
            questions, offered, self._generator, phrases=self._phrases[numbers], temperature_scale=temperature_scale
        )
        return _paired(numbers, picks)


def _paired(numbers: list[int], picks: Tensor) -> list[Call]:
    return list(zip(numbers, map(tuple, picks.tolist()), strict=True))
