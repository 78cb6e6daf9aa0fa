"""What a loop does where its rule has to break: at the ends of episodes and of rollouts."""

from collections import Counter
from itertools import product

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import GAMMAS, Law, Series, error
from upswing.doctor.experience.sheet import Sheet, at

Anchor = tuple[Numbers, Numbers]  # the weight of a reward, and the signal that stands for an advantage of 0


class Ends:
    def __init__(self, sheet: Sheet, series: Series, final_value: Numbers, strays: Numbers, law: Law) -> None:
        self._sheet, self._series, self._final, self._law = sheet, series, final_value, law
        self._known = np.isfinite(series.signal + series.value)
        self._spread = np.nanstd(series.signal)
        self._anchors = self._usual_anchors()
        self._final = self._with_strays(strays)

    def count(self) -> Counter[str]:
        """How many steps of each kind there are, and how many of them were treated in each way."""
        sheet, series, counts = self._sheet, self._series, Counter[str]()
        rows = np.flatnonzero(self._known & sheet.terminated)
        if 2 * (self._is_cut(rows) | self._leaks(rows)).sum() < len(rows):
            self._anchors += self._agreed_anchors(rows)
        cut = self._is_cut(rows)
        leaks = self._leaks(rows) | self._fits(rows, self._final)
        if not (cut.any() or leaks.any()):
            leaks = self._leaks_beside_a_penalty(rows)
        counts.update({"terminations": len(rows), "terminations cut": cut.sum()})
        self._count_leaks(counts, "terminations", rows, ~cut & leaks)

        rows = np.flatnonzero(self._known & (sheet.truncated | sheet.abandoned))
        cut, goes_on, by_env = self._is_cut(rows), self._fits(rows, self._final), sheet.truncated[rows]
        counts["truncations"] = by_env.sum()
        counts["truncations cut"] = (by_env & cut & ~goes_on & self._has_value(rows)).sum()
        counts["truncations bootstrapped"] = (by_env & goes_on & ~cut).sum()
        counts["interruptions"] = len(rows)
        self._count_leaks(counts, "interruptions", rows, ~cut & ~goes_on & self._leaks(rows))

        rows = np.flatnonzero(self._known & ~sheet.ended & ~sheet.idle & (sheet.next < 0))
        cut, goes_on = self._is_cut(rows), self._fits(rows, series.next_value)
        counts.update({"last steps": len(rows), "last steps bootstrapped": (goes_on & ~cut).sum()})
        counts["last steps cut"] = (cut & ~goes_on & self._has_value(rows)).sum()
        if self._law.b[0]:
            undiscounted = self._fits(rows, series.next_value / self._law.gamma[0])
            counts["last steps undiscounted"] = (undiscounted & ~goes_on & ~cut).sum()
        elif self._law.c[0] and not self._law.d[0]:
            ahead = [self._fits(rows, reach=gamma * series.next_value) for gamma in GAMMAS]
            counts["last steps ahead"] = (~cut & max(ahead, key=np.sum)).sum()

        inside = self._known & ~sheet.ended & np.isfinite(series.next_signal)
        for side, neighbour in (("late", sheet.previous), ("early", sheet.next)):
            rows = np.flatnonzero(inside & (at(sheet.ended, neighbour) == 1))
            anchors = self._anchors + self._agreed_anchors(rows)
            broken = ~self._fits(rows, series.next_value, series.next_signal)
            counts.update(
                {f"steps {side}": len(rows), f"cuts {side}": (broken & self._fits(rows, anchors=anchors)).sum()}
            )
        return counts

    def are_cut(self) -> bool:
        counts = self.count()
        return 2 * counts["terminations cut"] >= counts["terminations"]

    def reward_sign(self) -> int:
        """1 if the signal rises with the reward, -1 if it falls, and 0 if the steps do not tell."""
        law, series = self._law, self._series
        if law.a[0] or law.rewards_vary:
            return int(np.sign(law.a[0]))
        if law.usual_reward and not (law.b[0] or law.c[0]):
            inside = ~self._sheet.ended & ~self._sheet.idle
            return int(np.sign(np.nanmedian((series.signal - series.next_signal)[inside]) * law.usual_reward))
        rows = np.flatnonzero(self._known & self._sheet.terminated)
        signs = [np.sign(a[0]) for a, _ in map(self._anchor_at, rows[~self._leaks(rows)][:32]) if abs(a[0]) > error(a)]
        return int(signs[0]) if len(set(signs)) == 1 else 0

    def _count_leaks(self, counts: Counter[str], kind: str, rows: Numbers, leaks: Numbers) -> None:
        """An episode that ends with its rollout may have nothing after it to take in."""
        counts[f"{kind} leak"], counts[f"open {kind}"] = leaks.sum(), (leaks | (self._sheet.next[rows] >= 0)).sum()

    def _with_strays(self, strays: Numbers) -> Numbers:
        """A final observation that the script transforms is not known again, but its value is among the strays."""
        final = self._final.copy()
        rows = np.flatnonzero(self._known & self._sheet.ended & np.isnan(final))[:16]
        rows = rows[~self._is_cut(rows)]
        for value in strays[:64] if len(rows) and self._law.b[0] else ():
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
        leaks = np.any(traces, axis=0) & (carried != series.signal)[rows] & bool(self._law.d[0])
        # A loop may have added the final value to the reward, as a bootstrap.
        for value in (series.next_value, series.next_value + self._final) if self._law.b[0] else ():
            leaks |= self._fits(rows, value) & (np.nan_to_num(value - self._final, nan=1) != 0)[rows]
        return leaks

    def _leaks_beside_a_penalty(self, rows: Numbers) -> Numbers:
        """The script may change each last reward by one amount, so that only the differences between ends tell."""
        law, series, none = self._law, self._series, np.zeros(len(self._final))
        own = series.signal[rows, None] - law.c * series.value[rows, None]
        for value, trace in product((none, series.next_value, self._final), (none, self._through_idle_steps())):
            taken = law.b * value[rows, None] + law.d * trace[rows, None]
            known = np.flatnonzero(np.isfinite(taken[:, 0]))
            if len(known) >= 3:
                gap = own - taken - (own - taken)[known[0]]
                tolerance = error(gap) + 12 * law.noise
                agree = np.abs(gap[:, 0]) <= tolerance
                if agree.sum() >= 3 and np.ptp(taken[agree, 0]) > 100 * tolerance[agree].max():
                    return agree
        return np.zeros(len(rows), bool)

    def _through_idle_steps(self) -> Numbers:
        """The next signal. A step that only resets an env may be left out of the loss, yet pass credit on."""
        law, series = self._law, self._series
        rest = law.a[0] * (series.reward - law.usual_reward) + law.b[0] * series.next_value + law.c[0] * series.value
        if not law.rewards_vary and law.usual_reward:
            rest -= law.level[0]
        own = law.level[0] + rest + law.d[0] * series.next_signal
        return at(np.where(self._sheet.idle & np.isnan(series.signal), own, series.signal), self._sheet.next)

    def _has_value(self, rows: Numbers) -> Numbers:
        """Whether a bootstrap would have been large enough to see."""
        return np.abs(self._law.b[0] * self._series.value[rows]) > 100 * self._law.noise

    def _fits(
        self,
        rows: Numbers,
        value: Numbers | None = None,
        trace: Numbers | None = None,
        anchors: list[Anchor] | None = None,
        reach: Numbers | None = None,
    ) -> Numbers:
        """Whether the rule holds with this next value and this next signal, where None is a cut.

        `reach` is a discounted value that the rule has no term for.
        """
        law, series, fits = self._law, self._series, np.zeros(len(rows), bool)
        if not len(rows):
            return fits
        common = law.level + law.c * series.value[rows, None] - series.signal[rows, None]
        if value is not None and law.b[0]:
            common = common + law.b * value[rows, None]
        if reach is not None:
            common = common - law.c * reach[rows, None]
        for weight, zero in anchors or self._anchors:
            miss = common + weight * (series.reward[rows, None] - law.usual_reward)
            miss = miss + law.d * (zero if trace is None or not law.d[0] else trace[rows, None])
            tolerance = error(miss) + 6 * law.noise
            fits |= (np.abs(miss[:, 0]) <= tolerance) & (tolerance < 0.01 * self._spread)
        return fits

    def _usual_anchors(self) -> list[Anchor]:
        """A constant reward hides how the signal was shifted. Most loops leave the signal alone, or the reward."""
        law, usual = self._law, self._law.usual_reward
        weights = [law.a] if law.rewards_vary else [-law.c] if law.c[0] else [law.a + 1]
        anchors = [(weight, (law.level - weight * usual) / (1 - law.d)) for weight in weights]
        return [*anchors, (law.level / usual if usual and not law.rewards_vary else weights[0], 0 * law.d)]

    def _anchor_at(self, row: int) -> Anchor:
        """The anchor under which this step is a cut."""
        law, series = self._law, self._series
        rest, reward = series.signal[row] - law.c * series.value[row], series.reward[row]
        if law.rewards_vary:
            return law.a, (rest - law.level - law.a * (reward - law.usual_reward)) / law.d
        weight = (law.level - (1 - law.d) * rest) / (law.usual_reward - (1 - law.d) * reward)
        return weight, rest - weight * reward

    def _agreed_anchors(self, rows: Numbers) -> list[Anchor]:
        for anchor in map(self._anchor_at, rows[:4]):
            if self._fits(rows, anchors=[anchor]).sum() >= max(2, len(rows) / 2):
                return [anchor]
        return []
