"""Judges the rules that a policy's advantages and its critic's targets obey, over all rounds."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.origins import where_made
from upswing.doctor.experience.recurrence import GAMMAS, LAMBDAS, Law, error, is_near
from upswing.doctor.experience.rounds import Critic, WatchedPolicy
from upswing.doctor.experience.search import ENOUGH_FOR_A_SLIP, RuleFit, RuleSearch
from upswing.doctor.experience.sheet import Sheet, slope_between
from upswing.doctor.experience.verdicts import WRONG_SIGN, Evidence
from upswing.doctor.experience.windows import find_window
from upswing.doctor.provenance import Node
from upswing.doctor.report import Casebook

POOLED_STEPS = 48
FULL_SEARCHES = 4


@dataclass
class Diagnosis:
    """What the rounds of one policy have shown."""

    advantages: Evidence
    targets: dict[Node, Evidence] = field(default_factory=dict)
    sheets: Counter[str] = field(default_factory=Counter)  # how many were "fitted" and "unfitted"
    _pool: list[Sheet] = field(default_factory=list)
    _critics: dict[Node, Critic] = field(default_factory=dict)

    @classmethod
    def of(cls, policy: WatchedPolicy) -> "Diagnosis":
        return cls(Evidence("advantages", policy.site, policy.loss_site))

    @property
    def is_understood(self) -> bool:
        return bool(self.advantages.counts["fitted"] or self.advantages.slips or self.advantages.faults)

    def report(self, casebook: Casebook, *, descends: bool) -> None:
        advantages, counts = self.advantages, self.advantages.counts
        # A lambda that is annealed may pass such a number once.
        for odd, count in advantages.odd_traces.items():
            if 2 * count > counts["fitted"]:
                advantages.faults.setdefault("odd trace", odd)
        critics = [each for each in self.targets.values() if each.is_baseline or len(self.targets) == 1]
        # Targets are mostly made of the advantages, and share their slip.
        for evidence in (advantages,) if advantages.slips and not counts["fitted"] else (advantages, *critics):
            evidence.report(casebook)
        if descends and counts["wrong sign"] and not counts["right sign"] and not casebook.has("wrong-sign"):
            casebook.add("wrong-sign", advantages.loss_site, WRONG_SIGN)
        if advantages.description is None:
            return
        words = advantages.description[1]
        casebook.recognise(
            "estimator", words.replace("discounted", f"{advantages.window}-step") if advantages.window else words
        )
        for evidence in critics:
            if evidence.description and not evidence.faults:
                casebook.recognise("target", evidence.description[1])
        if not casebook.has("credit-leak", "misplaced-cut", "truncation-as-end"):
            if advantages.most("terminations cut", "terminations"):
                casebook.recognise("ends", "cut at terminations")
            if advantages.most("truncations bootstrapped", "truncations"):
                casebook.recognise("truncations", "bootstrapped at truncations")

    def add(self, sheet: Sheet, critics: dict[Node, Critic]) -> None:
        self._critics |= critics
        if len(sheet) >= POOLED_STEPS:
            self._examine(sheet)
        elif len(sheet) < 8 or not self._examine(sheet):
            self._pool.append(sheet)
            if sum(map(len, self._pool)) >= POOLED_STEPS:
                self.flush()

    def flush(self) -> None:
        pool, self._pool = self._pool, []
        if len(pool) > 1:
            self._examine(Sheet.joined(pool))

    def _examine(self, sheet: Sheet) -> bool:
        """Whether the advantages were understood."""
        match = RuleSearch(sheet).as_it_stands()
        if match is None and not self.advantages.slips and self.sheets["unfitted"] < FULL_SEARCHES:
            if sign := _sign_of_totals(sheet):
                self.advantages.describe("each episode's whole return", 0)
                self.advantages.counts.update(["fitted", "right sign" if sign > 0 else "wrong sign"])
                self.sheets["fitted"] += 1
                return True
            sheet = self._simplified(sheet)
        match = self._search(RuleSearch(sheet), self.advantages, match)
        targets = {}
        for head in sheet.targets:
            critic = self._critics[head]
            if head not in self.targets:
                self.targets[head] = Evidence(
                    "value targets", where_made(critic.target, critic.loss_site), critic.loss_site
                )
            evidence = self.targets[head]
            targets[head] = found = self._search(RuleSearch(sheet, head), evidence)
            # Another head may predict anything: a reward, a cost, the time that is left.
            is_baseline = match is not None and match.head is head
            evidence.is_baseline |= is_baseline
            if critic.is_alone and is_baseline:
                _judge_target(sheet, head, found, evidence)
            if match and found and not (match.slip or found.slip) and (is_baseline or found.law.gamma[0]):
                _compare_discounts(match.law, found.law, evidence)
        if match is not None and match.slip is None:
            _judge_advantages(sheet, match, targets.get(match.head), self.advantages)  # type: ignore[arg-type]
        return match is not None

    def _simplified(self, sheet: Sheet) -> Sheet:
        """Whole returns in place of windows, or else one episode alone, if each has a scale of its own."""
        if (window := find_window(sheet)) is not None:
            self.advantages.window = window.steps
            if window.is_discounted_once:
                self.advantages.faults.setdefault("window", (window.steps, window.reach))
            return window.sheet
        episodes = sheet.runs(by_episode=True)
        if len(episodes) > 1 and len(longest := max(episodes, key=len)) > ENOUGH_FOR_A_SLIP:
            search = RuleSearch(alone := sheet.only(longest))
            if search.as_it_stands() or (search.with_a_slip() and not RuleSearch(sheet).with_a_slip()):
                return alone
        return sheet

    def _search(self, search: RuleSearch, evidence: Evidence, found: RuleFit | None = None) -> RuleFit | None:
        match = found or search.as_it_stands()
        if match is not None and match.slip is not None:
            evidence.slips[match.slip] += 1
        elif match is not None:
            evidence.count_ends(
                match.ends.count(), is_monte_carlo=not (_bootstraps(match.law) or self.advantages.window)
            )
        elif search.had_enough and evidence.counts["searches"] < FULL_SEARCHES and not evidence.counts["fitted"]:
            evidence.counts["searches"] += 1
            match = search.with_a_slip()
            if match is not None and match.slip is not None:
                evidence.slips[match.slip] += 1
            elif search.is_shuffled():
                evidence.slips["shuffled"] += 1
        if evidence is self.advantages and (match or search.had_enough):
            self.sheets["fitted" if match else "unfitted"] += 1
        return match


def _bootstraps(law: Law) -> bool:
    """Whether values stand in for the future within a rollout, and not only at its end."""
    return bool(law.b[0]) and not is_near(law.gamma, law.d)


def _judge_advantages(sheet: Sheet, match: RuleFit, target: RuleFit | None, evidence: Evidence) -> None:
    law, gamma = match.law, match.law.gamma
    sign = match.ends.reward_sign()
    if is_near(law.d, 1) and not (law.a[0] or law.c[0]) and is_near(law.level, 0):
        evidence.describe("each episode's whole return", 0)
        sign = _sign_of_totals(sheet)
    elif law.c[0] > 0 > law.b[0] and gamma[0] > 1 and _is_round(1 / gamma):
        evidence.slips["values swapped"] += 1
        evidence.counts["fitted"] -= 1
        return
    elif law.c[0] and law.d[0] - gamma[0] > error(law.d - gamma) + 1e-3 and (not law.b[0] or _is_round(gamma)):
        evidence.faults.setdefault("trace", (gamma[0], law.d[0]))
    elif law.c[0] and gamma[0] > 1 + error(gamma) and _is_round(gamma):
        evidence.faults.setdefault("gamma", (gamma[0],))
    elif not gamma[0] > 1 + error(gamma):
        words = _name(law) + ("" if law.is_universal else " (at most steps)")
        evidence.describe(words, float(np.nan_to_num(error(gamma), nan=1e-3)))
    if odd := _odd_trace(law):
        evidence.odd_traces[odd] += 1
    if law.c[0] and not gamma[0]:
        evidence.counts["myopic"] += 1
    # A critic of the negated reward means that the script has turned a cost into a reward.
    of_target = target is not None and (
        target.ends.reward_sign() or np.sign(target.law.level[0] * target.law.usual_reward)
    )
    if not sign and law.c[0] and (of_target or _bootstraps(law)):
        sign = -int(np.sign(law.c[0]))
    if sign:
        evidence.counts["right sign" if sign > 0 or of_target < 0 else "wrong sign"] += law.steps


def _odd_trace(law: Law) -> tuple[float, ...] | None:
    """A lambda of many digits is no setting, if the trace's decay is a usual lambda times another usual gamma."""
    if not (law.b[0] and law.c[0] and law.d[0] and _is_round(law.gamma)) or error(law.d) > 1e-4:
        return None
    if _is_round(lam := law.d / law.gamma) or lam[0] > 1:
        return None
    usual = (pair for pair in product(GAMMAS[::-1], LAMBDAS) if is_near(law.d, pair[0] * pair[1]))
    gamma = round(law.gamma[0], 3)
    return next(((gamma, other * lam, other, lam, other * lam / gamma) for other, lam in usual), None)


