"""All that changes as an agent trains: one update of it, and what a checkpoint holds of it."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upswing.agents.loading import load_weights, part_of
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.episodes import mean_measures, named_measures
from upswing.agents.sources.games.league import Ladder
from upswing.agents.sources.protocol import Episode, Source
from upswing.base.errors import ConfigError, GuardError
from upswing.base.progress import notice
from upswing.envs.protocol import mean_numbers
from upswing.envs.rollout import Rollout
from upswing.runs.folder import RunFolder
from upswing.runs.json_values import decode, encode, holds_code
from upswing.training.guards.stalls import PlateauCheck
from upswing.training.guards.zero_sum import ZeroSumCheck
from upswing.training.learner import Learner
from upswing.training.shortlist import Shortlist

ZERO_SUM_PERIOD = 16  # After the first updates, a team's rewards are looked at only this often.
RECENT_EPISODES, MOST_EPISODES = 100, 1000  # Means are over the latest update's episodes, within these limits.
TAKEN = {"steps", "updates", "episodes", "seconds", "steps_per_second", "return", "episode_length", "eval_return"}


class Totals:
    """What a trainer has done so far. `metrics` are the latest update's."""

    def __init__(self) -> None:
        self.steps = self.updates = self.episodes = 0
        self.seconds = 0.0
        self.metrics: dict[str, float] = {}
        self._recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)

    def add(
        self, steps: int, ended: Sequence[Episode], seconds: float, others: Mapping[str, float]
    ) -> dict[str, float]:
        """Count one update. Its metrics include the `others`, where a name that is taken gets `objective/` in front."""
        self.steps += steps
        self.updates += 1
        self.episodes += len(ended)
        self.seconds += seconds
        ended = ended[-MOST_EPISODES:]
        self._recent.extend(ended)
        self.metrics = metrics = self._counts() | {"steps_per_second": steps / seconds}
        recent = ended if len(ended) > RECENT_EPISODES else self._recent
        if recent:
            _, totals, lengths, infos, sums = zip(*recent, strict=True)
            metrics["return"], metrics["episode_length"] = sum(totals) / len(recent), sum(lengths) / len(recent)
            if any(infos) or any(sums):
                metrics |= named_measures(*mean_measures(recent))
        metrics |= {f"objective/{name}" if name in TAKEN else name: value for name, value in others.items()}
        return metrics

    def state(self) -> dict[str, Any]:
        return self._counts() | {"recent": [list(episode) for episode in self._recent], "metrics": self.metrics}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.episodes = state["steps"], state["updates"], state["episodes"]
        self.seconds, self.metrics = state["seconds"], state["metrics"]
        self._recent = deque((Episode(*episode) for episode in state["recent"]), RECENT_EPISODES)

    def _counts(self) -> dict[str, Any]:
        return {"steps": self.steps, "updates": self.updates, "episodes": self.episodes, "seconds": self.seconds}


