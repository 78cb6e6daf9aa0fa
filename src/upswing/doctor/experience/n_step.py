"""Returns over a sliding window of n steps, which tie a step to the one n later and not to the next.

With `reach` the weight of the value that ends a window, `signal[t] + reach * signal[t + n] + ...` is the advantage
of the whole return, and treats the ends of episodes as the windows did. So the usual search can go on from there.
"""

from dataclasses import dataclass, replace

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.recurrence import PRECISION, SPARE_EQUATIONS
from upswing.doctor.experience.step_table import StepTable, at

LONGEST = 32


@dataclass(frozen=True)
class NStepWindow:
    steps: int
    reach: float
    is_discounted_once: bool  # the value that ends it has the discount of one step
    table: StepTable  # with whole returns in place of the windows


def find_window(table: StepTable) -> NStepWindow | None:
    if not table.values:
        return None
    signal, value = table.weights["raw"], next(iter(table.values.values())).own
    later, is_inside, rewards = np.arange(len(table)), ~table.idle, []
    for steps in range(1, LONGEST + 1):
        rewards.append(at(table.reward, later))
        is_inside = is_inside & (at(table.ended, later) == 0)
        later = np.where(later >= 0, table.next[later], -1)
        design = np.column_stack([at(value, later), value, np.ones(len(table)), *rewards])
        rows = is_inside & np.isfinite(design.sum(1) + signal)
        if steps == 1 or len(np.unique(signal[rows])) < 3 + steps + SPARE_EQUATIONS:
            continue
        best = np.linalg.lstsq(design[rows], signal[rows], rcond=1e-10)[0]
        tolerance = PRECISION * (np.abs(signal[rows]).max() + np.abs(value[rows]).max() * np.abs(best[:2]).max())
        fits = np.abs(design @ best - signal) <= tolerance
        if fits[rows].all() and abs(best[0]) * value[rows].std() > 100 * tolerance and 0 < -best[0] / best[1] < 1.001:
            reach = float(-best[0] / best[1])
            if np.ptp(table.reward[rows]) > 0:
                is_once = abs(best[4] - reach * best[3]) < 2e-4 * abs(best[3])
            else:
                once = reach ** np.arange(steps) @ rewards + reach * at(value, later) - value
                is_once = np.abs(signal + best[1] * once)[rows].max() < 10 * tolerance
            return NStepWindow(
                steps, reach, bool(is_once and reach < 0.998), _joined(table, np.where(fits, later, -1), reach)
            )
    return None


def _joined(table: StepTable, later: Numbers, reach: float) -> StepTable:
    def whole(advantage: Numbers) -> Numbers:
        advantage = advantage.copy()
        for step in np.flatnonzero(later >= 0)[::-1]:
            advantage[step] += reach * advantage[later[step]]
        return advantage

    own = {head: table.values[head, False].own for head in table.targets}
    targets = {head: whole(target - own[head]) + own[head] for head, target in table.targets.items()}
    return replace(table, weights={"raw": whole(table.weights["raw"])}, targets=targets)