def _sign_of_totals(sheet: Sheet) -> int:
    """If all steps of an episode have one weight, whether that rises (1) or falls (-1) with its return. Else 0."""
    signal = sheet.weights["raw"]
    episodes = [run for run in sheet.runs(by_episode=True) if sheet.ended[run[-1]] and np.isfinite(signal[run]).all()]
    if not episodes or any(np.ptp(signal[run]) > 1e-5 * np.abs(signal[run[0]]) for run in episodes):
        return 0
    weights, lengths = signal[[run[0] for run in episodes]], np.array([*map(len, episodes)])
    for gamma in GAMMAS[::-1]:
        totals = np.array([sheet.reward[run] @ gamma ** np.arange(len(run)) for run in episodes])
        # The log-probabilities of an episode may be averaged.
        if slope := slope_between(totals, weights) or slope_between(totals, weights * lengths):
            return int(np.sign(slope))
    return 0


def _judge_target(sheet: Sheet, head: Node, match: RuleFit | None, evidence: Evidence) -> None:
    """A return less the value holds the value once, with a minus sign."""
    own = sheet.values[head, False].own
    rest = (sheet.targets[head] - own)[np.isfinite(sheet.targets[head] + own)]
    if len(rest) >= 8 and np.abs(rest).max() < 1e-5 * np.nanstd(own):
        evidence.faults.setdefault("own values", ())
    if match is None or match.slip or not np.nanstd(own) > 1e3 * match.law.noise:
        return
    weight = match.law.c
    if is_near(weight, -1):
        if error(match.law.gamma) < 2e-3:
            evidence.describe(_name_target(match.law), float(error(match.law.gamma)))
    elif is_near(weight, -2):
        evidence.faults.setdefault("advantages", ())
    elif abs(rest.mean()) < 1e-4 and min(abs(rest.std(ddof=ddof) - 1) for ddof in (0, 1)) < 1e-3:
        evidence.faults.setdefault("standardised", ())
    elif not -1 < weight[0] < 0:
        evidence.faults.setdefault("holds value", (1 + weight[0],))


