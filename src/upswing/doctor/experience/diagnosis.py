"""Judges the rules that a policy's advantages and its critic's targets obey, over all iterations."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np

from upswing.doctor.experience import messages
from upswing.doctor.experience.agreement import agreement
from upswing.doctor.experience.evidence import Evidence
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.iterations import Critic, WatchedPolicy
from upswing.doctor.experience.recurrence import GAMMAS, LAMBDAS, RecurrenceFit, error, is_near
from upswing.doctor.experience.search import EstimatorMatch, EstimatorSearch
from upswing.doctor.experience.step_table import StepTable, slope_between
from upswing.doctor.report import Findings
from upswing.doctor.tracing.provenance import Node, where_made

POOLED_STEPS = 48
FULL_SEARCHES = 4
OPPOSITE = 0.8  # A correlation of minus this with a sound estimator is a wrong sign.


@dataclass
class Diagnosis:
    """What the iterations of one policy have shown."""

    advantages: Evidence
    is_modelled: bool
    targets: dict[Node, Evidence] = field(default_factory=dict)
    examined: int = 0  # tables with enough steps to tell something
    _pool: list[StepTable] = field(default_factory=list)
    _critics: dict[Node, Critic] = field(default_factory=dict)

    @classmethod
    def of(cls, policy: WatchedPolicy) -> "Diagnosis":
        return cls(Evidence("advantages", policy.site, policy.loss_site), policy.is_modelled)

    @property
    def is_understood(self) -> bool:
        return bool(self.advantages.fitted or self.advantages.description or any(self.advantages.all_faults()))

    @property
    def falls_with_reward(self) -> bool:
        evidence = self.advantages
        if evidence.agreements and not (evidence.fitted or any(evidence.all_faults())):
            return max(each.correlation for each in evidence.agreements) < -OPPOSITE
        return evidence.signs == {False}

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
        findings.recognise("estimator", advantages.description[1])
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
        match = self._search(EstimatorSearch(table), self.advantages)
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
            if critic.has_gradient and found:
                evidence.add_fault(messages.TARGET_HAS_GRADIENT)
            if critic.is_alone and is_baseline:
                _judge_target(table, head, found, evidence)
            if match and found and not (match.mistake or found.mistake) and (is_baseline or found.fit.gamma[0]):
                _compare_discounts(match.fit, found.fit, evidence)
        if match is not None and match.mistake is None:
            _judge_advantages(table, match, targets.get(match.head), self.advantages)
        return match is not None

    def _search(self, search: EstimatorSearch, evidence: Evidence) -> EstimatorMatch | None:
        match = search.as_it_stands()
        if match is None and search.had_enough and evidence.searched < FULL_SEARCHES and not evidence.fitted:
            evidence.searched += 1
            match = search.with_a_mistake()
        if match is None:
            self._measure(search, evidence)
        elif match.mistake is not None:
            evidence.mistakes[match.mistake] += 1
        else:
            evidence.fitted += 1
            evidence.ends += match.ends.count()
            evidence.bootstraps |= _bootstraps(match.fit)
        self.examined += evidence is self.advantages and bool(match or search.had_enough)
        return match

    def _measure(self, search: EstimatorSearch, evidence: Evidence) -> None:
        """Of the ways to read the weights, the one that agrees best counts."""
        table = search.table
        is_measured = evidence.fitted or len(evidence.agreements) >= FULL_SEARCHES
        if is_measured or not table.sure.all() or self.is_modelled or len(table) < POOLED_STEPS:
            return
        found = [(each, signal) for signal in search.signals if (each := agreement(table, signal, search.head))]
        if found:
            best, signal = max(found, key=lambda pair: (pair[0].like is not None, abs(pair[0].correlation)))
            evidence.agreements.append(best)
            if best.like == "whole returns" and evidence is self.advantages:
                evidence.describe(messages.WHOLE_RETURN, 0)
            known = np.isfinite(signal)
            alike = (node.site for node, column in table.columns if slope_between(column[known], signal[known]))
            evidence.site = next(alike, evidence.site)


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
        whole = agreement(table, table.weights["raw"], None)
        sign = int(np.sign(whole.correlation)) if whole and whole.like == "whole returns" else 0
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
    if not (gamma[0] or fit.d[0]) and fit.a[0] + fit.c[0]:
        evidence.myopic += 1
    # A critic of the negated reward means that the script has turned a cost into a reward.
    of_target = 0
    if target is not None:
        of_target = target.ends.reward_sign() or np.sign(target.fit.level[0] * target.fit.usual_reward)
    if not sign and fit.c[0] and (of_target or _bootstraps(fit)):
        sign = -int(np.sign(fit.c[0]))
    if sign:
        evidence.signs.add(bool(sign > 0 or of_target < 0))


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


def _judge_target(table: StepTable, head: Node, match: EstimatorMatch | None, evidence: Evidence) -> None:
    """A return less the value holds the value once, with a minus sign."""
    own = table.values[head, False].own
    rest = (table.targets[head] - own)[np.isfinite(table.targets[head] + own)]
    if len(rest) >= 8 and np.abs(rest).max() < 1e-5 * np.nanstd(own):
        evidence.add_fault(messages.TARGET_IS_OWN_VALUE)
    if len(rest) >= 8 and abs(rest.mean()) < 1e-5 and abs(rest.std() - 1) < 0.05:
        evidence.add_fault(messages.TARGET_IS_STANDARDISED)
    if match is None or match.mistake or not np.nanstd(own) > 1e3 * match.fit.noise:
        return
    weight = match.fit.c
    if is_near(weight, -1):
        if error(match.fit.gamma) < 2e-3:
            evidence.describe(messages.name_target(match.fit), float(error(match.fit.gamma)))
    elif is_near(weight, -2):
        evidence.add_fault(messages.TARGET_IS_ADVANTAGE)
    elif not (-1 < weight[0] < 0 and _is_round(weight)):  # A target may go a set share of the way to the return.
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
