"""Limits on the mean sum of a measure over an episode, by a Lagrange multiplier for each.

Rewards are charged `multiplier * measure`. The multiplier follows the excess under proportional and integral control
(Stooke et al. 2020), in its logarithm, so that the units of neither reward nor measure matter.
"""

import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from upswing.agents.sources.protocol import Episode
from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.envs.rollout import Rollout
from upswing.objectives.samples import Transitions

MARGIN = 0.02  # Training aims this share under a limit.
REACH = -5.0, 7.0  # Of the integral. At 0, the first episodes' charges would vary as much as their returns.
PROPORTIONAL, INTEGRAL, LARGEST_STEP = 2.5, 80.0, 0.15  # The integral's gain is for the whole budget.
OPENING = -0.5, 15.0  # The logarithm's ceiling, and its rise over the budget. Charges that come at once stop learning.
USUAL_UPDATES = 500  # In a budget, where there is none.
SMOOTHING, MOST_EPISODES = 0.3, 1000


@dataclass
class Multiplier:
    unit: float = 0.0  # Of reward for each of the measure; 0 until an episode has had any of it.
    integral: float = 0.0
    excess: float = 0.0  # Smoothed, and as a share of the limit.
    variance: float = 0.0  # Of episodes' sums.
    event: float = 0.0  # The usual size of a sum that is not 0.
    ceiling: float = OPENING[0]
    is_regular: bool = False  # Whether the env gives the measure also when nothing has happened.

    @property
    def value(self) -> float:
        return self.unit * math.exp(min(self.integral + PROPORTIONAL * self.excess, self.ceiling))

    def follow(self, sums: np.ndarray, limit: float, gain: float) -> None:
        """Noise counts as a part of the limit's size, so that a rare cost is not clipped away when it comes."""
        if sums.any():
            self.event += (SMOOTHING if self.event else 1) * (float(np.abs(sums[sums != 0]).mean()) - self.event)
        error = float(sums.mean()) - limit + MARGIN * abs(limit)
        size = abs(limit) + max(math.sqrt(self.variance / len(sums)), self.event / len(sums))
        excess = min(max(error / size, -1.0), 1.0)
        self.variance += SMOOTHING * (float(sums.var()) - self.variance)
        self.excess += SMOOTHING * (excess - self.excess)
        self.integral = min(max(self.integral + gain * excess, REACH[0]), REACH[1], self.ceiling)


class Lagrangian:
    """A reward transform. Let it `see` each rollout first."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        self._limits, self.multipliers = limits, {name: Multiplier() for name in limits}
        self._gain = self._progress = 0.0  # The gain has been gathered since episodes last ended.

    def see(self, rollout: Rollout, ended: Sequence[Episode], progress: float) -> None:
        """The gain falls as the learning rate does, since a policy that follows more slowly would overshoot."""
        share, self._progress = progress - self._progress, progress
        share = share if share > 0 else 1 / USUAL_UPDATES
        self._gain += INTEGRAL * share * max(0.1, 1 - progress)
        ended = ended[-MOST_EPISODES:]
        if ended:
            require_measured(self._limits, rollout.measures.columns)
        for name, multiplier in self.multipliers.items():
            _require_finite(name, rollout.measures.of(name), rollout)
            if not multiplier.is_regular and name in (measures := rollout.measures).columns:
                given = measures.given[..., measures.columns[name]][rollout.counted]
                multiplier.is_regular = bool(given.all() or (given & (measures.of(name)[rollout.counted] == 0)).any())
            sums = np.array([episode.info_sum.get(name, 0.0) for episode in ended])
            if not multiplier.unit and sums.any():
                returns = np.array([episode.total for episode in ended])
                multiplier.unit = _spread(returns) / max(_spread(sums), abs(self._limits[name]) / 10)
            multiplier.ceiling += OPENING[1] * share
            if ended and multiplier.unit:
                multiplier.follow(sums, self._limits[name], min(self._gain, LARGEST_STEP))
        self._gain *= not ended

    def __call__(self, steps: Transitions) -> Tensor:
        charges = (each.value * steps.info(name) for name, each in self.multipliers.items())
        return steps.reward - sum(charges) / steps.reward_unit

    @property
    def metrics(self) -> dict[str, float]:
        return {f"multiplier/{name}": each.value for name, each in self.multipliers.items()}

    def state(self) -> dict[str, Any]:
        each = [dataclasses.asdict(each) for each in self.multipliers.values()]
        return {"gain": self._gain, "progress": self._progress, "each": each}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._gain, self._progress = state["gain"], state["progress"]
        self.multipliers = {name: Multiplier(**own) for name, own in zip(self._limits, state["each"], strict=True)}


def require_measured(limits: Collection[str], known: Collection[str]) -> None:
    for name in (name for name in limits if name not in known):
        close = difflib.get_close_matches(name, known, n=1)
        has = f"It has {', '.join(map(repr, list(known)[:12]))}." if known else "It has no numbers."
        raise ConfigError(
            f"There is a limit on {name!r}, but the env's info has had no such number. "
            f"{f'Did you mean {close[0]!r}?' if close else has} A rare cost must be there in each step, as 0 at least."
        )


def _spread(values: np.ndarray) -> float:
    """Their deviation, or failing that their size, or 1."""
    return float(values.std() if np.ptp(values) else abs(values[0])) or 1.0


def _require_finite(name: str, costs: np.ndarray, rollout: Rollout) -> None:
    if (bad := ~np.isfinite(costs) & rollout.counted).any():
        at = tuple(np.argwhere(bad)[0].tolist())
        message = f"info[{name!r}] is {costs[at]:g} {rollout.at_step(*at)}, so it cannot be held under a limit."
        raise GuardError(Finding("non-finite", message))
