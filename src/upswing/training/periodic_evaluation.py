"""Evaluates a policy as it trains, and keeps the best one so far."""

import difflib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from upswing.agents.agent import Agent
from upswing.agents.evaluation import MAX_EPISODE_STEPS, Evaluation, evaluate
from upswing.agents.recipe import Recipe
from upswing.agents.rules import EndlessEpisodeError
from upswing.agents.sources.episodes import named_measures
from upswing.base.errors import ConfigError
from upswing.base.guards import Alerts
from upswing.base.settings import checked
from upswing.runs.folder import RunFolder
from upswing.runs.storage import DamagedError
from upswing.training.judge import Trial, patience_for

USUAL_COUNT = 10  # Evaluations in a budget, where `eval_every` does not say.


class PeriodicEvaluator:
    def __init__(self, env: Any, env_kwargs: Mapping[str, Any], recipe: Recipe, alerts: Alerts) -> None:
        self._env, self._env_kwargs, self._recipe, self._alerts = env, env_kwargs, recipe, alerts
        self._patience = MAX_EPISODE_STEPS
        self._best: float | None = None

    @staticmethod
    def is_due(recipe: Recipe, before: int, steps: int) -> bool:
        if recipe.eval_every:
            return steps // recipe.eval_every > before // recipe.eval_every
        return recipe.evaluates and int(USUAL_COUNT * recipe.spent(steps)) > int(USUAL_COUNT * recipe.spent(before))

    def play(self, agent: Agent, usual_length: float) -> dict[str, float]:
        """Always on the same episodes, so that scores compare. Training's random streams are untouched.

        A turn-based game, or one with a league, is played against a random opponent.
        """
        recipe = self._recipe
        how: dict[str, Any] = {"episodes": recipe.eval_episodes, "seed": recipe.seed, "env_kwargs": self._env_kwargs}
        how |= {"opponent": recipe.opponent, "greedy": not agent.contested, "compile_env": recipe.compile_env}
        try:
            return _metrics(evaluate(agent, self._env, max_episode_steps=self._patience, **how))
        except EndlessEpisodeError:
            self._alerts.warn(
                "endless-evaluation",
                f"An episode had not ended after {self._patience:,} steps, so that evaluation has no score. "
                "Training goes on. For scores from the start, give the env a time limit, such as "
                "env_kwargs={'max_episode_steps': 1000}.",
            )
            self._patience = patience_for(usual_length if usual_length < math.inf else 0)
            return {}

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """None unless `metrics` are those of an evaluation."""
        if "eval_return" not in metrics:
            return None
        by: Any = self._recipe.best_by or "eval_return"
        try:
            score = metrics[by] if isinstance(by, str) else by(dict(metrics))
        except KeyError as error:
            close = difflib.get_close_matches(name := str(error.args[0]), metrics, n=1)
            known = ", ".join(each for each in metrics if each.startswith("eval_"))
            advice = f"Did you mean {close[0]!r}? " if close else ""
            message = f"best_by asks for the metric {name!r}, which there is not. {advice}There are: {known}."
            if "/" not in name:
                raise ConfigError(message) from None
            self._alerts.warn("missing-measure", f"{message} No evaluation without it can be the best.")  # It may come.
            return None
        score = score.item() if hasattr(score, "item") else score
        return float(score) if score in (True, False, -math.inf) else checked("What best_by returns", score, float)

    def would_be_best(self, score: float | None, run: RunFolder) -> bool:
        if self._best is None:
            # The best may be newer than the checkpoint that was resumed from, so it keeps its own score.
            self._best = -math.inf
            with suppress(DamagedError):
                self._best = float(run.load("best")["score"]) if run.checkpoints("best") else -math.inf
        return score is not None and score > -math.inf and score >= self._best

    def keep_if_best(self, score: float | None, state: Callable[[], Mapping[str, Any]], run: RunFolder | None) -> None:
        if run and self.would_be_best(score, run):
            run.save({**state(), "score": score}, "best", keep=2)
            self._best = score


def metrics_of(trial: Trial) -> dict[str, float]:
    return _metrics(Evaluation.of(trial.episodes, not trial.randomized)) if trial.episodes else {}


def _metrics(played: Evaluation) -> dict[str, float]:
    return {"eval_return": played.mean} | named_measures(played.info, played.info_sum, "eval_")
