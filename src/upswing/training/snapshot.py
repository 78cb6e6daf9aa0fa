"""What an agent's checkpoint holds, and how training takes it up again."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from upswing.agents.agent import load_weights
from upswing.base.findings import Finding
from upswing.base.progress import notice
from upswing.config.objectives import AWR
from upswing.data.replay import Replay
from upswing.objectives.learner import Learner
from upswing.runs.folder import CONFIG, RunFolder
from upswing.runs.recipe import Recipe
from upswing.runs.storage import DamagedError
from upswing.sources.collector import Collector
from upswing.sources.ray.workers import Workers
from upswing.training.guards import Health
from upswing.training.normalisers import Normalisers
from upswing.training.tally import Tally


@dataclass
class Snapshot:
    """The parts of a trainer that change as it trains, besides its collector."""

    learner: Learner
    normalisers: Normalisers
    health: Health
    tally: Tally

    def of_policy(self, collector: Collector | Workers) -> dict[str, Any]:
        """Enough to act with and to export. `masked` says whether the env has ever given a mask."""
        return {"policy": self.learner.engine.policy.state_dict(), "masked": collector.rollout.masked}

    def take(self, collector: Collector | Workers, *, with_envs: bool) -> dict[str, Any]:
        """Envs that an error left in the middle of a step are not asked for their state."""
        learner = self.learner
        return self.of_policy(collector) | {
            "optimizer": learner.engine.state(),
            "normalisers": self.normalisers.state(),
            _key(collector): collector.state() if with_envs else None,
            "replay": learner.replay and learner.replay.state(),
            "rng": learner.rng.bit_generator.state,
            "tally": self.tally.state(),
            "health": self.health.state(),
            "findings": [dataclasses.asdict(finding) for finding in self.health.alerts.findings],
        }

    def restore(self, state: Mapping[str, Any], collector: Collector | Workers, run: RunFolder) -> None:
        learner, policy, rollout = self.learner, self.learner.engine.policy, collector.rollout
        load_weights(policy, state["policy"], run)
        try:
            learner.engine.load_state(state["optimizer"])
            learner.rng.bit_generator.state = state["rng"]
            if state["replay"] and isinstance(learner.config, AWR):
                learner.replay = Replay(policy, rollout.steps, rollout.envs, learner.config.replay_steps)
                learner.replay.load_state(state["replay"])
            self.normalisers.load_state(state["normalisers"])
            is_exact = self._restore_envs(state, collector)
        except (KeyError, ValueError) as error:
            raise DamagedError(
                f"{run.path / CONFIG} does not fit the run's checkpoints ({error!r}). If it was edited, undo the edit."
            ) from None
        self.tally.load_state(state["tally"])
        self.health.load_state(state["health"])
        self.health.alerts.findings[:] = [Finding(**finding) for finding in state["findings"]]
        rollout.masked |= state["masked"]
        if not is_exact:
            notice("The envs' own state could not be restored, so each was reset and starts a new episode.")

    def start_from(self, run: RunFolder, recipe: Recipe) -> None:
        """Take another run's weights, and the statistics that its inputs and values are scaled by."""
        Recipe.of(run, recipe.network).interface.require_fit(recipe.interface)
        state = run.load()
        load_weights(self.learner.engine.policy, state["policy"], run)
        self.normalisers.load_state(state["normalisers"] | {"running": 0})

    def _restore_envs(self, state: Mapping[str, Any], collector: Collector | Workers) -> bool:
        if (envs := state.get(_key(collector))) is not None:
            return collector.load_state(envs)
        collector.reseed(int(self.learner.rng.integers(2**31)))
        return False


def _key(collector: Collector | Workers) -> str:
    return "workers" if isinstance(collector, Workers) else "collector"
