"""Notices a return that stays where it began."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from upswing.agents.sources.protocol import Episode
from upswing.base.guards import Alerts
from upswing.base.progress import format_number
from upswing.envs.rollout import Rollout
from upswing.nn.network import Network
from upswing.objectives import Objective

EPISODES, FEWEST_EPISODES = 100, 10
RANDOM_UPDATES = 20  # Episodes that end within this many updates count as the first ones.
CLEAR_RISE = 4.0  # In standard errors. It is tested at every update, so it must be rare by chance.
SOONEST, LATEST = 50_000, 500_000  # Steps. Between them, the verdict comes halfway through the schedules.
SPARSE = 0.02


class Plateau:
    """Compares the latest episodes with a new policy's first ones, until they are clearly better."""

    def __init__(self) -> None:
        self.is_watching = True
        self._random: list[float] = []
        self._latest: list[float] = []

    def state(self) -> dict[str, Any]:
        return {"is_watching": self.is_watching, "random": self._random, "latest": self._latest}

    def load_state(self, state: Mapping[str, Any] | None) -> None:
        state = state or {"is_watching": False, "random": [], "latest": []}
        self.is_watching, self._random, self._latest = state["is_watching"], [*state["random"]], [*state["latest"]]

    def is_stuck(self, ended: Sequence[Episode], metrics: Mapping[str, float], progress: float) -> bool:
        """Take in one update's episodes. It says yes once at most."""
        if not self.is_watching:
            return False
        returns = [episode.total for episode in ended]
        if len(self._random) < EPISODES and metrics["updates"] <= RANDOM_UPDATES:
            self._random += returns[:: 1 + len(returns) // (10 * EPISODES)]
            return False
        self._latest = (self._latest + returns)[-max(EPISODES, min(len(returns), 10 * EPISODES)) :]
        if min(len(self._random), len(self._latest)) < FEWEST_EPISODES:
            self.is_watching = len(self._random) >= FEWEST_EPISODES
            return False
        error = math.sqrt(sum(np.var(each) / len(each) for each in (self._random, self._latest)))
        has_risen = np.mean(self._latest) - np.mean(self._random) > CLEAR_RISE * error
        is_due = metrics["steps"] >= (SOONEST if progress >= 0.5 else LATEST) and metrics["updates"] > RANDOM_UPDATES
        self.is_watching = not (has_risen or is_due)
        return bool(is_due and not has_risen and error > 0)

    def warn(self, alerts: Alerts, steps: int, rollout: Rollout, network: Network, objective: Objective) -> None:
        tries = []
        if np.mean(rollout.reward[rollout.counted] != 0) < SPARSE:
            tries.append(
                "Rewards are rare, and the policy may have settled on the bonus: try a higher --uniform-weight."
                if objective.first_visit_bonus
                else "Rewards are rare: if observations are discrete, try --first-visit-bonus 0.1."
            )
        if rollout.agents > 1 and not network.agent_ids:
            tries.append("One policy plays all agents: if their goals differ, try --agent-ids or --policies separate.")
        if network.memory is None:
            tries.append("If one observation is not enough to act on, try --memory gru, or gtrxl for a long reach.")
        if network.gtrxl and not network.gtrxl.qk_norm:
            tries.append("If the cue lies far back, try --gtrxl-qk-norm.")
        tries.append("If a reward soon follows the action that earned it, try a lower --lam or --gamma, such as 0.5.")
        tries.append("If it comes hundreds of steps later, try --gamma 0.999 and more --rollout-steps.")
        now, first = (format_number(float(np.mean(each))) for each in (self._latest, self._random))
        problem = (
            f"After {steps:,} steps the return is {now}, no clear gain on the {first} of the run's first episodes."
        )
        alerts.warn("random-return", " ".join([problem, *tries]))
