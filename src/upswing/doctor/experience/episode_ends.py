"""What a loop does where its rule has to break: at the ends of episodes and of rollouts."""

from dataclasses import dataclass, fields
from itertools import product

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import RecurrenceFit, Series, error, is_near
from upswing.doctor.experience.step_table import StepTable, Values, at

Scaling = tuple[Numbers, Numbers]  # the weight of a reward, and the signal that stands for an advantage of 0


@dataclass(frozen=True)
class Share:
    """How many steps of some kind were treated in one way, out of how many."""

    count: int = 0
    total: int = 0

    @classmethod
    def of(cls, flags: Numbers) -> "Share":
        return cls(int(flags.sum()), len(flags))

    def __add__(self, other: "Share") -> "Share":
        return Share(self.count + other.count, self.total + other.total)

    def __str__(self) -> str:
        return f"{self.count} of {self.total}"

    def is_most(self, *, at_least: int = 1) -> bool:
        return self.count >= at_least and 2 * self.count > self.total


@dataclass
class EndCounts:
    """At an end the future is cut (taken for 0), valued (bootstrapped), or leaks in from the next episode."""

    terminations_cut: Share = Share()
    terminations_leaking: Share = Share()
    truncations_cut: Share = Share()
    truncations_valued: Share = Share()
    interruptions: int = 0  # truncations, and resets by the script
    interruptions_leaking: Share = Share()
    rollout_ends_cut: Share = Share()
    rollout_ends_undiscounted: Share = Share()
    rollout_ends_stale: Share = Share()  # valued by the step's own observation
    rollout_ends_valued: int = 0
    last_steps_zero: Share = Share()  # of a rollout, whatever they earned
    cut_late: Share = Share()  # of the steps that follow an end
    cut_early: Share = Share()  # of those that precede one

    def __add__(self, other: "EndCounts") -> "EndCounts":
        return EndCounts(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))


