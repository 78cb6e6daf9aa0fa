"""Every reward of a run. Each is asked for once, counted, and written down before it is used."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import RunError
from upswing.base.guards import Alerts
from upswing.prompts.data.examples import excerpt
from upswing.prompts.data.pool import Splits
from upswing.prompts.rewards.costs import Journal, UsageMeter
from upswing.prompts.rewards.model_reward import ModelReward, Outcome, Reward, Trial, checked_score
from upswing.prompts.rewards.monitor import ReplyMonitor

Call = tuple[int, tuple[int, ...]]
"""A question's number, and the positions in the pool of the examples that it is shown."""

BATCH = 1024


class CallLog:
    """`known` holds the rewards that the run has used; NaN marks a prompt that got no answer.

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
        self.paid: dict[Call, Outcome] = {}
        self._journal.replay(self._restore)
        self._monitor.count_answered(len(self.paid))
        if isinstance(reward, ModelReward):
            reward.refresh()

    def rewards(self, calls: Sequence[Call], on_progress: Callable[[int], None] = lambda done: None) -> np.ndarray:
        """The reward of each call. Before each is paid for, `on_progress` is told how many are done, and may raise."""
        new = [call for call in dict.fromkeys(calls) if call not in self.known]
        unpaid = [call for call in new if call not in self.paid]
        if self._max_calls is not None and len(self.paid) + len(unpaid) > self._max_calls:
            raise RunError(f"Going on would pass the cap of {self._max_calls:,} calls. Resume with a higher max_calls.")
        self.pay(unpaid, lambda done: on_progress(len(calls) - len(unpaid) + done))
        self.known.update({call: self.paid[call].reward if call in self.paid else math.nan for call in new})
        return np.array([self.known[call] for call in calls])

    def pay(self, calls: list[Call], on_progress: Callable[[int], None]) -> None:
        """Ask for these rewards and write them down, in place of any that the calls had."""
        for start in range(0, len(calls), BATCH):
            batch = calls[start : start + BATCH]
            for place, outcome in self._ask(batch, on_progress, start):
                self.paid[batch[place]] = outcome
                self._journal.append(*batch[place], *(part for part in outcome if part is not None))

    def changed(self, most_new: int) -> list[Call]:
        """The paid calls that now get another reward, of those with a cached answer and `most_new` others."""
        assert isinstance(self._reward, ModelReward)
        is_cached = {call: self._reward.reply(*self._trial(call)) is not None for call in self.paid}
        others = [call for call in self.paid if not is_cached[call]]
        calls = [call for call in self.paid if is_cached[call]] + others[:: len(others) // most_new + 1]
        again = self._ask(calls, lambda done: None, 0)
        return [calls[place] for place, now in again if not math.isclose(now.reward, self.paid[calls[place]].reward)]

    def varied(self) -> bool:
        """Whether any two known rewards differ."""
        return len({reward for reward in self.known.values() if not math.isnan(reward)}) > 1

    def observations(self) -> tuple[Tensor, Tensor]:
        """Answered calls [C, 1 + K], and their grades [C] if most have one, or else their rewards."""
        results = {call: reward for call, reward in self.known.items() if not math.isnan(reward)}
        grades = {call: grade for call in results if call in self.paid and (grade := self.paid[call].grade) is not None}
        if 2 * len(grades) > len(results):
            results = grades
        calls = torch.tensor([[number, *picks] for number, picks in results], dtype=torch.long)
        return calls, torch.tensor(list(results.values()), dtype=torch.float64)

    def describe(self, call: Call) -> str:
        """A call as a sample in a message."""
        question, shots = self._trial(call)
        said = ""
        if isinstance(self._reward, ModelReward) and (reply := self._reward.reply(question, shots)) is not None:
            said = f"; the model said {excerpt(reply, 200)}"
            if (answer := self._reward.answer_in(reply, question)) != reply.strip():
                said += f", read as {excerpt(answer)}"
        shown = ", ".join(excerpt(shot.text, 40) for shot in shots) or "nothing"
        return f"{excerpt(question.text)}, shown {shown}, expects {excerpt(question.output)}{said}"

    def state(self) -> dict[str, Any]:
        """The known rewards, while all calls have equally many examples."""
        calls = np.array([[number, *picks] for number, picks in self.known], dtype=np.int32)
        return {"calls": calls, "rewards": np.array(list(self.known.values()))}

    def load_state(self, state: Mapping[str, Any]) -> None:
        calls = [(number, tuple(picks)) for number, *picks in state["calls"].tolist()]
        self.known = dict(zip(calls, state["rewards"].tolist(), strict=True))

    def _ask(self, calls: list[Call], on_progress: Callable[[int], None], done: int) -> Iterator[tuple[int, Outcome]]:
        trials = [self._trial(call) for call in calls]
        if isinstance(self._reward, ModelReward):
            outcomes = self._reward.outcomes(trials, self._monitor, lambda count: on_progress(done + count))
            yield from ((place, outcome) for place, outcome in outcomes if outcome)
        else:
            for place, trial in enumerate(trials):
                on_progress(done + place)
                yield place, Outcome(checked_score("reward", trial[0], partial(self._reward, *trial)))

    def _restore(self, number: int, picks: list[int], reward: float, grade: float | None = None) -> None:
        self.paid[number, tuple(picks)] = Outcome(float(reward), grade)

    def _trial(self, call: Call) -> Trial:
        return self._splits.questions[call[0]], self._splits.pool.take(call[1])
