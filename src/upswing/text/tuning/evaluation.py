"""How well a model answers rows that it does not learn from."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import DataError
from upswing.text.tuning.episodes import Env, Player
from upswing.text.tuning.labels import LabelledReplies
from upswing.text.tuning.options import Tuning
from upswing.text.tuning.prompts import PromptEncoder
from upswing.text.tuning.rows import Row
from upswing.text.tuning.sampler import Sampler
from upswing.text.tuning.scoring import RewardSum

ROWS_AT_ONCE = 64


class Evaluation:
    """Each row is answered once, greedily, and an env gets the same seeds every time.

    The figures are the mean `reward`, the share of answers that are `exact`ly their label, and the labels' `nll` for a
    token, as far as there are rewards and labels. A discriminator has no say, since its scale shifts as it learns.
    """

    def __init__(
        self, rows: Sequence[Row], encoder: PromptEncoder, scorer: RewardSum, env: Env | None, beta: float
    ) -> None:
        self._encoder, self._scorer, self._env = encoder, scorer, env
        self._is_rewarded = scorer.is_fixed_in_part or env is not None
        self.labels = LabelledReplies(rows, encoder, beta)
        self.rows = list(rows) if env else [row.before_last_reply() for row in rows]
        if not self._is_rewarded and not self.labels:
            raise DataError(
                f"{rows[0].where} and the other rows to evaluate on have no completion, and there is no reward to "
                "score their answers by. Give either. A discriminator does not count."
            )

    def figures(self, sampler: Sampler, config: Tuning, length: int, step: int = 0) -> dict[str, float]:
        player, rng = Player(sampler, self._encoder, config, self._env), np.random.default_rng(0)
        texts, truncated, rewards = list[str](), list[bool](), list[float]()
        for start in range(0, len(self.rows), ROWS_AT_ONCE):
            episodes = player.play(self.rows[start : start + ROWS_AT_ONCE], 1, length, 0.0, rng)
            texts, truncated = texts + episodes.texts, truncated + episodes.truncated
            if self._is_rewarded:
                total = self._scorer(episodes, step, fixed_only=True).total(episodes) + episodes.rewards.sum(0)
                rewards += total[~total.isnan()].tolist()
        exact = [float(text.strip() in right) for text, right in zip(texts, self.labels.right, strict=True) if right]
        figures = {name: fmean(values) for name, values in {"reward": rewards, "exact": exact}.items() if values}
        if self.labels:
            completions, weights = self.labels.batch(range(len(self.labels)))
            log_prob = sampler.log_prob(completions, 1.0, at_once=config.tokens_at_once)
            figures["nll"] = -float(torch.sum(weights * log_prob))
        return figures | {"truncated": fmean(truncated)}


class DevSet:
    """The `history` of a run's evaluations, each with its `updates`, and the `best` weights so far.

    The better model has the higher reward, or else more exact answers, or else likelier labels, or else is the later.
    """

    def __init__(self, evaluation: Evaluation | None) -> None:
        self._evaluation = evaluation
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] | None = None

    def has_yet_to_judge(self, updates: int) -> bool:
        return self._evaluation is not None and all(each["updates"] != updates for each in self.history)

    def judge(self, updates: int, sampler: Sampler, config: Tuning, weights: Mapping[str, Tensor]) -> dict[str, float]:
        """The starting model's `weights` need no copy."""
        assert self._evaluation is not None
        figures = self._evaluation.figures(sampler, config, config.length, updates)
        self.history.append({"updates": updates, **figures})
        if best_of(self.history) is self.history[-1]:
            self.best = {name: weight.to("cpu", copy=True) for name, weight in weights.items() if updates}
        return figures

    def state(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.history, self.best = state.get("history", []), state.get("best")


def best_of(history: Sequence[dict[str, float]]) -> dict[str, float]:
    return max(
        history, key=lambda at: (at.get("reward", -np.inf), at.get("exact", 0), -at.get("nll", 0), at["updates"])
    )


def as_text(figures: Mapping[str, float]) -> str:
    forms = {"reward": "reward {:.4g}", "exact": "{:.1%} exact", "nll": "NLL {:.3g}", "truncated": "{:.0%} cut off"}
    shown = [name for name in forms if name in figures and (figures[name] or name != "truncated")]
    return ", ".join(forms[name].format(figures[name]) for name in shown)
