"""Evaluates a policy as it trains, and keeps the best one so far."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from upswing.agents.agent import Agent
from upswing.agents.evaluation import MAX_EPISODE_STEPS, EndlessEpisodeError, evaluate
from upswing.agents.recipe import Recipe
from upswing.base.guards import Alerts
from upswing.runs.folder import RunFolder
from upswing.runs.storage import DamagedError

LEAST_PATIENCE = 1000  # Steps that an episode is given, once an evaluation has failed to end.


class PeriodicEvaluator:
    def __init__(self, env: Any, recipe: Recipe, alerts: Alerts) -> None:
        self._env, self._recipe, self._alerts = env, recipe, alerts
        self._patience = MAX_EPISODE_STEPS
        self._best: float | None = None

    def score(self, agent: Agent, usual_length: float) -> dict[str, float]:
        """Always on the same episodes, so that scores compare. Training's random streams are untouched.

        A turn-based game, or one with a league, is played against a random opponent.
        """
        recipe = self._recipe
        how: dict[str, Any] = {"episodes": recipe.eval_episodes, "seed": recipe.seed, "env_kwargs": recipe.env_kwargs}
        how |= {"opponent": recipe.opponent, "greedy": not agent.contested, "compile_env": recipe.compile_env}
        try:
            return {"eval_return": evaluate(agent, self._env, max_episode_steps=self._patience, **how).mean}
        except EndlessEpisodeError:
            self._alerts.warn(
                "endless-evaluation",
                f"An episode had not ended after {self._patience:,} steps, so that evaluation has no score. "
                "Training goes on. For scores from the start, give the env a time limit, such as "
                "env_kwargs={'max_episode_steps': 1000}.",
            )
            self._patience = min(MAX_EPISODE_STEPS, max(LEAST_PATIENCE, int(10 * usual_length)))
            return {}

    def keep_if_best(self, score: float, state: Mapping[str, Any], run: RunFolder) -> None:
        if self._best is None:
            # The best may be newer than the checkpoint that was resumed from, so it keeps its own score.
            self._best = -math.inf
            with suppress(DamagedError):
                self._best = run.load("best")["score"] if run.checkpoints("best") else -math.inf
        if score >= self._best:
            run.save({**state, "score": score}, "best", keep=2)
            self._best = score
