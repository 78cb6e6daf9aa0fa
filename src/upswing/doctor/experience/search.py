"""Looks for the rule of a signal: first among sound estimators, and then among the ways to get one wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from upswing.doctor.experience.ends import Ends
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import GAMMAS, LAMBDAS, Law, Series, equations, error, fit, is_near
from upswing.doctor.experience.sheet import Sheet, Values, at, slope_between
from upswing.doctor.provenance import Node

ENOUGH_FOR_A_SLIP = 10


@dataclass(frozen=True)
class RuleFit:
    """A rule, and the `slip` without which it does not fit."""

    law: Law
    ends: Ends
    signal: Numbers
    head: Node | None
    slip: str | None = None


@dataclass(frozen=True)
class StepMap:
    """For each step, where to find its signal, its reward, and the step that it takes credit from."""

    slip: str | None
    signal: Numbers
    reward: Numbers
    source: Numbers


class RuleSearch:
    """Of advantages if `head` is None, and else of that head's targets, which less its values are advantages too."""

    def __init__(self, sheet: Sheet, head: Node | None = None) -> None:
        self._sheet, self._head, self._own = sheet, head, np.arange(len(sheet))
        self.had_enough = False  # steps, so that the lack of a match means something
        blank = np.zeros(len(sheet))
        self._signals = _distinct([*sheet.weights.values()]) if head is None else [sheet.targets[head]]
        critics = [(key[0], values) for key, values in sheet.values.items() if head in (None, key[0])][:3]
        self._critics = critics if head else [*critics, (None, Values(blank, blank, blank, blank[:0]))]
        self._rewards = _distinct([sheet.reward, sheet.team_reward, sheet.reward.clip(-1, 1), np.sign(sheet.reward)])

    def as_it_stands(self) -> RuleFit | None:
        layout = StepMap(None, self._own, self._own, self._sheet.next)
        # What passes for scaled rewards might be the returns themselves, which would leave no term for the future.
        scaled = (each for each in self._matches(layout, self._sheet.scaled) if each.law.b[0] or each.law.d[0])
        match = next(
            (each for each in chain(self._matches(layout, self._rewards), scaled) if _discounts(each.law)), None
        )
        # Within an episode, the sum of the past is minus that of the future, plus a constant.
        if match is not None and is_near(match.law.d, 1) and match.ends.reward_sign() < 0 and not match.ends.are_cut():
            return self.with_a_slip()
        return match

    def with_a_slip(self) -> RuleFit | None:
        for layout in self._slips():
            for match in self._matches(layout, self._rewards[:1]):
                law, sign = match.law, match.ends.reward_sign() or -np.sign(match.law.c[0])
                if layout.slip in ("shifted", "shifted rewards") and not law.is_universal:
                    continue
                if layout.slip == "shifted rewards" and not law.a[0]:
                    continue
                if _discounts(law) and sign > 0 and (law.d[0] or (law.c[0] and layout.source is self._sheet.next)):
                    return match
        return None

    def is_shuffled(self) -> bool:
        """Whether the signal holds the numbers of a sound estimator, but at other steps."""
        for signal in self._signals if self._sheet.sure.all() else ():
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

    def _matches(self, layout: StepMap, rewards: list[Numbers]) -> Iterator[RuleFit]:
        sheet = self._sheet
        inside = ~sheet.ended & ~sheet.idle
        # A cut that is one step off should not spoil the fit, if there are steps to spare.
        clear = inside & (at(sheet.ended, sheet.next) != 1) & (at(sheet.ended, sheet.previous) != 1)
        usable = clear if clear.sum() >= 24 else inside
        for signal, (head, values), reward in product(self._signals, self._critics, rewards):
            signal = at(signal, layout.signal) - (values.own if self._head else 0)
            next_signal = at(signal, layout.source)
            if (layout.source >= 0).mean() < 0.2:  # A loop that learns after every step has no trace.
                next_signal = np.zeros(len(sheet))
            following = at(values.own, layout.source) if layout.slip == "across streams" else values.following
            series = Series(signal, at(reward, layout.reward), following, values.own, next_signal)
            table = equations(series, usable)
            self.had_enough |= len(table) >= ENOUGH_FOR_A_SLIP
            if (law := fit(table)) is not None:
                ends = Ends(sheet, series, values.final, values.strays, law)
                yield RuleFit(law, ends, signal, head if law.c[0] else None, layout.slip)

    def _slips(self) -> Iterator[StepMap]:
        sheet, own = self._sheet, self._own
        yield StepMap("forwards", own, own, sheet.previous)
        for runs in (sheet.runs(by_episode=False), sheet.runs(by_episode=True), [own]):
            mirror = own.copy()
            for run in runs:
                mirror[run] = run[::-1]
            yield StepMap("reversed", mirror, own, sheet.next)
            yield StepMap("forwards", mirror, own, sheet.previous)
        if not sheet.sure.all():
            return
        if len(set(sheet.stream)) > 1:
            for slip in ("across streams", "across envs"):
                yield StepMap(slip, own, own, np.append(own[1:], -1))
        for neighbour in (sheet.next, sheet.previous):
            yield StepMap("shifted", neighbour, own, sheet.next)
            yield StepMap("shifted rewards", own, neighbour, sheet.next)

    def _sound_signals(self) -> Iterator[Numbers]:
        sheet = self._sheet
        for critic, target in sheet.targets.items() if self._head is None else ():
            if np.isfinite(advantage := target - sheet.values[critic, False].own).all():
                yield advantage
        gamma, lam = np.array(list(product(GAMMAS, LAMBDAS))).T
        for head, values in [self._critics[0], *self._critics[1:][-1:]]:
            final = np.where(sheet.terminated, 0, np.nan_to_num(values.final))
            rewards = _distinct([sheet.reward, sheet.team_reward])
            rewards += [reward / len(set(sheet.stream)) for reward in rewards[1:]]
            for future, reward in product(_distinct([final, np.where(sheet.ended, 0, final)]), rewards):
                signals = np.zeros((len(sheet) + 1, len(gamma)))
                signals[:-1] = (reward - values.own)[:, None] + gamma * future[:, None]
                for step in np.flatnonzero(~sheet.ended)[::-1]:
                    signals[step] += gamma * lam * signals[sheet.next[step]]
                signals = signals[:-1] + (values.own[:, None] if self._head else 0)
                if np.isfinite(signals).all():
                    yield from signals.T[(lam == 1) | (head is not None)]


def _discounts(law: Law) -> bool:
    return bool(-error(law.d) <= law.d[0] <= 1 + error(law.d))


def _distinct(arrays: list[Numbers]) -> list[Numbers]:
    kept: list[Numbers] = []
    for array in arrays:
        if np.isfinite(array).any() and not any(np.array_equal(array, other, equal_nan=True) for other in kept):
            kept.append(array)
    return kept
