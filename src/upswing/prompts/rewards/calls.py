"""Every reward of a run. Each is asked for once, counted, and written down before it is used."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import RunError
from upswing.base.guards import Alerts
from upswing.prompts.data.examples import Example, excerpt
from upswing.prompts.data.pool import Splits
from upswing.prompts.rewards.costs import Journal, UsageMeter
from upswing.prompts.rewards.model_reward import ModelReward, Outcome, Reward, checked_score
from upswing.prompts.rewards.monitor import ReplyMonitor

Call = tuple[int, tuple[int, ...]]
"""A question's number, and the positions in the pool of the examples that it is shown."""
Request = tuple[int, tuple[int, ...], int]
"""A call, and the place of the instruction that it is made under."""

BATCH = 1024


class CallLog:
    """`known` holds the rewards that the run has used; NaN marks a prompt that got no answer.

    A call is made under each of the `instructions` that are still in the race, and its reward is their mean. `used`
    counts every one of those.

    `journal` is a file of all that were `paid` for. A resumed run retraces its steps from a checkpoint, and
    finds there the rewards of the calls that it had made since.
    """

    def __init__(
        self,
        splits: Splits,
        reward: Reward,
        alerts: Alerts,
        meter: UsageMeter,
        *,
        max_calls: int | None = None,
        journal: Path | None = None,
    ) -> None:
        self._splits, self._reward, self._max_calls, self._journal = splits, reward, max_calls, Journal(journal)
        self._monitor, self.meter = ReplyMonitor(alerts, meter), meter
        self.known: dict[Call, float] = {}
        self.paid: dict[Request, Outcome] = {}
        self.model_reward = reward if isinstance(reward, ModelReward) else None
        self.instructions = list(range(len(self.model_reward.template.instructions) if self.model_reward else 1))
        self.used = 0
        self._journal.replay(self._restore)
        self._monitor.count_answered(len(self.paid))
        if isinstance(reward, ModelReward):
            reward.refresh()

    def rewards(self, calls: Sequence[Call], on_progress: Callable[[int], None] = lambda done: None) -> np.ndarray:
        """The reward of each call. Before each is paid for, `on_progress` is told how many are done, and may raise."""
        new = [call for call in dict.fromkeys(calls) if call not in self.known]
        unpaid = [(*call, i) for i in self.instructions for call in new if (*call, i) not in self.paid]
        if self._max_calls is not None and len(self.paid) + len(unpaid) > self._max_calls:
            raise RunError(f"Going on would pass the cap of {self._max_calls:,} calls. Resume with a higher max_calls.")
        self.pay(unpaid, lambda done: on_progress(len(calls) - len(unpaid) + done))
        self.known.update({call: _mean(self.by_instruction(call)) for call in new})
        self.used += len(new) * len(self.instructions)
        return np.array([self.known[call] for call in calls])

    def by_instruction(self, call: Call) -> list[float]:
        return [self.paid[*call, i].reward if (*call, i) in self.paid else math.nan for i in self.instructions]

    def narrow(self, instructions: list[int]) -> None:
        """Go on under only these of the instructions, as if there had been no others."""
        self.instructions = instructions
        self.known = {call: _mean(self.by_instruction(call)) for call in self.known}

    def pay(self, requests: list[Request], on_progress: Callable[[int], None]) -> None:
        """Ask for these rewards and write them down, in place of any that the requests had."""
        for start in range(0, len(requests), BATCH):
            batch = requests[start : start + BATCH]
            for place, outcome in self._ask(batch, on_progress, start):
                self.paid[batch[place]], (number, picks, instruction) = outcome, batch[place]
                rest = (
                    (outcome.grade, instruction) if instruction else () if outcome.grade is None else (outcome.grade,)
                )
                self._journal.append(number, picks, outcome.reward, *rest)

    def changed(self, most_new: int) -> list[Request]:
        """The paid requests that now get another reward, of those with a cached answer and `most_new` others."""
        assert self.model_reward is not None
        is_cached = {each: self.model_reward.reply(*self._trial(each), each[2]) is not None for each in self.paid}
        others = [each for each in self.paid if not is_cached[each]]
        asked = [each for each in self.paid if is_cached[each]] + others[:: len(others) // most_new + 1]
        again = self._ask(asked, lambda done: None, 0)
        return [asked[place] for place, now in again if not math.isclose(now.reward, self.paid[asked[place]].reward)]

    def copying_rewards(self, calls: Sequence[Call]) -> np.ndarray | None:
        """The scores of copying the examples' output, which takes no call. None where no scorer can tell."""
        with suppress(Exception):  # A user's scorer may read only what their model writes.
            if reward := self.model_reward:
                return np.array([reward.copying_score(*self._trial(call)) for call in calls])
        return None

    def varied(self) -> bool:
        """Whether any two known rewards differ."""
        return len({reward for reward in self.known.values() if not math.isnan(reward)}) > 1

    def observations(self) -> tuple[Tensor, Tensor]:
        """Answered calls [C, 1 + K], and their grades [C] if most have one, or else their rewards."""
        results = {call: reward for call, reward in self.known.items() if not math.isnan(reward)}
        each = {call: [self.paid.get((*call, i), Outcome(0)).grade for i in self.instructions] for call in results}
        grades = {call: _mean(np.array(own, dtype=float)) for call, own in each.items() if set(own) != {None}}
        if 2 * len(grades) > len(results):
            results = grades
        calls = torch.tensor([[number, *picks] for number, picks in results], dtype=torch.long)
        return calls, torch.tensor(list(results.values()), dtype=torch.float64)

    def describe(self, call: Call | Request) -> str:
        """A call as a sample in a message."""
        (question, shots), instruction = self._trial(call), call[2] if len(call) == 3 else self.instructions[0]
        said = ""
        if self.model_reward and (reply := self.model_reward.reply(question, shots, instruction)) is not None:
            said = f"; the model said {excerpt(reply, 200)}"
            if (answer := self.model_reward.answer_in(reply, question)) != reply.strip():
                said += f", read as {excerpt(answer)}"
        shown = ", ".join(excerpt(shot.text, 40) for shot in shots) or "nothing"
        return f"{excerpt(question.text)}, shown {shown}, expects {excerpt(question.output)}{said}"

    def state(self) -> dict[str, Any]:
        """The known rewards, while all calls have equally many examples."""
        calls = np.array([[number, *picks] for number, picks in self.known], dtype=np.int32)
        rewards = np.array(list(self.known.values()))
        return {"calls": calls, "rewards": rewards, "instructions": self.instructions, "used": self.used}

    def load_state(self, state: Mapping[str, Any]) -> None:
        calls = [(number, tuple(picks)) for number, *picks in state["calls"].tolist()]
        self.known = dict(zip(calls, state["rewards"].tolist(), strict=True))
        self.instructions, self.used = list(state.get("instructions", [0])), state.get("used", len(calls))

    def _ask(
        self, requests: list[Request], on_progress: Callable[[int], None], done: int
    ) -> Iterator[tuple[int, Outcome]]:
        if self.model_reward:
            trials = [(*self._trial(request), request[2]) for request in requests]
            outcomes = self.model_reward.outcomes(trials, self._monitor, lambda count: on_progress(done + count))
            yield from ((place, outcome) for place, outcome in outcomes if outcome)
        else:
            for place, (question, shots) in enumerate(map(self._trial, requests)):
                on_progress(done + place)
                yield place, Outcome(checked_score("reward", question, partial(self._reward, question, shots)))

    def _restore(
        self, number: int, picks: list[int], reward: float, grade: float | None = None, instruction: int = 0
    ) -> None:
        self.paid[number, tuple(picks), instruction] = Outcome(float(reward), grade)

    def _trial(self, call: Call | Request) -> tuple[Example, list[Example]]:
        return self._splits.questions[call[0]], self._splits.pool.take(call[1])


def _mean(rewards: Iterable[float]) -> float:
    """Of those that are not NaN, or NaN."""
    answered = [reward for reward in rewards if not math.isnan(reward)]
    return fmean(answered) if answered else math.nan
