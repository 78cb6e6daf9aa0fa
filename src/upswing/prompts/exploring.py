"""Chooses the calls of a round: the policy's own draws, and other sets to try beside them."""

import math
from collections import Counter
from itertools import filterfalse

import torch
from torch import Tensor

from upswing.prompts.calls import Call, CallLog
from upswing.prompts.imagination import Imagination
from upswing.prompts.options import Learning
from upswing.prompts.policy import SelectionPolicy
from upswing.prompts.splits import Splits

# How often a retry is drawn before it is given up for not being new.
REDRAWS = 16
# The share of repeats that get a retry though their question is well served: the best may be yet unseen.
CURIOSITY = 0.05
# A rival is drawn at one of these times the temperature. The last is as good as random.
RIVAL_HEATS = torch.tensor([1.0, 3.0, 3.0, 1e4])


class Explorer:
    """`phrases` [Q, L] are the training questions'. `visits` [Q] counts each one's draws."""

    def __init__(
        self,
        splits: Splits,
        calls: CallLog,
        learning: Learning,
        policy: SelectionPolicy,
        phrases: Tensor,
        imagination: Imagination | None,
        generator: torch.Generator,
    ) -> None:
        self._splits, self._calls, self._learning, self._generator = splits, calls, learning, generator
        self._policy, self._phrases, self._imagination = policy, phrases, imagination
        self.visits = torch.zeros(splits.sizes["train"], dtype=torch.long)

    def episodes(self, allowance: int) -> tuple[list[Call], list[Call]]:
        """Draws for the least visited questions, and AWR's other tries, until `allowance` new calls are spent."""
        learning, known = self._learning, self._calls.known
        order = (self.visits + torch.rand(len(self.visits), generator=self._generator, dtype=torch.float64)).argsort()
        numbers = order[torch.arange(learning.episodes) % len(order)].tolist()
        calls = self._draw(numbers)
        untried = self._rivals(calls) if self._imagination else {}
        if learning.algo == "awr":
            untried |= self._retries([call for call in calls if call not in untried])
        drawn, others, new = [], [], set[Call]()
        for call in calls:
            other = untried.pop(call, None)
            wanted = [each for each in (call, other) if each and each not in known and each not in new]
            if wanted and len(new) == allowance:
                break
            new.update(wanted[: allowance - len(new)])
            drawn.append(call)
            others += [other] if other in new else []
        self.visits += torch.bincount(torch.tensor(numbers[: len(drawn)], dtype=torch.long), minlength=len(order))
        return drawn, others

    def _rivals(self, calls: list[Call]) -> dict[Call, Call]:
        """A second set for each draw's question. The pair tells the examples' worth from the question's difficulty."""
        numbers = [number for number, _ in calls]
        if self._imagination and self._imagination.is_ready:
            heat = RIVAL_HEATS[torch.randint(len(RIVAL_HEATS), (len(calls),), generator=self._generator)]
            rivals = _paired(numbers, self._imagination.propose(torch.tensor(numbers), heat))
        else:
            rivals = self._draw(numbers, heat=RIVAL_HEATS[-1])
        pairs = zip(calls, rivals, strict=True)
        return {call: rival for call, rival in pairs if rival != call and rival not in self._calls.known}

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
        curious = (torch.rand(len(repeats), generator=self._generator) < CURIOSITY).tolist()
        stuck = [call for call, anyway in zip(repeats, curious, strict=True) if anyway or call[0] not in served]
        untried: dict[Call, Call] = {}
        for redraw in range(REDRAWS):
            if stuck := [call for call in stuck if call not in untried]:
                numbers = [number for number, _ in stuck]
                doublings = torch.tensor([[(tries[number] - 1 + redraw) / 2] for number in numbers])
                redrawn = self._draw(numbers, heat=2 ** doublings.clamp(max=10))
                untried |= {call: new for call, new in zip(stuck, redrawn, strict=True) if new not in known}
        return untried

    def _draw(self, numbers: list[int], heat: Tensor | float = 1.0) -> list[Call]:
        questions, offered = self._splits.question_vectors[numbers], self._splits.offered(numbers)
        picks = self._policy.draw(questions, offered, self._generator, phrases=self._phrases[numbers], heat=heat)
        return _paired(numbers, picks)


def _paired(numbers: list[int], picks: Tensor) -> list[Call]:
    return list(zip(numbers, map(tuple, picks.tolist()), strict=True))
