"""One training, from its settings to its score."""

import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium

from upswing.agents.options import Options
from upswing.base.errors import UpswingError
from upswing.base.processes import Ask, Job
from upswing.nn.network import Network
from upswing.objectives import Objective

if TYPE_CHECKING:
    from upswing import Trainer

STAGES = 10  # A trial reports after each of this many equal parts of its steps.


class Interim(NamedTuple):
    """A trial's return at a stage."""

    stage: int
    value: float


class TrialPlan(NamedTuple):
    env: str
    objective: Objective
    network: Network
    options: Options
    steps: int

    def trainer(self, seed: int, *, progress: bool = False) -> "Trainer":
        from upswing import Trainer

        options: dict[str, Any] = vars(self.options) | {"seed": seed}
        return Trainer(self.env, self.objective, self.network, **options, progress=progress)

    def job(self, seed: int, threads: int) -> Job:
        spec = gymnasium.registry.get(self.env)  # The id may be registered in this process alone.

        def run(ask: Ask) -> dict[str, Any]:
            import torch

            torch.set_num_threads(threads)
            if spec:
                gymnasium.registry.setdefault(spec.id, spec)
            return run_trial(self, seed, ask)

        return run


def run_trial(plan: TrialPlan, seed: int, should_stop: Callable[[Interim], bool]) -> dict[str, Any]:
    """Train, and tell `should_stop` the return at each stage.

    The outcome's `state` is complete, pruned or failed. A complete trial has a `score`, its evaluation, and a `pace`,
    the mean of its `curve`, which tells a quick learner from a slow one with the same score.
    """
    began, stage, curve = time.process_time(), 0, dict[int, float]()
    outcome: dict[str, Any] = {"state": "complete"}

    def watch(metrics: dict[str, Any]) -> bool:
        nonlocal stage
        reached = min(STAGES, metrics["steps"] * STAGES // plan.steps)
        if reached == stage:
            return False
        stage = reached
        value = _score(trainer, plan) if _needs_evaluating(trainer) else metrics.get("return")
        if value is None:
            return False
        curve[stage] = value
        if stage < STAGES and should_stop(Interim(stage, value)):
            outcome["state"] = "pruned"
        return bool(outcome["state"] == "pruned")

    try:
        with warnings.catch_warnings(action="ignore"), closing(plan.trainer(seed)) as trainer:
            trainer.train(plan.steps, callback=watch)
            if outcome["state"] == "complete":
                if unmet := [finding for finding in trainer.findings if finding.code == "limit-unmet"]:
                    raise UpswingError(unmet[0].message)  # Or the trial that breaks its limits most would win.
                outcome["score"] = _score(trainer, plan)
                outcome["pace"] = statistics.fmean(curve.values()) if curve else outcome["score"]
            outcome["findings"] = [finding.code for finding in trainer.findings]
    except Exception as error:  # Be it a guard or the user's own code, the other trials go on.
        outcome = {"state": "failed", "error": f"{error if isinstance(error, UpswingError) else repr(error)}"}
    return outcome | {"curve": list(curve.items()), "seconds": time.process_time() - began}


def _needs_evaluating(trainer: "Trainer") -> bool:
    """Recorded episodes give no return of the policy's own, and a game's says nothing where both sides learn."""
    return trainer.recipe.data is not None or trainer.recipe.opponent is not None


def _score(trainer: "Trainer", plan: TrialPlan) -> float:
    from upswing.agents.evaluation import MAX_EPISODE_STEPS, evaluate
    from upswing.training.judge import LEAST_PATIENCE

    recipe, usual = trainer.recipe, trainer.metrics.get("episode_length", MAX_EPISODE_STEPS)
    how: dict[str, Any] = {"opponent": recipe.opponent}
    how |= {"episodes": recipe.eval_episodes, "seed": recipe.seed, "env_kwargs": recipe.env_kwargs}
    env = plan.env
    if recipe.eval_env is not None:
        env, how["env_kwargs"] = recipe.eval_env, None
    patience = min(MAX_EPISODE_STEPS, max(10 * LEAST_PATIENCE, int(10 * usual)))
    return evaluate(trainer.agent(), env, max_episode_steps=patience, **how).mean
