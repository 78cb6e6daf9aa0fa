"""All that a trainer plays apart from its training: the rule, periodic evaluations, and the trials of limits."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from upswing.agents.agent import Agent
from upswing.agents.evaluation import MAX_ENVS, open_envs
from upswing.agents.recipe import Recipe
from upswing.agents.rules import Rule
from upswing.agents.sources.collector import Collector
from upswing.base.progress import format_number, notice
from upswing.envs.making import is_ready
from upswing.envs.rollout import Rollout
from upswing.runs.folder import RunFolder
from upswing.training import imitation
from upswing.training.judge import Judge, Trial
from upswing.training.periodic_evaluation import PeriodicEvaluator, metrics_of
from upswing.training.state import TrainState


class Assessment:
    """It plays the recipe's `eval_env`, or else `env` as it is made, with none of the attributes that were set."""

    def __init__(self, env: Any, recipe: Recipe, state: TrainState, *, announce: bool) -> None:
        where = (env, recipe.env_kwargs) if recipe.eval_env is None else (recipe.eval_env, {})
        self._state, self._announce, self._is_own_env = state, announce, recipe.eval_env is None
        self.shares_env = self._is_own_env and is_ready(env) and state.shortlist is not None
        if not self._is_own_env:  # Now, and not when there is work to lose.
            with closing(open_envs(*where, 1, recipe.interface, recipe.preparation, wanted=False)) as batch:
                fitted = state.learner.policy.fitted_to(batch.interface) if recipe.network.entities else recipe
                fitted.interface.require_fit(batch.interface)
        self._evaluator = PeriodicEvaluator(*where, recipe, state.learner.health.alerts)
        self._judge = Judge(*where, recipe, state.learner)

    def imitate(
        self,
        rule: Rule,
        recipe: Recipe,
        budget: int | None,
        see_first: Callable[[Rollout], None],
        is_late: Callable[[], bool],
    ) -> int:
        """Until the policy plays as well as the rule, or for the recipe's updates. Gives the number that it took."""
        state, theirs = self._state, self._judge.of_rule(rule)
        assert state.shortlist
        length = max(episode.length for episode in theirs.episodes)
        keeps_length = recipe.network.memory or recipe.objective.draw().replay_steps
        can_resize = isinstance(state.source, Collector) and not keeps_length
        if can_resize:  # So that the recipe's own length, which may not be settled yet, has no say.
            state.begin_again(max(1, imitation.BATCH // recipe.num_envs))
        size = state.source.rollout.ended.size

        def is_enough(updates: int) -> bool:
            if recipe.imitation_updates:
                return updates == recipe.imitation_updates
            if updates * size >= imitation.most_steps(budget) or is_late():
                return True
            return imitation.is_trial_due(updates) and imitation.plays_as_well(
                self._judge.greedy(state.learner.policy.state_dict(), len(theirs.episodes), length), theirs
            )

        with closing(imitation.imitating(rule, state, see_first)) as each:
            updates = next(filter(is_enough, each))
        if can_resize:
            state.begin_again(recipe.rollout_steps)
        else:
            state.source.reseed(recipe.seed)
        state.shortlist.note_rule(theirs)
        if self._announce:
            notice(f"The rule earns {_summary(theirs)}. It was imitated for {updates * size:,} steps.")
        return updates

    def after_update(
        self, recipe: Recipe, before: int, agent: Callable[[], Agent], run: RunFolder | None
    ) -> dict[str, float]:
        """The metrics of an evaluation, if one is due after an update that began at step `before`."""
        state, evaluator, steps = self._state, self._evaluator, self._state.totals.steps
        is_last = before < (recipe.target_steps or 0) <= steps
        if state.shortlist:
            state.shortlist.follow(recipe.spent(before), recipe.spent(steps))
        found: dict[str, float] = {}
        is_due = evaluator.is_due(recipe, before, steps)
        if is_due and recipe.limits and not is_last:
            found = self._try_limits(recipe, run)
        elif is_due and not recipe.limits:
            found = evaluator.play(agent(), self._usual_length)
            if not state.ladder:
                evaluator.keep_if_best(evaluator.score(state.totals.metrics | found), state.for_acting, run)
        if state.ladder and (state.ladder.has_new_member or state.updates == 1 or is_last):
            evaluator.keep_if_best(state.ladder.rating, state.for_acting, run)
        return self.conclude(recipe, run) | found if is_last else found

    def conclude(self, recipe: Recipe, run: RunFolder | None) -> dict[str, float]:
        """Choose the policy to return, if there are limits or a rule. Gives its metrics."""
        state, shortlist = self._state, self._state.shortlist
        if not shortlist:
            return {}
        trial = shortlist.choose(self._judge, state.totals.steps, self._usual_length)
        if recipe.limits:
            self._offer(trial, shortlist.returned or {}, run)
        if self._announce and trial.episodes:
            how = ", and draws its actions to keep the limits" * trial.randomized
            notice(f"The policy that is returned earns {_summary(trial)}{how}.")
        return metrics_of(trial)

    def close(self) -> None:
        self._judge.close()

    @property
    def _usual_length(self) -> float:
        """Training's episodes say nothing of those of another env, or of another stage."""
        is_alike = self._is_own_env and not self._state.attributes
        return self._state.totals.metrics.get("episode_length", math.inf) if is_alike else math.inf

    def _try_limits(self, recipe: Recipe, run: RunFolder | None) -> dict[str, float]:
        """A few episodes cannot show that a limit is kept, so a policy that may be the best plays more."""
        state, weights = self._state, self._state.learner.policy.state_dict()
        trial = self._judge.trial(weights, recipe.eval_episodes, self._usual_length)
        if run and not trial.surely_breaks and self._evaluator.would_be_best(self._score(trial), run):
            trial = self._judge.trial(
                weights, max(recipe.eval_episodes, MAX_ENVS), self._usual_length, state.totals.steps
            )
            self._offer(trial, {"randomized": trial.randomized}, run)
        return metrics_of(trial)

    def _offer(self, trial: Trial, changes: Mapping[str, Any], run: RunFolder | None) -> None:
        if trial.keeps_limits:
            self._evaluator.keep_if_best(self._score(trial), lambda: self._state.for_acting() | dict(changes), run)

    def _score(self, trial: Trial) -> float | None:
        return self._evaluator.score(self._state.totals.metrics | metrics_of(trial))


def _summary(trial: Trial) -> str:
    costs = "".join(f", with {name} {trial.cost(name)[0]:.3g} (limit {most:g})" for name, most in trial.limits.items())
    return f"{format_number(trial.mean)} in {len(trial.episodes):,} episodes{costs}"
