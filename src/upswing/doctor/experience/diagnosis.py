"""Judges the rules that a policy's advantages and its critic's targets obey, over all iterations."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from upswing.doctor.experience import messages
from upswing.doctor.experience.evidence import Evidence
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.iterations import Critic, WatchedPolicy
from upswing.doctor.experience.n_step import find_window
from upswing.doctor.experience.recurrence import GAMMAS, LAMBDAS, RecurrenceFit, error, is_near
from upswing.doctor.experience.search import ENOUGH_FOR_A_MISTAKE, EstimatorMatch, EstimatorSearch
from upswing.doctor.experience.step_table import StepTable, slope_between
from upswing.doctor.report import Findings
from upswing.doctor.tracing.provenance import Node, where_made

POOLED_STEPS = 48
FULL_SEARCHES = 4


@dataclass
class Diagnosis:
    """What the iterations of one policy have shown."""

    advantages: Evidence
    targets: dict[Node, Evidence] = field(default_factory=dict)
    examined: int = 0  # tables with enough steps to tell something
    _unfitted: int = 0
    _pool: list[StepTable] = field(default_factory=list)
    _critics: dict[Node, Critic] = field(default_factory=dict)

    @classmethod
    def of(cls, policy: WatchedPolicy) -> "Diagnosis":
        return cls(Evidence("advantages", policy.site, policy.loss_site))

    @property
    def is_understood(self) -> bool:
        return bool(self.advantages.fitted or self.advantages.mistakes or self.advantages.faults)

    @property
    def falls_with_reward(self) -> bool:
        return self.advantages.has_wrong_sign and not self.advantages.has_right_sign

    def report(self, findings: Findings) -> None:
        advantages = self.advantages
        # A lambda that is annealed may pass such a number once.
        for odd, count in advantages.odd_traces.items():
            if 2 * count > advantages.fitted:
                advantages.add_fault(messages.TWO_GAMMAS, *odd)
        advantages.report(findings)
        critics = [each for each in self.targets.values() if each.is_baseline or len(self.targets) == 1]
        # Targets are mostly made of the advantages, and share their mistake.
        if advantages.fitted or not advantages.mistakes:
            for evidence in critics:
                evidence.report(findings)
        self._recognise(findings, critics)

    def _recognise(self, findings: Findings, critics: list[Evidence]) -> None:
        advantages = self.advantages
        if advantages.description is None:
            return
        words = advantages.description[1]
        findings.recognise(
            "estimator", words.replace("discounted", f"{advantages.window}-step") if advantages.window else words
        )
        for evidence in critics:
            if evidence.description and not evidence.faults:
                findings.recognise("target", evidence.description[1])
        if not findings.has("credit-leak", "misplaced-cut", "truncation-as-end"):
            if advantages.ends.terminations_cut.is_most():
                findings.recognise("ends", "cut at terminations")
            if advantages.ends.truncations_valued.is_most():
                findings.recognise("truncations", "bootstrapped at truncations")

    def add(self, table: StepTable, critics: dict[Node, Critic]) -> None:
        self._critics |= critics
        if len(table) >= POOLED_STEPS:
            self._examine(table)
        elif len(table) < 8 or not self._examine(table):
            self._pool.append(table)
            if sum(map(len, self._pool)) >= POOLED_STEPS:
                self.flush()

    def flush(self) -> None:
        pool, self._pool = self._pool, []
        if len(pool) > 1:
            self._examine(StepTable.joined(pool))

    def _examine(self, table: StepTable) -> bool:
        """Whether the advantages were understood."""
        match = EstimatorSearch(table).as_it_stands()
        if match is None and not self.advantages.mistakes and self._unfitted < FULL_SEARCHES:
            if sign := _sign_of_totals(table):
                self.advantages.describe(messages.WHOLE_RETURN, 0)
                self.advantages.add_sign(is_right=sign > 0)
                self.advantages.fitted += 1
                self.examined += 1
                return True
            table = self._simplified(table)
        match = self._search(EstimatorSearch(table), self.advantages, match)
        targets: dict[Node | None, EstimatorMatch | None] = {}
        for head in table.targets:
            critic = self._critics[head]
            if head not in self.targets:
                self.targets[head] = Evidence(
                    "value targets", where_made(critic.target, critic.loss_site), critic.loss_site
                )
            evidence = self.targets[head]
            targets[head] = found = self._search(EstimatorSearch(table, head), evidence)
            # Another head may predict anything: a reward, a cost, the time that is left.
            is_baseline = match is not None and match.head is head
            evidence.is_baseline |= is_baseline
            if critic.is_alone and is_baseline:
                _judge_target(table, head, found, evidence)
            if match and found and not (match.mistake or found.mistake) and (is_baseline or found.fit.gamma[0]):
                _compare_discounts(match.fit, found.fit, evidence)
        if match is not None and match.mistake is None:
            _judge_advantages(table, match, targets.get(match.head), self.advantages)
        return match is not None

    def _simplified(self, table: StepTable) -> StepTable:
        """Whole returns in place of windows, or else one episode alone, if each has a scale of its own."""
        if (window := find_window(table)) is not None:
            self.advantages.window = window.steps
            if window.is_discounted_once:
                self.advantages.add_fault(messages.N_STEP_DISCOUNTED_ONCE, window.steps, window.reach)
            return window.table
        episodes = table.runs(by_episode=True)
        if len(episodes) > 1 and len(longest := max(episodes, key=len)) > ENOUGH_FOR_A_MISTAKE:
            search = EstimatorSearch(alone := table.only(longest))
            if search.as_it_stands() or (search.with_a_mistake() and not EstimatorSearch(table).with_a_mistake()):
                return alone
        return table

    def _search(
        self, search: EstimatorSearch, evidence: Evidence, found: EstimatorMatch | None = None
    ) -> EstimatorMatch | None:
        match = found or search.as_it_stands()
        if match is not None and match.mistake is not None:
            evidence.mistakes[match.mistake] += 1
        elif match is not None:
            evidence.fitted += 1
            evidence.ends += match.ends.count()
            evidence.bootstraps |= _bootstraps(match.fit) or self.advantages.window is not None
        elif search.had_enough and evidence.searched < FULL_SEARCHES and not evidence.fitted:
            evidence.searched += 1
            match = search.with_a_mistake()
            if match is not None and match.mistake is not None:
                evidence.mistakes[match.mistake] += 1
            elif search.is_shuffled():
                evidence.mistakes[messages.SHUFFLED] += 1
        if evidence is self.advantages and (match or search.had_enough):
            self.examined += 1
            if match is None:
                self._unfitted += 1
        return match


def _bootstraps(fit: RecurrenceFit) -> bool:
    """Whether values stand in for the future within a rollout, and not only at its end."""
    return bool(fit.b[0]) and not is_near(fit.gamma, fit.d)


def _judge_advantages(
    table: StepTable, match: EstimatorMatch, target: EstimatorMatch | None, evidence: Evidence
) -> None:
    fit, gamma = match.fit, match.fit.gamma
    sign = match.ends.reward_sign()
    if is_near(fit.d, 1) and not (fit.a[0] or fit.c[0]) and is_near(fit.level, 0):
        evidence.describe(messages.WHOLE_RETURN, 0)
        sign = _sign_of_totals(table)
    elif fit.c[0] > 0 > fit.b[0] and gamma[0] > 1 and _is_round(1 / gamma):
        evidence.mistakes[messages.VALUES_SWAPPED] += 1
        evidence.fitted -= 1
        return
    elif fit.c[0] and fit.d[0] - gamma[0] > error(fit.d - gamma) + 1e-3 and (not fit.b[0] or _is_round(gamma)):
        evidence.add_fault(messages.LAMBDA_ABOVE_ONE, gamma[0], fit.d[0])
    elif fit.c[0] and gamma[0] > 1 + error(gamma) and _is_round(gamma):
        evidence.add_fault(messages.GAMMA_ABOVE_ONE, gamma[0])
    elif not gamma[0] > 1 + error(gamma):
        words = messages.name_estimator(fit) + ("" if fit.is_universal else " (at most steps)")
        evidence.describe(words, float(np.nan_to_num(error(gamma), nan=1e-3)))
    if odd := _odd_trace(fit):
        evidence.odd_traces[odd] += 1
    if fit.c[0] and not gamma[0]:
        evidence.myopic += 1
    # A critic of the negated reward means that the script has turned a cost into a reward.
    of_target = 0
    if target is not None:
        of_target = target.ends.reward_sign() or np.sign(target.fit.level[0] * target.fit.usual_reward)
    if not sign and fit.c[0] and (of_target or _bootstraps(fit)):
        sign = -int(np.sign(fit.c[0]))
    if sign:
        evidence.add_sign(is_right=sign > 0 or of_target < 0)


def _odd_trace(fit: RecurrenceFit) -> tuple[float, ...] | None:
    """A lambda of many digits is no setting, if the trace's decay is a usual lambda times another usual gamma."""
    if not (fit.b[0] and fit.c[0] and fit.d[0] and _is_round(fit.gamma)) or error(fit.d) > 1e-4:
        return None
    implied = fit.d / fit.gamma
    if _is_round(implied) or implied[0] > 1:
        return None
    usual = (pair for pair in product(GAMMAS[::-1], LAMBDAS) if is_near(fit.d, pair[0] * pair[1]))
    gamma = round(fit.gamma[0], 3)
    return next(((gamma, other * lam, other, lam, other * lam / gamma) for other, lam in usual), None)