class EpisodeEnds:
    def __init__(self, table: StepTable, series: Series, values: Values, fit: RecurrenceFit) -> None:
        self._table, self._series, self._final, self._fit = table, series, values.final, fit
        self._known = np.isfinite(series.signal + series.value)
        self._spread = np.nanstd(series.signal)
        self._scalings = self._usual_scalings()
        self._final = self._with_unmatched(values.unmatched)

    def count(self) -> EndCounts:
        counts = EndCounts()
        self._count_terminations(counts)
        self._count_interruptions(counts)
        self._count_rollout_ends(counts)
        counts.cut_late = self._cuts_beside_an_end(self._table.previous)
        counts.cut_early = self._cuts_beside_an_end(self._table.next)
        return counts

    def are_cut(self) -> bool:
        cut = self.count().terminations_cut
        return 2 * cut.count >= cut.total

    def reward_sign(self) -> int:
        """1 if the signal rises with the reward, -1 if it falls, and 0 if the steps do not tell."""
        fit, series = self._fit, self._series
        if fit.a[0] or fit.rewards_vary:
            return int(np.sign(fit.a[0]))
        if fit.usual_reward and not (fit.b[0] or fit.c[0]):
            inside = ~self._table.ended & ~self._table.idle
            return int(np.sign(np.nanmedian((series.signal - series.next_signal)[inside]) * fit.usual_reward))
        rows = np.flatnonzero(self._known & self._table.terminated)
        signs = [np.sign(a[0]) for a, _ in map(self._scaling_at, rows[~self._leaks(rows)][:32]) if abs(a[0]) > error(a)]
        return int(signs[0]) if len(set(signs)) == 1 else 0

    def _count_terminations(self, counts: EndCounts) -> None:
        rows = np.flatnonzero(self._known & self._table.terminated)
        if 2 * (self._is_cut(rows) | self._leaks(rows)).sum() < len(rows):
            self._scalings += self._agreed_scalings(rows)
        cut = self._is_cut(rows)
        leaks = self._leaks(rows) | self._fits(rows, self._final)
        if not (cut.any() or leaks.any()):
            leaks = self._leaks_beside_a_penalty(rows)
        counts.terminations_cut = Share.of(cut)
        counts.terminations_leaking = self._share_leaking(rows, ~cut & leaks)

    def _count_interruptions(self, counts: EndCounts) -> None:
        rows = np.flatnonzero(self._known & (self._table.truncated | self._table.abandoned))
        cut, goes_on, by_env = self._is_cut(rows), self._fits(rows, self._final), self._table.truncated[rows]
        counts.truncations_cut = Share.of((cut & ~goes_on & self._has_value(rows))[by_env])
        counts.truncations_valued = Share.of((goes_on & ~cut)[by_env])
        counts.interruptions = len(rows)
        counts.interruptions_leaking = self._share_leaking(rows, ~cut & ~goes_on & self._leaks(rows))

    def _count_rollout_ends(self, counts: EndCounts) -> None:
        table, fit, next_value = self._table, self._fit, self._series.next_value
        rows = np.flatnonzero(self._known & ~table.ended & ~table.idle & (table.next < 0))
        cut, goes_on = self._is_cut(rows), self._fits(rows, next_value)
        counts.rollout_ends_valued = int((goes_on & ~cut).sum())
        counts.rollout_ends_cut = Share.of(cut & ~goes_on & self._has_value(rows))
        undiscounted = self._fits(rows, next_value / fit.gamma[0]) & bool(fit.b[0])
        counts.rollout_ends_undiscounted = Share.of(undiscounted & ~goes_on & ~cut)
        counts.rollout_ends_stale = Share.of(self._fits(rows, self._series.value) & ~goes_on & ~cut)
        rows = np.flatnonzero(self._known & ~table.idle & (table.next < 0))
        zeros = [zero for _, zero in self._scalings[:2] if error(zero) < 0.01 * self._spread and not is_near(fit.d, 1)]
        is_zero = np.any([abs(self._series.signal[rows] - zero[0]) < error(zero) for zero in zeros], 0)
        counts.last_steps_zero = Share.of(is_zero & ~self._is_cut(rows) & ~self._fits(rows, self._final))

    def _cuts_beside_an_end(self, neighbour: Numbers) -> Share:
        table, series = self._table, self._series
        inside = self._known & ~table.ended & np.isfinite(series.next_signal)
        rows = np.flatnonzero(inside & (at(table.ended, neighbour) == 1))
        broken = ~self._fits(rows, series.next_value, series.next_signal)
        return Share.of(broken & self._fits(rows, scalings=self._scalings + self._agreed_scalings(rows)))

    def _share_leaking(self, rows: Numbers, leaks: Numbers) -> Share:
        """An episode that ends with its rollout may have nothing after it to take in."""
        return Share.of(leaks[leaks | (self._table.next[rows] >= 0)])

    def _with_unmatched(self, unmatched: Numbers) -> Numbers:
        """A final observation that the script transforms is not known again, but its value is among the unmatched."""
        final = self._final.copy()
        rows = np.flatnonzero(self._known & self._table.ended & np.isnan(final))[:16]
        rows = rows[~self._is_cut(rows)]
        if not (len(rows) and self._fit.b[0]):
            return final
        for value in unmatched[:64]:
            guess = np.full(len(final), value)
            final[rows[self._fits(rows, guess) | self._fits(rows, guess, self._series.next_signal)]] = value
        return final

    def _is_cut(self, rows: Numbers) -> Numbers:
        return self._fits(rows)

    def _leaks(self, rows: Numbers) -> Numbers:
        """Whether the next episode's first value, or its first advantage, is carried back."""
        series = self._series
        carried = self._through_idle_steps()
        traces = [self._fits(rows, value, carried) for value in (None, series.next_value, self._final)]
        # Equal neighbours carry nothing that could be told from a cut.
        leaks = np.any(traces, axis=0) & (carried != series.signal)[rows] & bool(self._fit.d[0])
        if not self._fit.b[0]:
            return leaks
        # A loop may have added the final value to the reward, as a bootstrap.
        for value in (series.next_value, series.next_value + self._final):
            leaks |= self._fits(rows, value) & (np.nan_to_num(value - self._final, nan=1) != 0)[rows]
        return leaks

    def _leaks_beside_a_penalty(self, rows: Numbers) -> Numbers:
        """The script may change each last reward by one amount, so that only the differences between ends tell."""
        fit, series, none = self._fit, self._series, np.zeros(len(self._final))
        own = series.signal[rows, None] - fit.c * series.value[rows, None]
        for value, trace in product((none, series.next_value, self._final), (none, self._through_idle_steps())):
            taken = fit.b * value[rows, None] + fit.d * trace[rows, None]
            known = np.flatnonzero(np.isfinite(taken[:, 0]))
            if len(known) >= 3:
                gap = own - taken - (own - taken)[known[0]]
                tolerance = error(gap) + 12 * fit.noise
                agree = np.abs(gap[:, 0]) <= tolerance
                if agree.sum() >= 3 and np.ptp(taken[agree, 0]) > 100 * tolerance[agree].max():
                    return agree
        return np.zeros(len(rows), bool)

    def _through_idle_steps(self) -> Numbers:
        """The next signal. A step that only resets an env may be left out of the loss, yet pass credit on."""
        fit, series = self._fit, self._series
        rest = fit.a[0] * (series.reward - fit.usual_reward) + fit.b[0] * series.next_value + fit.c[0] * series.value
        if not fit.rewards_vary and fit.usual_reward:
            rest -= fit.level[0]
        own = fit.level[0] + rest + fit.d[0] * series.next_signal
        return at(np.where(self._table.idle & np.isnan(series.signal), own, series.signal), self._table.next)

    def _has_value(self, rows: Numbers) -> Numbers:
        """Whether a bootstrap would have been large enough to see."""
        return np.abs(self._fit.b[0] * self._series.value[rows]) > 100 * self._fit.noise

    def _fits(
        self,
        rows: Numbers,
        value: Numbers | None = None,
        trace: Numbers | None = None,
        scalings: list[Scaling] | None = None,
    ) -> Numbers:
        """Whether the rule holds with this next value and this next signal, where None is a cut."""
        fit, series, fits = self._fit, self._series, np.zeros(len(rows), bool)
        if not len(rows):
            return fits
        common = fit.level + fit.c * series.value[rows, None] - series.signal[rows, None]
        if value is not None and fit.b[0]:
            common = common + fit.b * value[rows, None]
        for weight, zero in scalings or self._scalings:
            miss = common + weight * (series.reward[rows, None] - fit.usual_reward)
            miss = miss + fit.d * (zero if trace is None or not fit.d[0] else trace[rows, None])
            tolerance = error(miss) + 6 * fit.noise
            fits |= (np.abs(miss[:, 0]) <= tolerance) & (tolerance < 0.01 * self._spread)
        return fits

    def _usual_scalings(self) -> list[Scaling]:
        """A constant reward hides how the signal was shifted. Most loops leave the signal alone, or the reward."""
        fit, usual = self._fit, self._fit.usual_reward
        if fit.rewards_vary:
            weight = fit.a
        elif fit.c[0]:
            weight = -fit.c
        else:
            weight = fit.a + 1
        unshifted = fit.level / usual if usual and not fit.rewards_vary else weight
        return [(weight, (fit.level - weight * usual) / (1 - fit.d)), (unshifted, 0 * fit.d)]

    def _scaling_at(self, row: int) -> Scaling:
        """The scaling under which this step is a cut."""
        fit, series = self._fit, self._series
        rest, reward = series.signal[row] - fit.c * series.value[row], series.reward[row]
        if fit.rewards_vary:
            return fit.a, (rest - fit.level - fit.a * (reward - fit.usual_reward)) / fit.d
        weight = (fit.level - (1 - fit.d) * rest) / (fit.usual_reward - (1 - fit.d) * reward)
        return weight, rest - weight * reward

    def _agreed_scalings(self, rows: Numbers) -> list[Scaling]:
        for scaling in map(self._scaling_at, rows[:4]):
            if self._fits(rows, scalings=[scaling]).sum() >= max(2, len(rows) / 2):
                return [scaling]
        return []