def _compare_discounts(advantages: Law, targets: Law, evidence: Evidence) -> None:
    first, second = advantages.gamma, targets.gamma
    is_setting = _is_round(second) or (error(second) < 2e-4 and is_near(second, advantages.d))
    if is_near(targets.c, -1) and _is_round(first) and is_setting and abs(first[0] - second[0]) > 5e-4:
        evidence.faults.setdefault("discounts" if second[0] else "rewards", (first[0], second[0]))


def _is_round(estimate: Numbers) -> bool:
    """A setting has few digits. What a running normaliser makes of one has many."""
    return bool(error(estimate) < 2e-3) and is_near(estimate, np.round(estimate[0], 3))


def _shown(estimate: Numbers) -> str:
    return (
        f"{next((near for digits in (2, 3) if is_near(estimate, near := round(estimate[0], digits))), estimate[0]):.4g}"
    )


def _name(law: Law) -> str:
    gamma = law.gamma
    if not np.isfinite(gamma[0]):
        return "lambda-returns with no baseline"
    if not gamma[0]:
        return "each step's own reward" + (" less a baseline" if law.c[0] else "")
    if not law.c[0]:
        return f"discounted returns, gamma {_shown(gamma)}"
    if not law.d[0]:
        return f"one-step TD errors, gamma {_shown(gamma)}"
    if is_near(gamma, law.d):
        return f"discounted returns less a baseline, gamma {_shown(law.d)}"
    return f"GAE, gamma {_shown(gamma)}, lambda {_shown(law.d / gamma)}"


def _name_target(law: Law) -> str:
    kind = "one-step returns" if not law.d[0] else "returns" if is_near(law.gamma, law.d) else "lambda-returns"
    return f"{kind} as value targets"