def _sign_of_totals(table: StepTable) -> int:
    """If all steps of an episode have one weight, whether that rises (1) or falls (-1) with its return. Else 0."""
    signal = table.weights["raw"]
    episodes = [run for run in table.runs(by_episode=True) if table.ended[run[-1]] and np.isfinite(signal[run]).all()]
    if not episodes or any(np.ptp(signal[run]) > 1e-5 * np.abs(signal[run[0]]) for run in episodes):
        return 0
    weights, lengths = signal[[run[0] for run in episodes]], np.array([*map(len, episodes)])
    for gamma in GAMMAS[::-1]:
        totals = np.array([table.reward[run] @ gamma ** np.arange(len(run)) for run in episodes])
        # The log-probabilities of an episode may be averaged.
        if slope := slope_between(totals, weights) or slope_between(totals, weights * lengths):
            return int(np.sign(slope))
    return 0


def _judge_target(table: StepTable, head: Node, match: EstimatorMatch | None, evidence: Evidence) -> None:
    """A return less the value holds the value once, with a minus sign."""
    own = table.values[head, False].own
    rest = (table.targets[head] - own)[np.isfinite(table.targets[head] + own)]
    if len(rest) >= 8 and np.abs(rest).max() < 1e-5 * np.nanstd(own):
        evidence.add_fault(messages.TARGET_IS_OWN_VALUE)
    if match is None or match.mistake or not np.nanstd(own) > 1e3 * match.fit.noise:
        return
    weight = match.fit.c
    if is_near(weight, -1):
        if error(match.fit.gamma) < 2e-3:
            evidence.describe(messages.name_target(match.fit), float(error(match.fit.gamma)))
    elif is_near(weight, -2):
        evidence.add_fault(messages.TARGET_IS_ADVANTAGE)
    elif abs(rest.mean()) < 1e-4 and min(abs(rest.std(ddof=ddof) - 1) for ddof in (0, 1)) < 1e-3:
        evidence.add_fault(messages.TARGET_IS_STANDARDISED)
    elif not -1 < weight[0] < 0:
        evidence.add_fault(messages.TARGET_HOLDS_VALUE, 1 + weight[0])


def _compare_discounts(advantages: RecurrenceFit, targets: RecurrenceFit, evidence: Evidence) -> None:
    first, second = advantages.gamma, targets.gamma
    is_setting = _is_round(second) or (error(second) < 2e-4 and is_near(second, advantages.d))
    if is_near(targets.c, -1) and _is_round(first) and is_setting and abs(first[0] - second[0]) > 5e-4:
        evidence.add_fault(
            messages.TARGET_GAMMA_DIFFERS if second[0] else messages.TARGET_IS_REWARD, first[0], second[0]
        )


def _is_round(estimate: Numbers) -> bool:
    """A setting has few digits. What a running normaliser makes of one has many."""
    return bool(error(estimate) < 2e-3) and is_near(estimate, np.round(estimate[0], 3))
