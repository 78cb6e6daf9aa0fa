"""Plays a policy as it would be deployed, for as long as it takes to tell whether it keeps its limits."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from upswing.agents.evaluation import MAX_ENVS, MAX_EPISODE_STEPS, ROLLOUT_STEPS, open_envs, play_episodes
from upswing.agents.recipe import Recipe
from upswing.agents.rules import EndlessEpisodeError, Rule, episodes_of
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.protocol import Episode
from upswing.engines.choice import make_engine, torch_threads
from upswing.envs.variables import playing_here
from upswing.training.learner import Learner
from upswing.training.limits import Multiplier

Weights = Mapping[str, Tensor]

TOLERANCE = 0.1  # The share of a limit by which a deployed policy may pass it.
SURE = 2.0  # Standard errors.
UNSEEN = 3.0  # So many rare events may be due in a trial that has met none.
WORTH_DRAWING = 0.02  # The share of the return that drawn actions must gain over the most likely ones.
ENOUGH_EPISODES, MOST_EPISODES = 128, 16_384
PATIENCE, LEAST_PATIENCE = 10, 1000  # Times the usual episode, and steps, after which one is taken for endless.
RULE_EPISODES, RULE_STEPS = 256, 20_000  # A rule plays until it has had either.
STEP_SHARE, STEPS = 0.05, {"compiled": 500_000, "python": 20_000}  # A trial may take this share, or else so many.


@dataclass(frozen=True)
class Trial:
    """It has no episodes if one was endless. `known` has what training has seen of each measure."""

    episodes: Sequence[Episode]
    limits: Mapping[str, float]
    randomized: bool = False
    known: Mapping[str, Multiplier] = field(default_factory=dict)

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.total for episode in self.episodes])

    @property
    def mean(self) -> float:
        return float(self.returns.mean()) if self.episodes else -math.inf

    def cost(self, name: str) -> tuple[float, float]:
        """The mean sum of a measure, and how far that may be off. It is infinite if it should be there and is not."""
        known = self.known.get(name, Multiplier())
        if not any(name in episode.info_sum or not known.is_regular for episode in self.episodes):
            return math.inf, 0.0
        sums = np.array([episode.info_sum.get(name, 0.0) for episode in self.episodes])
        return float(sums.mean()), max(SURE * standard_error(sums), UNSEEN * known.event / len(sums))

    @property
    def keeps_limits(self) -> bool:
        """Each mean is under its limit, or else surely within the tolerance."""
        return all(mean + min(doubt, slack) <= limit + slack for mean, doubt, limit, slack in self._costs())

    @property
    def surely_breaks(self) -> bool:
        return any(mean - doubt > limit + slack for mean, doubt, limit, slack in self._costs())

    @property
    def surely_keeps(self) -> bool:
        is_enough = len(self.episodes) >= ENOUGH_EPISODES or not self.limits
        return is_enough and all(mean + doubt <= limit + slack for mean, doubt, limit, slack in self._costs())

    @property
    def rank(self) -> tuple[bool, float]:
        """Those that keep their limits go by their return, and the rest by how near they come."""
        if self.keeps_limits:
            return True, self.mean
        return False, -sum(max(0.0, mean - limit) / (abs(limit) or 1) for mean, _, limit, _ in self._costs())

    def _costs(self) -> list[tuple[float, float, float, float]]:
        return [(*self.cost(name), limit, TOLERANCE * abs(limit)) for name, limit in self.limits.items()]


def patience_for(usual_length: float) -> int:
    return int(min(MAX_EPISODE_STEPS, max(LEAST_PATIENCE, PATIENCE * usual_length)))


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0


class Judge:
    """It keeps its envs and its copy of the policy, so each is compiled once. All trials have the same episodes."""

    def __init__(self, env: Any, env_kwargs: Mapping[str, Any], recipe: Recipe, learner: Learner) -> None:
        self._env, self._env_kwargs, self._recipe, self._learner = env, env_kwargs, recipe, learner
        self._limits = recipe.limits or {}
        self._collector: Collector | None = None
        self._longest, self._has_met_endless = 0, False
        self.steps = 0  # Of all trials.
        self._seed = int(np.random.default_rng([recipe.seed, 3]).integers(2**31))

    def of_rule(self, rule: Rule) -> Trial:
        how = {"size": MAX_ENVS, "seed": self._seed, "most_steps": MAX_EPISODE_STEPS}
        played, steps = list[Episode](), 0
        with (
            playing_here(),
            closing(episodes_of(rule, self._env, self._env_kwargs, self._recipe.preparation, **how)) as each,
        ):
            while len(played) < RULE_EPISODES and (steps < RULE_STEPS or len(played) % MAX_ENVS):
                played.append(next(each))
                steps += played[-1].length
        return Trial(played, self._limits)

    def greedy(self, weights: Weights, episodes: int, usual_length: float) -> Trial:
        return self._play(weights, episodes, usual_length, None, randomized=False)

    def trial(self, weights: Weights, episodes: int, usual_length: float, steps: int | None = None) -> Trial:
        """With its most likely actions, unless only drawn ones keep the limits or earn clearly more within them.

        The best policy under a limit may have to randomise. Given the `steps` of training, it plays on while a limit
        is in doubt. `usual_length` is infinite where nothing says how long an episode is.
        """
        greedy = self._play(weights, episodes, usual_length, steps, randomized=False)
        if not self._limits:
            return greedy
        drawn = self._play(weights, episodes, usual_length, steps, randomized=True)
        if not (greedy.keeps_limits and drawn.keeps_limits):
            return max(greedy, drawn, key=lambda each: each.rank)
        doubt = SURE * math.hypot(standard_error(greedy.returns), standard_error(drawn.returns))
        return drawn if drawn.mean - greedy.mean > max(doubt, WORTH_DRAWING * abs(drawn.mean)) else greedy

    def allowance(self, steps: int) -> int:
        """For one policy in one manner, after so many steps of training."""
        is_compiled = self._collector is not None and self._collector.is_compiled
        return max(int(STEP_SHARE * steps), STEPS["compiled" if is_compiled else "python"])

    def close(self) -> None:
        if collector := self._collector:
            self._collector = None
            collector.close()

    @playing_here()
    def _play(self, weights: Weights, count: int, usual_length: float, steps: int | None, *, randomized: bool) -> Trial:
        collector = self._collector = self._collector or self._open()
        self._policy.load_state_dict(weights)
        collector.act_anew(greedy=not randomized)
        is_unknown = usual_length == math.inf and self._has_met_endless
        patience = patience_for(max(self._longest, 0 if is_unknown else usual_length))
        lagrangian = self._learner.lagrangian
        trial, taken = Trial([], self._limits, randomized, lagrangian.multipliers if lagrangian else {}), 0
        while True:
            collector.reseed(self._seed + MAX_ENVS * len(trial.episodes))
            try:
                with torch_threads(None, self._policy):
                    more = [episode for episode, _ in play_episodes(collector, count, patience)]
            except EndlessEpisodeError:
                self._has_met_endless, self.steps = True, self.steps + MAX_ENVS * patience
                return Trial([], self._limits, randomized)
            trial = replace(trial, episodes=[*trial.episodes, *more])
            lengths = [episode.length for episode in more]
            taken, self.steps = taken + sum(lengths), self.steps + sum(lengths)
            self._longest = max(self._longest, *lengths)
            count, allowed = len(trial.episodes), 0 if steps is None else self.allowance(steps)
            if trial.surely_keeps or trial.surely_breaks or 2 * taken > allowed or 2 * count > MOST_EPISODES:
                return trial

    def _open(self) -> Collector:
        recipe, policy = self._recipe, copy.deepcopy(self._learner.policy).cpu()
        batch = open_envs(
            self._env, self._env_kwargs, MAX_ENVS, policy.interface, recipe.preparation, recipe.compile_env
        )
        try:
            self._policy = policy = policy.fitted_to(batch.interface)
            policy.interface.require_fit(batch.interface)
            engine = make_engine(policy, "torch" if recipe.engine == "torch" else "auto")[0]
            return Collector(batch, engine, ROLLOUT_STEPS, self._seed, learning=False)
        except BaseException:
            batch.close()
            raise
