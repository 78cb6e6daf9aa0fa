"""Warnings about a run whose reward teaches nothing, or whose model has stopped saying different things."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from upswing.base.guards import Alerts
from upswing.text.training import DIVERSITY, check_diversity
from upswing.text.tuning.episodes import Episodes

CONSTANT_AFTER, COLLAPSED_AFTER = 5, 10  # Steps in a row.
ONE_TEXT_SHARE = 0.9
LEARNT_SHARE = 0.75  # Of the way from the first step's mean reward to the highest reward so far.


class HealthCheck:
    """Where a prompt has one right answer, diversity falls and rewards grow equal as it is learnt. That is no fault.

    A reward that is a network can be fooled by a few texts, so under one that `can_be_gamed`, any such fall is named.
    """

    def __init__(self, alerts: Alerts, *, can_be_gamed: bool) -> None:
        self._alerts, self._can_be_gamed = alerts, can_be_gamed
        self._first: dict[str, float] = {}
        self._constant_steps = self._alike_steps = 0
        self._highest: float | None = None
        self._applied: list[str] = []

    def check(
        self,
        step: int,
        steps: int,
        episodes: Episodes,
        rewards: Tensor,
        parts: Mapping[str, Tensor],
        metrics: Mapping[str, Any],
    ) -> None:
        """After `step` of `steps`, whose episodes got the `rewards [groups, size]`."""
        self._applied += [name for name, part in parts.items() if name not in self._applied and not part.isnan().all()]
        if step >= min(CONSTANT_AFTER, steps):
            for name in parts.keys() - self._applied:
                message = (
                    f"In {step:,} steps, {name.removeprefix('reward/')} has only returned None. Does it lack a return?"
                )
                self._alerts.warn("unused-reward", message)
        if "reward" not in metrics:
            return
        self._first = {name: metrics[name] for name in (*DIVERSITY, "reward")} | self._first
        lowest, highest = rewards.nan_to_num(torch.inf).amin(1), rewards.nan_to_num(-torch.inf).amax(1)
        self._highest = max(float(highest.max()), -torch.inf if self._highest is None else self._highest)
        start = self._first["reward"]
        is_learnt = metrics["reward"] - start > LEARNT_SHARE * (self._highest - start) > 0

        self._constant_steps = self._constant_steps + 1 if (highest <= lowest).all() and not is_learnt else 0
        if self._constant_steps >= min(CONSTANT_AFTER, steps):
            self._alerts.warn(
                "constant-reward",
                f"For {self._constant_steps} steps up to step {step:,}, the reward was constant: all completions of a "
                f"prompt got the same, such as {float(rewards[0, 0]):.4g} for {episodes.texts[0]!r}. "
                "Unless there is nothing left to learn, give partial credit, or raise group_size or temperature.",
            )
        advice = "Raise kl_weight, or lower lr."
        if self._can_be_gamed:
            check_diversity(self._alerts, f"step {step:,}", metrics, self._first, advice)
        ((text, count),) = Counter(episodes.texts).most_common(1)
        is_stuck = count >= ONE_TEXT_SHARE * len(episodes.texts) and not is_learnt and metrics["reward"] < self._highest
        self._alike_steps = self._alike_steps + 1 if is_stuck else 0
        if self._alike_steps >= COLLAPSED_AFTER:
            self._alerts.warn(
                "collapse",
                f"For {self._alike_steps} steps up to step {step:,}, nearly every prompt got the answer {text!r:.100}, "
                f"for a mean reward of {metrics['reward']:.3g} where others have earned {self._highest:.3g}: the model "
                f"has collapsed onto one text. {advice}",
            )

    def state(self) -> dict[str, Any]:
        counts = {"constant_steps": self._constant_steps, "alike_steps": self._alike_steps}
        return {"first_step": self._first, "highest_reward": self._highest, "applied": self._applied, **counts}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._first, self._constant_steps = state["first_step"], state["constant_steps"]
        self._highest, self._alike_steps = state.get("highest_reward"), state.get("alike_steps", 0)
        self._applied = list(state.get("applied", ()))
