"""Looks for the rule of a signal: first among sound estimators, and then among the ways to get one wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from upswing.doctor.experience import messages
from upswing.doctor.experience.episode_ends import EpisodeEnds
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import (
    GAMMAS,
    LAMBDAS,
    RecurrenceFit,
    Series,
    equations,
    error,
    fit_recurrence,
    is_near,
)
from upswing.doctor.experience.step_table import StepTable, Values, at, slope_between
from upswing.doctor.tracing.provenance import Node

ENOUGH_FOR_A_MISTAKE = 10


@dataclass(frozen=True)
class EstimatorMatch:
    """A rule, and the `mistake` without which it does not fit."""

    fit: RecurrenceFit
    ends: EpisodeEnds
    signal: Numbers
    head: Node | None
    mistake: messages.Message | None = None


@dataclass(frozen=True)
class StepMap:
    """For each step, where to find its signal, its reward, and the step that it takes credit from."""

    mistake: messages.Message | None
    signal: Numbers
    reward: Numbers
    source: Numbers


class EstimatorSearch:
    """Of advantages if `head` is None, and else of that head's targets, which less its values are advantages too."""

    def __init__(self, table: StepTable, head: Node | None = None) -> None:
        self._table, self._head, self._own = table, head, np.arange(len(table))
        self.had_enough = False  # steps, so that the lack of a match means something
        blank = np.zeros(len(table))
        self._signals = _distinct([*table.weights.values()]) if head is None else [table.targets[head]]
        critics = [(key[0], values) for key, values in table.values.items() if head in (None, key[0])][:3]
        self._critics = critics if head else [*critics, (None, Values(blank, blank, blank, blank[:0]))]
        self._rewards = _distinct([table.reward, table.team_reward, table.reward.clip(-1, 1), np.sign(table.reward)])

    def as_it_stands(self) -> EstimatorMatch | None:
        layout = StepMap(None, self._own, self._own, self._table.next)
        # What passes for scaled rewards might be the returns themselves, which would leave no term for the future.
        scaled = (each for each in self._matches(layout, self._table.scaled) if each.fit.b[0] or each.fit.d[0])
        match = next(
            (each for each in chain(self._matches(layout, self._rewards), scaled) if _discounts(each.fit)), None
        )
        # Within an episode, the sum of the past is minus that of the future, plus a constant.
        if match is not None and is_near(match.fit.d, 1) and match.ends.reward_sign() < 0 and not match.ends.are_cut():
            return self.with_a_mistake()
        return match

    def with_a_mistake(self) -> EstimatorMatch | None:
        for layout in self._mistaken_layouts():
            for match in self._matches(layout, self._rewards[:1]):
                fit, sign = match.fit, match.ends.reward_sign() or -np.sign(match.fit.c[0])
                if layout.mistake in (messages.SHIFTED, messages.SHIFTED_REWARDS) and not fit.is_universal:
                    continue
                if layout.mistake is messages.SHIFTED_REWARDS and not fit.a[0]:
                    continue
                if _discounts(fit) and sign > 0 and (fit.d[0] or (fit.c[0] and layout.source is self._table.next)):
                    return match
        return None

    def is_shuffled(self) -> bool:
        """Whether the signal holds the numbers of a sound estimator, but at other steps."""
        if not self._table.sure.all():
            return False
        for signal in self._signals:
            known = np.isfinite(signal)
            seen = signal[known]
            if len(np.unique(seen)) < 16:
                continue
            for sound in self._sound_signals():
                if known.all() and slope_between(np.sort(sound), np.sort(seen)) > 0:
                    return bool(np.corrcoef(sound, seen)[0, 1] < 0.98)
                for form in (sound, *((sound - sound.mean()) / sound.std(ddof=ddof) for ddof in (0, 1))):
                    rounding, ordered = 4e-6 * np.abs(form).max(), np.sort(form)
                    nearest = ordered[np.searchsorted(ordered, seen - rounding).clip(max=len(form) - 1)]
                    if (np.abs(nearest - seen) <= rounding).mean() > 0.9:
                        return bool((np.abs(form[known] - seen) <= rounding).mean() < 0.5)
        return False

    def _matches(self, layout: StepMap, rewards: list[Numbers]) -> Iterator[EstimatorMatch]:
        table = self._table
        inside = ~table.ended & ~table.idle
        # A cut that is one step off should not spoil the fit, if there are steps to spare.
        clear = inside & (at(table.ended, table.next) != 1) & (at(table.ended, table.previous) != 1)
        usable = clear if clear.sum() >= 24 else inside
        for signal, (head, values), reward in product(self._signals, self._critics, rewards):
            signal = at(signal, layout.signal) - (values.own if self._head else 0)
            next_signal = at(signal, layout.source)
            if (layout.source >= 0).mean() < 0.2:  # A loop that learns after every step has no trace.
                next_signal = np.zeros(len(table))
            following = (
                at(values.own, layout.source) if layout.mistake is messages.FLATTENED_BATCH else values.following
            )
            series = Series(signal, at(reward, layout.reward), following, values.own, next_signal)
            rows = equations(series, usable)
            self.had_enough |= len(rows) >= ENOUGH_FOR_A_MISTAKE
            if (fit := fit_recurrence(rows)) is not None:
                ends = EpisodeEnds(table, series, values.final, values.unmatched, fit)
                yield EstimatorMatch(fit, ends, signal, head if fit.c[0] else None, layout.mistake)

    def _mistaken_layouts(self) -> Iterator[StepMap]:
        table, own = self._table, self._own
        yield StepMap(messages.FORWARDS, own, own, table.previous)
        for runs in (table.runs(by_episode=False), table.runs(by_episode=True), [own]):
            mirror = own.copy()
            for run in runs:
                mirror[run] = run[::-1]
            yield StepMap(messages.REVERSED, mirror, own, table.next)
            yield StepMap(messages.FORWARDS, mirror, own, table.previous)
        if not table.sure.all():
            return
        if len(set(table.stream)) > 1:
            for mistake in (messages.FLATTENED_BATCH, messages.SUM_ACROSS_ENVS):
                yield StepMap(mistake, own, own, np.append(own[1:], -1))
        for neighbour in (table.next, table.previous):
            yield StepMap(messages.SHIFTED, neighbour, own, table.next)
            yield StepMap(messages.SHIFTED_REWARDS, own, neighbour, table.next)

    def _sound_signals(self) -> Iterator[Numbers]:
        table = self._table
        for critic, target in table.targets.items():
            advantage = target - table.values[critic, False].own
            if self._head is None and np.isfinite(advantage).all():
                yield advantage
        gamma, lam = np.array(list(product(GAMMAS, LAMBDAS))).T
        for head, values in [self._critics[0], *self._critics[1:][-1:]]:
            final = np.where(table.terminated, 0, np.nan_to_num(values.final))
            rewards = _distinct([table.reward, table.team_reward])
            rewards += [reward / len(set(table.stream)) for reward in rewards[1:]]
            for future, reward in product(_distinct([final, np.where(table.ended, 0, final)]), rewards):
                signals = np.zeros((len(table) + 1, len(gamma)))
                signals[:-1] = (reward - values.own)[:, None] + gamma * future[:, None]
                for step in np.flatnonzero(~table.ended)[::-1]:
                    signals[step] += gamma * lam * signals[table.next[step]]
                signals = signals[:-1] + (values.own[:, None] if self._head else 0)
                if np.isfinite(signals).all():
                    yield from signals.T[(lam == 1) | (head is not None)]


def _discounts(fit: RecurrenceFit) -> bool:
    return bool(-error(fit.d) <= fit.d[0] <= 1 + error(fit.d))


def _distinct(arrays: list[Numbers]) -> list[Numbers]:
    kept: list[Numbers] = []
    for array in arrays:
        if np.isfinite(array).any() and not any(np.array_equal(array, other, equal_nan=True) for other in kept):
            kept.append(array)
    return kept