@dataclass
class TrainState:
    """What the loop trains. There is a learner for each policy, by its name."""

    source: Source
    learners: dict[str, Learner]
    rng: np.random.Generator
    ladder: Ladder | None = None
    totals: Totals = field(default_factory=Totals)
    plateau: PlateauCheck = field(default_factory=PlateauCheck)
    shortlist: Shortlist | None = None
    attributes: dict[str, Any] = field(default_factory=dict)  # Those that have been set on the envs, encoded.
    has_collected: bool = False
    _learning_seconds: float = 0.0
    _is_collecting: bool = False  # If it stays true, an error left the envs in the middle of a step.

    def __post_init__(self) -> None:
        self._zero_sum = ZeroSumCheck(self.learner.health.alerts)
        # Whether the policy has opponents, and so must draw its moves. In a parallel env, only the rewards show it.
        self.contested = self.learner.health.contested and self.source.rollout.agents > 1

    @property
    def learner(self) -> Learner:
        """The first, which as a rule is the only one."""
        return next(iter(self.learners.values()))

    @property
    def updates(self) -> int:
        return self.totals.updates

    def seconds(self) -> dict[str, float]:
        return self.source.seconds | {"learn": self._learning_seconds}

    def update(self, progress: float, see: Callable[[Rollout], None] | None = None) -> dict[str, float]:
        """Collect one rollout, let `see` it, and learn from it. `progress` is that of the schedules, from 0 to 1."""
        began, learner = time.perf_counter(), self.learner
        is_alone = self.source.is_compiled and self.source.is_exact and not learner.runs_users_code
        with learner.engine.exclusive() if is_alone else nullcontext():
            self._is_collecting = True
            # The first rollout shows how the env moves by itself, so its noise is never correlated.
            rollout = self.source.collect(progress, learner.objective.correlation(progress) if self.updates else 0.0)
            collected, self._is_collecting, self.has_collected = time.perf_counter(), False, True
            self._check_zero_sum(rollout)
            if see:
                see(rollout)
            if learner.lagrangian:
                learner.lagrangian.see(rollout, self.source.episodes, progress)
            learnt = self._learn(progress)
        ended = time.perf_counter()
        self._learning_seconds += ended - collected

        steps = int(np.count_nonzero(rollout.stepped))
        others = _merged(learnt) | self.source.metrics | (learner.lagrangian.metrics if learner.lagrangian else {})
        metrics = self.totals.add(steps, self.source.episodes, ended - began, others)
        for name, learner in self.learners.items():
            if "loss" in learnt[name]:
                learner.health.see(learner.rollout, metrics | learnt[name], on_policy=learner.on_policy)
        # In a game, one's gain is as a rule another's loss, and a mean return that stays level says nothing.
        # A rule's first episodes are no beginner's, and under a limit a return may have to fall.
        if not (self.learner.health.contested or self.shortlist) and self.plateau.is_stuck(
            self.source.episodes, metrics, progress
        ):
            first = self.learner
            self.plateau.warn(first.health.alerts, self.totals.steps, rollout, first.policy.network, first.objective)
        return metrics

    def begin_again(self, steps: int) -> None:
        """Before the first update: start the envs anew, with rollouts of this length."""
        assert isinstance(self.source, Collector)
        self.source = self.source.resized(steps)
        self.learner.rollout, self.has_collected = self.source.rollout, False

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            if holds_code(decode(encode(value))):
                raise ConfigError(
                    f"A checkpoint cannot keep {name}={value!r:.80}. Set numbers, text, arrays, or lists and dicts of "
                    "those, and let the env make the rest from them."
                )
        self.source.set_attributes(attributes)
        self.attributes |= encode(dict(attributes))
        self.plateau.is_watching = False  # A return that stays level as the task gets harder is no plateau.

    def can_save_after(self, error: BaseException) -> bool:
        """Where a guard stopped the run, or resuming is exact, the last checkpoint is the better place to go on."""
        return not (isinstance(error, GuardError) or self.source.is_exact)

    def for_acting(self) -> dict[str, Any]:
        return self._by_policy(Learner.for_acting) | {"steps": self.totals.steps, "contested": self.contested}

    def state(self) -> dict[str, Any]:
        return self._by_policy(Learner.state) | {
            self.source.name: None if self._is_collecting else self.source.state(),
            "league": self.ladder and self.ladder.state(),
            "rng": self.rng.bit_generator.state,
            "tally": self.totals.state(),
            "plateau": self.plateau.state(),
            "contested": self.contested,
            "attributes": json.dumps(self.attributes),
            **(self.shortlist.state() if self.shortlist else {}),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, learner in self.learners.items():
            load_weights(learner.policy, part_of(state, name)["policy"])
            learner.load_state(part_of(state, name))
        if self.ladder:
            self.ladder.load_state(state["league"])
        self.rng.bit_generator.state = state["rng"]
        if self.shortlist:
            self.shortlist.load_state(state)
        if attributes := decode(json.loads(state.get("attributes", "{}"))):
            self.set_attributes(attributes)
        if (envs := state.get(self.source.name)) is None:
            self.source.reseed(int(self.rng.integers(2**31)))
        is_exact = envs is not None and self.source.load_state(envs)
        self.totals.load_state(state["tally"])
        self.contested = state.get("contested", False)
        self.plateau.load_state(state.get("plateau"))
        if not is_exact:
            notice("The envs' own state could not be restored, so each was reset and starts a new episode.")

    def start_from(self, run: RunFolder) -> None:
        """Take another run's weights, and the statistics that its inputs and values are scaled by."""
        state = run.load()
        state |= state.get("returned", {})
        self.plateau.is_watching = False  # Its first episodes are no beginner's.
        for name, learner in self.learners.items():
            own = part_of(state, name)
            load_weights(learner.policy, own["policy"])
            if (std := learner.policy.network.initial_std) and learner.policy.action_head.log_std is not None:
                learner.policy.action_head.log_std.detach().fill_(math.log(std))
            learner.load_scales(own, running=0)

    def _check_zero_sum(self, rollout: Rollout) -> None:
        if rollout.agents == 1 or len(self.learners) > 1:
            return  # Several policies share rewards within each side, so competition between the sides is no fault.
        averaged = bool(self.learner.objective.team_reward)
        if averaged or self.updates < ZERO_SUM_PERIOD or self.updates % ZERO_SUM_PERIOD == 0:
            are_opponents = self._zero_sum.see(rollout, averaged=averaged)
            if are_opponents and not self.learner.health.contested:
                self.contested = True

    def _learn(self, progress: float) -> dict[str, dict[str, float]]:
        """A learner that fails undoes its own update. Those before it are undone here."""
        restores = [learner.engine.snapshot() for learner in list(self.learners.values())[:-1]]
        try:
            return {name: learner.update(progress, self.updates) for name, learner in self.learners.items()}
        except BaseException:
            for restore in restores:
                restore()
            raise

    def _by_policy(self, part: Callable[[Learner], dict[str, Any]]) -> dict[str, Any]:
        if len(self.learners) == 1:
            return part(self.learner)
        return {"policies": {name: part(learner) for name, learner in self.learners.items()}}


def _merged(learnt: Mapping[str, dict[str, float]]) -> dict[str, float]:
    """Several policies' metrics as `name/metric`, with their means under the plain names."""
    if len(learnt) == 1:
        return next(iter(learnt.values()))
    return mean_numbers(list(learnt.values())) | {
        f"{name}/{key}": value for name, own in learnt.items() for key, value in own.items()
    }
