"""Whether learning was worth it: every method on the same held-out questions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from upswing.prompts.data.examples import excerpt
from upswing.prompts.evaluation.methods import SIMPLEST_FIRST, TITLES, Method
from upswing.prompts.rewards.costs import Usage

RESAMPLES = 2000
# A bootstrap over fewer questions gives intervals that are far too narrow.
FEWEST_QUESTIONS = 20


@dataclass(frozen=True)
class Score:
    """A method's mean reward on a split, and its difference from the learnt selector's on the same questions.

    The intervals are 95% percentile bootstraps over questions. A method that was screened out has fewer `questions`
    than its split.
    """

    mean: float
    interval: tuple[float, float]
    difference: float
    difference_interval: tuple[float, float]
    questions: int | None = None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**{**saved, **{name: tuple(saved[name]) for name in ("interval", "difference_interval")}})


@dataclass(frozen=True)
class Choice:
    """How a run with no dev split chose its `method`: by the `means` on some training `questions`, in some `calls`.

    `cross_validated` is the learnt selector's mean on questions that it was learnt without, if it got that far.
    """

    method: Method
    questions: int = 0
    calls: int = 0
    means: dict[Method, float] = field(default_factory=dict)
    cross_validated: float | None = None

    def __str__(self) -> str:
        if not self.questions:
            return f"The selector is {TITLES[self.method]}: nothing was shown to beat it."
        means = ", ".join(f"{TITLES[method]} {mean:.3f}" for method, mean in self.means.items())
        unseen = "" if self.cross_validated is None else f" ({self.cross_validated:.3f} when cross-validated)"
        name = "the learnt one" if self.method == "learnt" else TITLES[self.method]
        return f"The selector is {name}, chosen on {self.questions:,} training questions: {means}{unseen}."


@dataclass(frozen=True)
class Report:
    """`scores[split][method]` for the splits `dev` and `test`, which had `questions[split]` questions.

    `train_calls` went on finding each method, and `evaluation_calls` on scoring it; a call that two methods
    share counts once, for the first. `chosen` is the method that the selector uses, and `tied` are others that did
    about as well on dev; with no dev split, `choice` says why. `unanswered` questions were left out. A report that
    `is_evaluation` chose nothing, and `left_out` held-out questions were not asked for want of calls.

    `copy[split]` is the score of answering with the output of the learnt selector's example if that is the one chosen,
    or else of the nearest. The model's decoding was `restricted_to` so many labels. The `instruction` was chosen from
    so many `instructions`.
    """

    scores: dict[str, dict[Method, Score]]
    questions: dict[str, int]
    train_calls: dict[Method, int]
    evaluation_calls: dict[Method, int]
    chosen: Method
    tied: tuple[Method, ...] = ()
    unanswered: int = 0
    is_evaluation: bool = False
    usage: Usage = field(default=Usage(), compare=False)
    choice: Choice | None = None
    copy: dict[str, Score] = field(default_factory=dict)
    restricted_to: int = 0
    left_out: int = 0
    instruction: str = ""
    instructions: int = 1

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        scores = {split: _scores(methods) for split, methods in saved["scores"].items()}
        parts = {"scores": scores, "tied": tuple(saved.get("tied", ())), "usage": Usage(**saved.get("usage", {}))}
        parts["copy"] = _scores(saved.get("copy", {}))
        return cls(**{**saved, **parts, "choice": saved.get("choice") and Choice(**saved["choice"])})

    @property
    def calls(self) -> int:
        """The run's distinct calls, whether or not a cache held their answers."""
        choosing = self.choice.calls if self.choice else 0
        return sum(self.train_calls.values()) + sum(self.evaluation_calls.values()) + choosing

    def __str__(self) -> str:
        split = "test" if "test" in self.scores else "dev"
        counts = " and ".join(f"{count:,} {name}" for name, count in self.questions.items())
        heading = f"Mean reward on {counts} questions, after {self.calls:,} distinct calls in all:"
        notes = [self._verdict(split), self._choice()]
        if self.instructions > 1:
            notes.append(
                f"Every row has the best of {self.instructions} instructions: {excerpt(self.instruction, 200)}."
            )
        if self.restricted_to:
            notes.append(
                f"Decoding was restricted to the {self.restricted_to:,} labels. Selector.predict and upswing prompts "
                "predict answer so; a plain generate on the same prompts may score far lower."
            )
        if self.left_out:
            notes.append(
                f"To save calls, {self.left_out:,} held-out questions were not asked. upswing prompts eval asks all, "
                "and compare_calls allows more."
            )
        if self.unanswered:
            notes.append(f"Left out, for want of a whole answer under some method: {self.unanswered:,} questions.")
        if self.usage.requests:
            notes.append(str(self.usage))
        return "\n".join([heading, "", *self._table(split), "", *notes])

    def _table(self, split: str) -> list[str]:
        scores, copying = self._rows(split), f"copy {copied_method(self.chosen)}, no model"
        columns = {"method": [TITLES.get(method, copying) for method in scores]}
        if split == "test" and "dev" in self.scores:
            columns["dev"] = [f"{self._rows('dev')[method].mean:.3f}" for method in scores]
        if any(score.questions for score in scores.values()):
            columns["questions"] = [f"{score.questions or self.questions[split]:,}" for score in scores.values()]
        columns[f"{split} [95%]"] = ["{:.3f} [{:.3f}, {:.3f}]".format(s.mean, *s.interval) for s in scores.values()]
        columns["minus learnt [95%]"] = [
            "" if method == "learnt" else "{:+.3f} [{:+.3f}, {:+.3f}]".format(s.difference, *s.difference_interval)
            for method, s in scores.items()
        ]
        if not self.is_evaluation:
            columns["train calls"] = [f"{self.train_calls.get(method, 0):,}" for method in scores]
        columns["eval calls"] = [f"{self.evaluation_calls.get(method, 0):,}" for method in scores]
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]

    def _rows(self, split: str) -> dict[Any, Score]:
        return {**self.scores[split], **({"copy": self.copy[split]} if split in self.copy else {})}

    def _verdict(self, split: str) -> str:
        if self.questions[split] < FEWEST_QUESTIONS:
            return f"With fewer than {FEWEST_QUESTIONS} {split} questions, the intervals prove nothing."
        scores = self.scores[split]
        finalists = [method for method in scores if method != "learnt" and not scores[method].questions]
        best_other = max(finalists, key=lambda method: scores[method].mean)
        low, high = scores[best_other].difference_interval
        if high < 0:
            relation = "beats"
        elif low > 0:
            relation = "loses to"
        else:
            relation = "cannot be told apart from"
        verdict = f"On {split}, learnt selection {relation} the best other method, {TITLES[best_other]}."
        if (
            split in self.copy
            and self.copy[split].mean >= max(scores[name].mean for name in ("learnt", best_other)) > 0
        ):
            verdict += " Copying the example's label, with no model at all, does at least as well."
        return verdict

    def _choice(self) -> str:
        if self.is_evaluation:
            return f"The selector's method is {TITLES[self.chosen]}."
        if self.choice:
            return str(self.choice)
        if self.tied:
            *others, last = (TITLES[method] for method in (self.chosen, *self.tied))
            is_simplest = min(self.chosen, *self.tied, key=SIMPLEST_FIRST.index) == self.chosen
            why = "the simplest of them" if is_simplest else "the best baseline"
            return (
                f"On dev, {', '.join(others)} and {last} tie, to within a standard error. "
                f"The selector is {why}, {TITLES[self.chosen]}, not the learnt one."
            )
        if "dev" not in self.scores:
            return "The selector is the learnt one. With a dev split, it would be whichever does best there."
        if self.chosen == "learnt":
            return "The selector is the learnt one: no method did better on dev."
        return f"The selector is {TITLES[self.chosen]}, not the learnt one: it did best on dev."


def copied_method(chosen: Method) -> Method:
    """Whose example's output the table copies. Those of the other methods say nothing of the question."""
    return "learnt" if chosen == "learnt" else "nearest"


def paired_score(rewards: np.ndarray, learnt: np.ndarray) -> Score:
    """From a method's `rewards` [Q] on the first of the questions on which the learnt selector has its own."""
    table, count = np.stack([rewards, rewards - learnt[: len(rewards)]]), len(rewards)
    generator = np.random.default_rng(0)
    means = np.stack([table[:, generator.integers(count, size=count)].mean(1) for _ in range(RESAMPLES)])
    (mean, difference), (interval, around) = table.mean(1).tolist(), np.quantile(means, [0.025, 0.975], 0).T.tolist()
    return Score(mean, tuple(interval), difference, tuple(around), count if count < len(learnt) else None)


def _scores(saved: Mapping[Any, Any]) -> dict[Any, Score]:
    return {name: Score.from_json(score) for name, score in saved.items()}
