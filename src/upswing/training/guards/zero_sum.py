"""Notices a "team" in which one agent's gain is the others' loss, so that its mean reward misleads."""

import numpy as np

from upswing.base.guards import Alerts
from upswing.envs.rollout import Rollout

CANCELLED = 0.5  # The share of a change in an agent's reward that the others' rewards must take back.
# Rewards that run against each other by chance do so less exactly, and not for long.
EXACT, FEW_STEPS, MANY_STEPS = 0.99, 8, 5_000


class ZeroSumCheck:
    """Regresses the sum of the others' rewards on each agent's own, over all the steps that it has seen."""

    def __init__(self, alerts: Alerts) -> None:
        self._alerts, self._sums = alerts, np.zeros((6, 1))

    def see(self, rollout: Rollout, *, averaged: bool = True) -> bool:
        """Whether the agents are opponents. That is a fault if their rewards are `averaged`."""
        # In a game every player is paid at each move, whoever made it.
        paid = rollout.counted | rollout.interface.takes_turns
        own = np.where(paid, rollout.reward, 0)
        others = (own.sum(-1, keepdims=True) - own) * paid
        self._sums = self._sums + np.sum([paid, own, others, own**2, others**2, own * others], axis=(1, 2))

        steps = self._sums[0]
        own, others, own_square, others_square, product = self._sums[1:] / np.maximum(steps, 1)
        variance, opposed = own_square - own**2, own * others - product
        is_exact = opposed**2 > EXACT * variance * (others_square - others**2)
        is_sure = (steps >= np.where(is_exact, FEW_STEPS, MANY_STEPS)) & (variance > 1e-9 * own_square)
        opponents = np.flatnonzero(is_sure & (opposed > CANCELLED * variance))
        if averaged and len(opponents):
            slot, names = opponents[0], rollout.interface.agents
            who = repr(names[slot]) if names else "an agent"
            self._alerts.warn(
                "rewards-cancel",
                f"team_reward averages rewards that cancel: for each 1 that {who} gains, the others together lose "
                f"{opposed[slot] / variance[slot]:.2g}. They are opponents, and the mean does not tell them how to "
                "win. Set team_reward to 0.",
            )
        return bool(len(opponents))
