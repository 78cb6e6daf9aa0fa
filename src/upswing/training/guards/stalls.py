"""Warns of a run that goes on but is not learning, with the likely cause."""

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

COLLAPSED_ENTROPY, IDLE_CRITIC, FEW_SAMPLES = 0.01, 0.02, 0.05
PATIENCE = 20_000  # Steps before any warning about a run that has stalled,
CRITIC_PATIENCE = 300  # and updates before one on its critic.
EPISODES, FEWEST_EPISODES = 100, 10
FIRST_UPDATES = 20  # Episodes that end within this many updates count as the first ones.
CLEAR_RISE = 4.0  # In standard errors. It is tested at every update, so it must be rare by chance.
SOONEST, LATEST = 50_000, 500_000  # Steps. Between them, the warning comes halfway through the schedules.
SPARSE = 0.02


class HealthMonitor:
    """Watches the metrics for runs that go on but cannot be learning. A rising return clears them."""

    def __init__(self, alerts: Alerts | None = None, *, contested: bool = False) -> None:
        """In a `contested` env the opponent improves too, so a return that stays level is no fault."""
        self.alerts, self.contested = alerts or Alerts(), contested
        self._first: dict[str, float] = {}
        self._rewards = math.inf, -math.inf
        self._terminated = self._improved = self._critic_worked = False

    def state(self) -> dict[str, Any]:
        """Without it, a resumed run that has already learnt would look like one that cannot."""
        flags = {"terminated": self._terminated, "improved": self._improved, "critic_worked": self._critic_worked}
        return {"first": self._first, "rewards": self._rewards, **flags}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._first, self._rewards = state["first"], state["rewards"]
        self._terminated, self._improved = state["terminated"], state["improved"]
        self._critic_worked = state["critic_worked"]

    def see(self, rollout: Rollout, metrics: Mapping[str, float], *, on_policy: bool = True) -> None:
        if metrics.get("effective_samples", 1) < FEW_SAMPLES:
            self.alerts.warn(
                "few-samples",
                f"The weights leave an effective sample size of {metrics['effective_samples']:.1%} of the replay, so "
                "the policy imitates a few lucky steps. Raise beta, or lower max_weight.",
            )
        if self._improved or not on_policy:  # Recorded rewards never rise, however well it learns.
            return
        # The reward for each step speaks for episodes that are long, or never end.
        latest = {**metrics, "reward": float(rollout.reward.mean(where=rollout.counted))}
        for name in sorted({"return", "reward", "entropy"} & latest.keys()):
            first = self._first.setdefault(name, latest[name])
            if name != "entropy" and latest[name] > first + 0.1 * abs(first):
                self._improved = True
        if not self._improved:
            self._see_stall(rollout, metrics, metrics.get("action_std"))

    def _see_stall(self, rollout: Rollout, metrics: Mapping[str, float], std: float | None) -> None:
        reward, steps = rollout.reward[rollout.counted], metrics["steps"]
        self._rewards = low, high = min(self._rewards[0], reward.min()), max(self._rewards[1], reward.max())
        self._terminated |= bool(rollout.terminated.any())
        self._critic_worked |= metrics.get("explained_variance", 1) > IDLE_CRITIC
        if steps < PATIENCE:
            return
        # A constant reward other than 0 still teaches an agent whose actions can end the episode.
        if low == high and (low == 0 or not self._terminated):
            self.alerts.warn(
                "constant-reward",
                f"The reward has been {low:g} on all {steps:,} steps, so it has taught nothing yet. If the goal "
                "has not been reached, raise entropy_weight, try another seed, or shape the reward. Otherwise check "
                "the env's reward.",
            )
        elif self.contested:
            return
        elif self._has_collapsed(metrics["entropy"], std):
            self.alerts.warn(
                "entropy-collapse",
                f"The entropy fell from {self._first['entropy']:.3g} to {metrics['entropy']:.3g} while the return did "
                "not rise, so the policy no longer explores. Raise entropy_weight, or lower the learning rate.",
            )
        elif metrics["updates"] >= CRITIC_PATIENCE and not self._critic_worked:
            self.alerts.warn(
                "idle-critic",
                f"After {steps:,} steps the critic explains none of the returns' variance, and the return has not "
                "risen. The observation may lack what decides the reward: try memory, or more inputs.",
            )

    def _has_collapsed(self, entropy: float, std: float | None) -> bool:
        """A policy that began with little noise, as a clone of a rule does, has lost none."""
        if std is None:
            return entropy < COLLAPSED_ENTROPY * self._first["entropy"]
        return std < COLLAPSED_ENTROPY and entropy < self._first["entropy"] - 1


class PlateauCheck:
    """Compares the latest episodes with a new policy's first ones, until they are clearly better."""

    def __init__(self) -> None:
        self.is_watching = True
        self._first_returns: list[float] = []
        self._latest_returns: list[float] = []

    def state(self) -> dict[str, Any]:
        return {"is_watching": self.is_watching, "random": self._first_returns, "latest": self._latest_returns}

    def load_state(self, state: Mapping[str, Any] | None) -> None:
        state = state or {"is_watching": False, "random": [], "latest": []}
        self.is_watching, self._first_returns, self._latest_returns = (
            state["is_watching"],
            [*state["random"]],
            [*state["latest"]],
        )

    def is_stuck(self, ended: Sequence[Episode], metrics: Mapping[str, float], progress: float) -> bool:
        """Take in one update's episodes. It says yes once at most."""
        if not self.is_watching:
            return False
        returns = [episode.total for episode in ended]
        if len(self._first_returns) < EPISODES and metrics["updates"] <= FIRST_UPDATES:
            self._first_returns += returns[:: 1 + len(returns) // (10 * EPISODES)]
            return False
        self._latest_returns = (self._latest_returns + returns)[-max(EPISODES, min(len(returns), 10 * EPISODES)) :]
        if min(len(self._first_returns), len(self._latest_returns)) < FEWEST_EPISODES:
            self.is_watching = len(self._first_returns) >= FEWEST_EPISODES
            return False
        error = math.sqrt(sum(np.var(each) / len(each) for each in (self._first_returns, self._latest_returns)))
        has_risen = np.mean(self._latest_returns) - np.mean(self._first_returns) > CLEAR_RISE * error
        is_due = metrics["steps"] >= (SOONEST if progress >= 0.5 else LATEST) and metrics["updates"] > FIRST_UPDATES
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
            tries.append("If one observation is not enough to act on, try --memory auto.")
        if network.gtrxl and not network.gtrxl.qk_norm:
            tries.append("If the cue lies far back, try --gtrxl-qk-norm.")
        if objective.gamma:
            tries.append(
                "If a reward soon follows the action that earned it, try a lower --lam or --gamma, such as 0.5."
            )
        tries.append("If a reward comes hundreds of steps late, try --gamma 0.999 and more --rollout-steps.")
        now, first = (format_number(float(np.mean(each))) for each in (self._latest_returns, self._first_returns))
        problem = (
            f"After {steps:,} steps the return is {now}, no clear gain on the {first} of the run's first episodes."
        )
        alerts.warn("random-return", " ".join([problem, *tries]))
