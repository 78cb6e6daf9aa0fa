"""The values that a sweep tries for each setting."""

import itertools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from upswing.base.errors import ConfigError
from upswing.base.settings import checked
from upswing.objectives import AWR, IMPALA, PPO, Cloning, Objective, Reinforce

FORMS = "Give a list of choices, such as [0.9, 0.99], or a range, such as {low = 1e-4, high = 1e-2, log = true}."

SHARED: dict[str, Any] = {
    "lr": {"low": 1e-4, "high": 1e-2, "log": True},
    "gamma": [0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "entropy_weight": {"low": 1e-5, "high": 0.1, "log": True},
    "rollout_steps": [16, 32, 64, 128, 256],
}
LAM = [0.5, 0.8, 0.9, 0.95, 0.98, 1.0]
STOCK: dict[type, dict[str, Any]] = {
    PPO: SHARED | {"lam": LAM, "epochs": [2, 4, 6, 10], "minibatches": [2, 4, 8, 16], "clip": [0.1, 0.2, 0.3, 0.4]},
    IMPALA: SHARED | {"lam": LAM, "minibatches": [1, 2, 4], "rollout_steps": [8, 16, 32, 64]},
    AWR: SHARED | {"lam": LAM, "beta": {"low": 0.2, "high": 5.0, "log": True}, "batches": [16, 32, 64, 128]},
    Reinforce: SHARED | {"minibatches": [1, 2, 4, 8]},
    Cloning: {"lr": SHARED["lr"], "epochs": [2, 4, 8, 16], "minibatches": [4, 8, 16]},
    Objective: SHARED,
}


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    @property
    def examples(self) -> list[Any]:
        """If a setting takes these, it takes whatever is drawn."""
        return self.values

    def distribution(self, optuna: Any) -> Any:
        """It is over places in the list. Numbers in order have neighbours, which a search can make use of."""
        if all(isinstance(value, numbers.Real) for value in self.values) and self.values == sorted(self.values):
            return optuna.distributions.IntDistribution(0, len(self.values) - 1)
        return optuna.distributions.CategoricalDistribution(range(len(self.values)))

    def value(self, drawn: Any) -> Any:
        return self.values[drawn]


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool

    @property
    def examples(self) -> list[Any]:
        return [self.low, self.high]

    def distribution(self, optuna: Any) -> Any:
        kind = optuna.distributions.IntDistribution if self.whole else optuna.distributions.FloatDistribution
        return kind(self.low, self.high, log=self.log)

    def value(self, drawn: Any) -> Any:
        """Rounded to about three digits, so that what is printed is exactly what was run."""
        if self.whole:
            return drawn
        width = min(drawn, self.high - self.low) if self.log else self.high - self.low
        return min(max(round(drawn, 2 - math.floor(math.log10(width))), self.low), self.high)


Axis = Choices | Range


def grid(space: Mapping[str, Axis], most: int) -> list[dict[str, int]]:
    """Every draw that `space` allows, unless there are more than `most`."""
    counts = [len(axis.values) for axis in space.values() if isinstance(axis, Choices)]
    if len(counts) < len(space) or math.prod(counts) > most:
        return []
    return [dict(zip(space, places, strict=True)) for places in itertools.product(*map(range, counts))]


def stock_space(objective: Objective) -> dict[str, Any]:
    """That of the nearest stock objective, as a user would write it."""
    return next(STOCK[kind] for kind in type(objective).__mro__ if kind in STOCK)


def read_axis(name: str, written: Any, *, whole: bool) -> Axis:
    """`whole` says that the setting takes only whole numbers."""
    if isinstance(written, list) and written:
        return Choices(written)
    if not isinstance(written, Mapping) or not {"low", "high"} <= written.keys() <= {"low", "high", "log"}:
        raise ConfigError(f"{name} is {written!r}, which cannot be searched. {FORMS}")
    log = checked(f"log of {name}", written.get("log", False), bool)
    low = checked(f"low of {name}", written["low"], int if whole else float, **{"above": 0} if log else {})
    return Range(low, checked(f"high of {name}", written["high"], int if whole else float, above=low), log, whole)
