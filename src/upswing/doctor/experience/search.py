"""Looks for the rule of a signal: first among sound estimators, and then among the ways to get one wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from upswing.doctor.experience import messages
from upswing.doctor.experience.episode_ends import EpisodeEnds
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import RecurrenceFit, Series, equations, error, fit_recurrence, is_near
from upswing.doctor.experience.step_table import StepTable, Values, at, distinct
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
    moves_values: bool = False  # the next value comes from there too


class EstimatorSearch:
    """Of advantages if `head` is None, and else of that head's targets, which less its values are advantages too."""

    def __init__(self, table: StepTable, head: Node | None = None) -> None:
        self.table, self.head, self._own = table, head, np.arange(len(table))
        self.had_enough = False  # steps, so that the lack of a match means something
        blank = np.zeros(len(table))
        self.signals = distinct([*table.weights.values()]) if head is None else [table.targets[head]]
        critics = [(key[0], values) for key, values in table.values.items() if head in (None, key[0])][:3]
        self._critics = critics if head else [*critics, (None, Values(blank, blank, blank, blank[:0]))]
        self._rewards = distinct([table.reward, table.team_reward, table.reward.clip(-1, 1), np.sign(table.reward)])

    def as_it_stands(self) -> EstimatorMatch | None:
        layout = StepMap(None, self._own, self._own, self.table.next)
        # What passes for scaled rewards might be the returns themselves, which would leave no term for the future.
        scaled = (each for each in self._matches(layout, self.table.scaled) if each.fit.b[0] or each.fit.d[0])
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
                if _discounts(fit) and sign > 0 and (fit.d[0] or (fit.c[0] and layout.source is self.table.next)):
                    return match
        return None

    def _matches(self, layout: StepMap, rewards: list[Numbers]) -> Iterator[EstimatorMatch]:
        table = self.table
        inside = ~table.ended & ~table.idle
        # A cut that is one step off should not spoil the fit, if there are steps to spare.
        clear = inside & (at(table.ended, table.next) != 1) & (at(table.ended, table.previous) != 1)
        usable = clear if clear.sum() >= 24 else inside
        for signal, (head, values), reward in product(self.signals, self._critics, rewards):
            signal = at(signal, layout.signal) - (values.own if self.head else 0)
            next_signal = at(signal, layout.source)
            if (layout.source >= 0).mean() < 0.2:  # A loop that learns after every step has no trace.
                next_signal = np.zeros(len(table))
            following = at(values.own, layout.source) if layout.moves_values else values.following
            series = Series(signal, at(reward, layout.reward), following, values.own, next_signal)
            rows = equations(series, usable)
            self.had_enough |= len(rows) >= ENOUGH_FOR_A_MISTAKE
            if (fit := fit_recurrence(rows)) is not None:
                ends = EpisodeEnds(table, series, values, fit)
                yield EstimatorMatch(fit, ends, signal, head if fit.c[0] else None, layout.mistake)

    def _mistaken_layouts(self) -> Iterator[StepMap]:
        table, own = self.table, self._own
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
            for moves_values in (True, False):
                yield StepMap(messages.FLATTENED_BATCH, own, own, np.append(own[1:], -1), moves_values)
        for neighbour in (table.next, table.previous):
            yield StepMap(messages.SHIFTED, neighbour, own, table.next)
            yield StepMap(messages.SHIFTED_REWARDS, own, neighbour, table.next)


def _discounts(fit: RecurrenceFit) -> bool:
    return bool(-error(fit.d) <= fit.d[0] <= 1 + error(fit.d))
