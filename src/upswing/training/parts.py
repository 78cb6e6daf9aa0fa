"""The parts of a trainer that change as it trains: one update of them all, and what a checkpoint holds of them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upswing.agents.agent import load_weights
from upswing.base.errors import GuardError
from upswing.base.progress import notice
from upswing.data.source import Source
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.storage import DamagedError
from upswing.training.learner import Learner
from upswing.training.plateau import Plateau
from upswing.training.tally import Tally


@dataclass
class Parts:
    """What the loop trains."""

    source: Source
    learner: Learner
    rng: np.random.Generator
    tally: Tally = field(default_factory=Tally)
    plateau: Plateau = field(default_factory=Plateau)
    has_collected: bool = False
    _learning_seconds: float = 0.0
    _is_collecting: bool = False  # If it stays true, an error left the envs in the middle of a step.

    @property
    def updates(self) -> int:
        return self.tally.updates

    def seconds(self) -> dict[str, float]:
        return self.source.seconds | {"learn": self._learning_seconds}

    def update(self, done: float) -> dict[str, float]:
        """Collect one rollout and learn from it. `done` is the share of the schedules that has passed."""
        began, self._is_collecting = time.perf_counter(), True
        rollout = self.source.collect(done)
        collected, self._is_collecting, self.has_collected = time.perf_counter(), False, True
        learnt = self.learner.update(rollout, done, self.updates)
        ended = time.perf_counter()
        self._learning_seconds += ended - collected

        steps = int(np.count_nonzero(rollout.stepped))
        metrics = self.tally.add(steps, self.source.episodes, ended - began, learnt | self.source.metrics)
        if steps:
            self.learner.health.see(rollout, metrics)
        # Where players take turns, one's gain is as a rule another's loss, and their mean return says nothing.
        if not rollout.interface.takes_turns and self.plateau.is_stuck(self.source.episodes, metrics, done):
            self.plateau.warn(self.learner.health.alerts, self.tally.steps, rollout, self.learner.policy.network)
        return metrics

    def can_save_after(self, error: BaseException) -> bool:
        """Where a guard stopped the run, or resuming is exact, the last checkpoint is the better place to go on."""
        return not (isinstance(error, GuardError) or self.source.is_exact)

    def state(self) -> dict[str, Any]:
        return self.learner.state() | {
            self.source.name: None if self._is_collecting else self.source.state(),
            "rng": self.rng.bit_generator.state,
            "tally": self.tally.state(),
            "plateau": self.plateau.state(),
        }

    def restore(self, state: Mapping[str, Any], run: RunFolder) -> None:
        load_weights(self.learner.policy, state["policy"], run)
        try:
            self.learner.load_state(state)
            self.rng.bit_generator.state = state["rng"]
            if (envs := state.get(self.source.name)) is None:
                self.source.reseed(int(self.rng.integers(2**31)))
            is_exact = envs is not None and self.source.load_state(envs)
        except (KeyError, ValueError) as error:
            raise DamagedError(
                f"{run.path / CONFIG} does not fit the run's checkpoints ({error!r}). If it was edited, undo the edit."
            ) from None
        self.tally.load_state(state["tally"])
        self.plateau.load_state(state.get("plateau"))
        if not is_exact:
            notice("The envs' own state could not be restored, so each was reset and starts a new episode.")

    def start_from(self, run: RunFolder) -> None:
        """Take another run's weights, and the statistics that its inputs and values are scaled by."""
        state = run.load()
        load_weights(self.learner.policy, state["policy"], run)
        self.learner.normalisers.load_state(state["normalisers"] | {"running": 0})
        self.plateau.is_watching = False  # Its first episodes are no random policy's.
