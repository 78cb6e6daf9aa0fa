"""The trainer's guards: what stops an update, and what only deserves a warning."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.engines.interface import Engine
from upswing.envs.rollout import Rollout
from upswing.nn.inputs import UserEncoder
from upswing.nn.protocols import UserMemory

COLLAPSED_ENTROPY, IDLE_CRITIC, FEW_SAMPLES = 0.01, 0.02, 0.05
BF16_SLACK = 200  # How much more two passes may differ by rounding, with 8 bits of mantissa.
PATIENCE = 20_000  # Steps before any verdict on a run that has stalled,
CRITIC_PATIENCE = 300  # and updates before one on its critic.


def check_rescoring(engine: Engine, rollout: Rollout) -> None:
    """Before any update, learning must find the log-probabilities that acting did, or every ratio is noise."""
    acted, rescored = rollout.log_prob, engine.log_probs(rollout).numpy(force=True)
    slack = BF16_SLACK if getattr(engine, "bf16", False) else 1
    differs = ~np.isclose(rescored, acted, rtol=1e-3 * slack, atol=2e-4 * slack) & rollout.counted
    if not differs.any():
        return
    at = tuple(np.argwhere(differs)[0].tolist())
    own = [
        f"{name} ({type(module.module if isinstance(module, UserEncoder) else module.cell).__name__})"
        for name, module in engine.policy.named_modules()
        if isinstance(module, UserEncoder | UserMemory)
    ]
    advice = "Was the policy changed while it acted?"
    if own:
        advice = (
            f"Look in {' and '.join(own)} for dropout that ignores eval mode, statistics over the batch, noise, "
            "or state kept outside the state tuple."
        )
    message = (
        f"Acting and learning disagree: an action {rollout.at_step(*at)} had log-probability {acted[at]:.5g}, and "
        f"the same weights now give {rescored[at]:.5g}. {advice}"
    )
    raise GuardError(Finding("train-mode", message))


class Health:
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
        if not on_policy:
            return  # Recorded rewards never rise, however well it learns.
        # The reward for each step speaks for episodes that are long, or never end.
        latest = {**metrics, "reward": float(rollout.reward.mean(where=rollout.counted))} if not self._improved else {}
        for name in sorted({"return", "reward", "entropy"} & latest.keys()):
            first = self._first.setdefault(name, latest[name])
            self._improved |= name != "entropy" and latest[name] > first + 0.1 * abs(first)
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
                f"The reward has been {low:g} on all {steps:,} steps, so it carries no information and nothing can "
                "be learnt. Check the env's reward, or shape it if the goal is never reached.",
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
