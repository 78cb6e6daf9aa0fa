"""How well weights that follow no exact rule agree with what each action went on to earn.

Sound estimators differ in their discount, baseline and scale, and some bend the result, as V-trace and AWR do. Yet each
correlates well with GAE at some usual setting, or with its episode's whole return.
"""

from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import GAMMAS, LAMBDAS
from upswing.doctor.experience.step_table import StepTable, distinct
from upswing.doctor.tracing.provenance import Node

EXACT = 1 - 1e-7


class Agreement(NamedTuple):
    """The `correlation` with the nearest sound estimator, and what the weights are `like`, if they are exactly that."""

    correlation: float
    like: Literal["whole returns", "own rewards", "a shuffle"] | None = None


def agreement(table: StepTable, signal: Numbers, head: Node | None) -> Agreement | None:
    """Of advantages, or of the targets of a `head`. None where the steps cannot tell."""
    known, episodes = np.isfinite(signal), table.runs(by_episode=True)
    episode, age = np.zeros((2, len(table)), int)
    for number, run in enumerate(episodes):
        episode[run], age[run] = number, np.arange(len(run))
    gammas, seen, rows = np.array(GAMMAS), signal[known], known & ~table.idle
    own = table.reward[:, None] * gammas ** age[:, None]
    wholes, onwards = np.zeros((2, *own.shape))  # The second is gamma**t times the return, as in the textbook.
    for run in episodes:
        wholes[run], onwards[run] = own[run].sum(0), own[run][::-1].cumsum(0)[::-1]
    if rows.sum() < 16 or not np.ptp(signal[rows]):
        return None
    # An episode's log-probabilities may be averaged.
    whole = _nearest(signal[rows], np.hstack([wholes, wholes / np.bincount(episode)[episode, None]])[rows])
    if abs(whole) > EXACT and len(np.unique(seen)) > 2:
        return Agreement(whole, "whole returns")

    sound = np.hstack([*_estimates(table, head), onwards])
    ranks = np.unique(signal[rows], return_inverse=True)[1].astype(float)
    each = [_nearest(form, sound[rows]) for form in (signal[rows], ranks)]
    each += [whole, _nearest(*(_within(episode[rows], form[rows]) for form in (signal, sound)))]
    correlation = max(each) if max(each) > 0.6 * -min(each) else min(each)
    if _nearest(*(_within(episode[rows], form[rows]) for form in (signal, own))) > max(EXACT, max(each) + 1e-6):
        return Agreement(correlation, "own rewards")
    by_critics = [target - table.values[each, False].own for each, target in table.targets.items() if head is None]
    orders = np.column_stack([sound, *by_critics])
    if known.all() and len(np.unique(seen)) >= 16:
        is_permuted = _correlations(np.sort(seen), np.sort(orders, axis=0)) > EXACT
        if is_permuted.any() and (best := _correlations(seen, orders[:, is_permuted]).max()) < 0.98:
            return Agreement(best, "a shuffle")
    return Agreement(correlation)


def _estimates(table: StepTable, head: Node | None) -> Iterator[Numbers]:
    """`[steps, estimators]`: GAE at all usual settings, on each critic's values and on none."""
    gamma, lam = np.array(list(product(GAMMAS, LAMBDAS))).T
    critics = [(values.own, values.final) for (each, _), values in table.values.items() if head in (None, each)][:3]
    rewards = distinct([table.reward, table.team_reward, table.team_reward / len(set(table.stream))])
    for value, final in np.nan_to_num([*critics, np.zeros((2, len(table)))]):
        futures = distinct([np.where(ends, 0, final) for ends in (table.terminated, table.ended)])
        for future, reward in product(futures, rewards):
            estimates = np.zeros((len(table) + 1, len(gamma)))
            estimates[:-1] = (reward - value)[:, None] + gamma * future[:, None]
            for step in np.flatnonzero(~table.ended)[::-1]:
                estimates[step] += gamma * lam * estimates[table.next[step]]
            yield estimates[:-1, (lam == 1) | value.any()] + (value[:, None] if head else 0)
        yield value[:, None]  # A critic may value the action itself.


def _within(episode: Numbers, values: Numbers) -> Numbers:
    """Standardised in each episode, which may have had an update, and so a scale, of its own."""
    values = values.astype(float)
    for rows in (episode == number for number in np.unique(episode)):
        values[rows] = (values[rows] - values[rows].mean(0)) / (values[rows].std(0) + 1e-12)
    return values


def _correlations(signal: Numbers, others: Numbers) -> Numbers:
    signal, others = signal - signal.mean(), others - others.mean(0)
    return np.nan_to_num(signal @ others / np.linalg.norm(signal) / np.linalg.norm(others, axis=0), posinf=0, neginf=0)


def _nearest(signal: Numbers, others: Numbers) -> float:
    return float(max(_correlations(signal, others), key=abs))
