"""Every reward of a run. Each is asked for once, counted, and written down before it is used."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from upswing.base.errors import RunError
from upswing.base.guards import Alerts
from upswing.prompts.examples import excerpt
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.reward import ModelReward, Reward, Trial, judged
from upswing.prompts.task import Task
from upswing.runs.storage import DamagedError, writing

Call = tuple[int, tuple[int, ...]]
"""A question's number, and the positions in the pool of the examples that it is shown."""

BATCH = 512
# A model may decline the odd prompt. Past these bounds, something is wrong with the model.
DECLINED_COUNT, DECLINED_SHARE = 5, 0.25


class Ledger:
    """`known` holds the rewards that the run has used; NaN marks a prompt that the model declined.

    `journal` is a file of all that were paid for. A resumed run retraces its steps from a checkpoint, and
    finds there the rewards of the calls that it had made since.
    """

    def __init__(
        self, task: Task, reward: Reward, alerts: Alerts, *, max_calls: int | None, journal: Path | None
    ) -> None:
        self._task, self._reward, self._alerts = task, reward, alerts
        self._max_calls, self._journal = max_calls, journal
        self._paid = _read_journal(journal) if journal and journal.exists() else {}
        self._asked = self._declined = 0
        self.known: dict[Call, float] = {}

    def rewards(self, calls: Sequence[Call]) -> np.ndarray:
        """The reward of each call."""
        new = [call for call in dict.fromkeys(calls) if call not in self.known]
        unpaid = [call for call in new if call not in self._paid]
        if self._max_calls is not None and len(self._paid) + len(unpaid) > self._max_calls:
            raise RunError(f"Going on would pass the cap of {self._max_calls:,} calls. Start a run with a higher one.")
        for start in range(0, len(unpaid), BATCH):
            self._pay(unpaid[start : start + BATCH])
        self.known.update({call: self._paid.get(call, math.nan) for call in new})
        return np.array([self.known[call] for call in calls])

    def varied(self) -> bool:
        """Whether any two known rewards differ."""
        return len({reward for reward in self.known.values() if not math.isnan(reward)}) > 1

    def describe(self, call: Call) -> str:
        """A call as a sample in a message."""
        question, shots = self._trial(call)
        reply = self._reward.reply(question, shots) if isinstance(self._reward, ModelReward) else None
        said = "" if reply is None else f"; the model said {excerpt(reply)}"
        shown = ", ".join(excerpt(shot.input, 40) for shot in shots) or "nothing"
        return f"{excerpt(question.input)}, shown {shown}, expects {excerpt(question.output)}{said}"

    def state(self) -> dict[str, Any]:
        """The known rewards, while all calls have equally many examples."""
        calls = np.array([[number, *picks] for number, picks in self.known], dtype=np.int32)
        return {"calls": calls, "rewards": np.array(list(self.known.values()))}

    def load_state(self, state: Mapping[str, Any]) -> None:
        calls = [(number, tuple(picks)) for number, *picks in state["calls"].tolist()]
        self.known = dict(zip(calls, state["rewards"].tolist(), strict=True))

    def _pay(self, calls: list[Call]) -> None:
        declined = None
        for place, reward in self._ask([self._trial(call) for call in calls]):
            self._asked += 1
            if reward is None:
                self._declined, declined = self._declined + 1, calls[place]
                continue
            self._paid[calls[place]] = reward
            if self._journal:
                with writing(self._journal), self._journal.open("a", encoding="utf-8") as file:
                    file.write(json.dumps([*calls[place], reward]) + "\n")
        if declined is None:
            return
        sample = excerpt(self._task.questions[declined[0]].input)
        if self._declined >= DECLINED_COUNT and self._declined > DECLINED_SHARE * self._asked:
            raise ModelError(
                f"The model's reply had no content for {self._declined:,} of {self._asked:,} prompts, "
                f"such as one for {sample}. Check its content filter, and that it is a chat model."
            )
        self._alerts.warn(
            "unanswered",
            f"The model's reply to a prompt for {sample} had no content. Such prompts are not scored: "
            "learning passes over them, and the comparison leaves their questions out.",
        )

    def _ask(self, trials: list[Trial]) -> Iterator[tuple[int, float | None]]:
        if isinstance(self._reward, ModelReward):
            yield from self._reward.scores(trials)
        else:
            for place, trial in enumerate(trials):
                yield place, judged("reward", trial[0], partial(self._reward, *trial))

    def _trial(self, call: Call) -> Trial:
        return self._task.questions[call[0]], self._task.pool.take(call[1])


def _read_journal(path: Path) -> dict[Call, float]:
    with writing(path), path.open("r+b") as file:
        # A kill can cut the last line short, and the next one must not be joined to it.
        data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        file.truncate(len(whole))
    try:
        return {(number, tuple(picks)): float(reward) for number, picks, reward in map(json.loads, whole.splitlines())}
    except (ValueError, TypeError):
        raise DamagedError(f"{path} is damaged. Delete it to go on from the last checkpoint without it.") from None
