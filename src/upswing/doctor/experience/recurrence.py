"""Finds the rule that ties each step's number to the next one's.

Within an episode, Monte Carlo and n-step returns, TD errors and GAE, however they are shifted and scaled, all obey

    signal[t] = level + a * reward[t] + b * value[t + 1] + c * value[t] + d * signal[t + 1]

to the last digits of a float32, with gamma = -b / c and lambda = d / gamma. A rule that fits only roughly is no fit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers

PRECISION = 5e-6  # relative to the largest term
SPARE_EQUATIONS = 5
LEAST_SHARE = 0.6  # of the steps. The rest may be the ends of segments, which the env knows nothing of.
MOST_EQUATIONS = 384
TRIALS = 32
VARIANTS = 16
# The usual settings.
GAMMAS = (0.5, 0.8, 0.9, 0.95, 0.96, 0.97, 0.98, 0.99, 0.995, 0.997, 0.999, 1.0)
LAMBDAS = (0.0, 0.8, 0.9, 0.92, 0.95, 0.97, 0.98, 1.0)


class Series(NamedTuple):
    signal: Numbers
    reward: Numbers
    next_value: Numbers
    value: Numbers
    next_signal: Numbers


@dataclass(frozen=True)
class RecurrenceFit:
    """Each coefficient is the best fit followed by variants within its error, so that any formula of them has one too.

    A term that the steps show no need for is exactly 0. `level` includes the `usual_reward`, and `a` is known only
    if `rewards_vary`.
    """

    level: Numbers
    a: Numbers
    b: Numbers
    c: Numbers
    d: Numbers
    usual_reward: float
    rewards_vary: bool
    noise: float
    is_universal: bool  # nearly all steps obey it. Under V-trace only those with an importance weight of 1 do.

    @property
    def gamma(self) -> Numbers:
        if self.c[0]:
            return -self.b / self.c
        return self.d * np.nan if self.b[0] else self.d


def error(estimate: Numbers) -> Numbers:
    """A generous bound on the error of the first entry along the last axis."""
    return 6 * estimate.std(-1) + 1e-6


def is_near(estimate: Numbers, number: float | Numbers) -> bool:
    difference = estimate - number
    return bool(abs(difference[0]) <= error(difference) + 1e-5)


def equations(series: Series, usable: Numbers) -> Numbers:
    """The distinct rows `[signal, reward, next_value, value, next_signal]` in which all is known."""
    table = np.column_stack(series)[usable]
    table = table[np.isfinite(table).all(1)]
    _, firsts = np.unique(table @ np.sqrt([2, 3, 5, 7, 11]), return_index=True)
    return table[np.sort(firsts)[:: len(firsts) // MOST_EQUATIONS + 1]]


def fit_recurrence(table: Numbers) -> RecurrenceFit | None:
    random = np.random.default_rng(0)
    if len(table) < (needed := len(_varying(table)) + 1 + SPARE_EQUATIONS):
        return None
    inliers = _agreeing(table, np.ones(len(table), bool))
    if not inliers.all():
        inliers = _agreeing(table, _best_majority(table, random))
        inliers = _agreeing(table, inliers) if inliers.sum() >= needed else inliers
    rows = table[inliers]
    if len(rows) < max(needed, LEAST_SHARE * len(table)) or len(np.unique(rows[:, 0])) < SPARE_EQUATIONS:
        return None

    columns = _varying(rows)
    if 4 in columns and np.linalg.cond(_design(rows)) > 1e9:
        columns.pop()  # The next signal is itself made of the other terms.
    usual = float(np.median(rows[:, 1]))
    rows = rows - [0, usual, 0, 0, 0]
    while True:
        design = np.column_stack([np.ones(len(rows)), rows[:, columns]])
        inverse = np.linalg.pinv(design, rcond=1e-13)
        best = inverse @ rows[:, 0]
        noise = max((design @ best - rows[:, 0]).std() * 1.5, 1e-7 * np.abs(rows[:, 0]).max())
        variants = best[:, None] + inverse @ random.normal(0, noise, (len(rows), VARIANTS))
        need = np.abs(best[1:]) / (6 * variants[1:].std(1))
        if not columns or need.min() > 1:
            break
        columns.pop(need.argmin())
    if not columns:
        return None
    coefficients = np.zeros((5, 1 + VARIANTS))
    coefficients[[0, *columns]] = np.column_stack([best, variants])
    level, a, b, c, d = coefficients
    rewards_vary, is_universal = bool(np.ptp(rows[:, 1])), len(rows) >= 0.9 * len(table)
    return RecurrenceFit(level, a, b, c, d, usual, rewards_vary, noise, is_universal)


def _varying(table: Numbers) -> list[int]:
    return [column for column in range(1, 5) if len(table) and np.ptp(table[:, column]) > 0]


def _design(table: Numbers) -> Numbers:
    features = table[:, _varying(table)]
    return np.column_stack([np.ones(len(table)), (features - features.mean(0)) / features.std(0)])


def _agreeing(table: Numbers, chosen: Numbers) -> Numbers:
    """The rows that obey the rule of the chosen ones."""
    design = _design(table)
    best = np.linalg.lstsq(design[chosen], table[chosen, 0], rcond=1e-10)[0]
    scales = np.abs(table[chosen][:, _varying(table)]).max(0) / table[:, _varying(table)].std(0)
    # Coefficients that cancel one another must not widen the tolerance without bound.
    largest = np.abs(table[chosen, 0]).max()
    tolerance = PRECISION * min(largest + np.abs(best[1:]) @ scales, 30 * largest)
    return np.abs(design @ best - table[:, 0]) <= tolerance


def _best_majority(table: Numbers, random: np.random.Generator) -> Numbers:
    """Least median of squares: the rows nearest to the best of several rules, each fitted to a few rows."""
    design, signal = _design(table), table[:, 0]
    picks = random.integers(len(table), size=(TRIALS, design.shape[1] + 2))
    rules = np.linalg.pinv(design[picks], rcond=1e-10) @ signal[picks, None]
    misses = np.abs(rules[..., 0] @ design.T - signal)
    limits = np.quantile(misses, LEAST_SHARE, axis=1)
    return misses[limits.argmin()] <= limits.min()
