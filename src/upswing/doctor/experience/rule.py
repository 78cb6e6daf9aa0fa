"""The rule that sees the env: it gathers each iteration of the loop, and has it judged."""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.experience.acting import ActingCheck, Decisions
from upswing.doctor.experience.critics import Critics
from upswing.doctor.experience.diagnosis import Diagnosis
from upswing.doctor.experience.env_steps import EnvStep, StepLog, is_truncation
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.experience.input_rows import InputTracker
from upswing.doctor.experience.iterations import Iteration, WatchedPolicy, Weighting
from upswing.doctor.experience.samples import SampleCheck
from upswing.doctor.experience.scoring import ScoringCheck
from upswing.doctor.experience.step_table import StepTable, slope_between
from upswing.doctor.rules.rule import Backward, Rule
from upswing.doctor.tracing import operations as ops
from upswing.doctor.tracing.env_calls import EnvCall
from upswing.doctor.tracing.history import MOST_WORK
from upswing.doctor.tracing.provenance import Call, Node, Weight, ancestors, graph, where_made
from upswing.doctor.tracing.tape import Entry, PolicyTerm

SPREADS = ops.names("std var std_mean var_mean mean")
COLUMNS = ops.CONVERSIONS | ops.names("add sub mul div stack cat flip cumsum getitem")
LONGEST_ITERATION = 2**17  # steps
MOST_PASSES = 400  # backward passes, after which a loop with no policy term is taken to have none
FIRST_ITERATIONS, ENOUGH_TRUNCATIONS = 3, 2  # are seen before the doctor stands back
STEP_WORK, TABLE_WORK = 2, 1000  # What following a step and judging an iteration cost, in operations.

TiedScore = tuple[Entry, list[EnvStep | None]]  # log-probabilities, and the step of each row


@contextmanager
def _quietly() -> Iterator[None]:
    """NaN stands for what was not seen, and is no reason to warn the user."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


class ExperienceRule(Rule):
    after_ops = InputTracker.OPERATIONS | Decisions.OPERATIONS | Critics.OPERATIONS | SPREADS | COLUMNS

    def start(self) -> None:
        self._log, self._tracker, self._decisions = StepLog(), InputTracker(), Decisions()
        self._acting, self._scoring, self._critics = ActingCheck(), ScoringCheck(), Critics()
        self._iteration, self._samples = Iteration(), SampleCheck()
        self._passes = self._learnt = 0  # backward passes, and iterations that the policy has learnt from
        self._is_learnt = False  # the policy has begun to learn from this iteration
        self._truncates = False  # an env has been seen to
        self._diagnoses: dict[Node | None, Diagnosis] = {}
        self._unstandardised: deque[Tensor] = deque(maxlen=6)
        self._has_policy_term = False

    @property
    def wants_more(self) -> bool:  # type: ignore[override]
        return self.may_want_more and (self._learnt < FIRST_ITERATIONS or self._truncates)

    @property
    def may_want_more(self) -> bool:  # type: ignore[override]
        """The first iterations, and a truncation if the env makes any: those may come only once the policy is good."""
        if self.history.work >= MOST_WORK or not (self._log.clock and self._has_policy_term):
            return False
        seen = [each.advantages.ends.interruptions for each in self._diagnoses.values() if each.advantages.fitted]
        return self._learnt < FIRST_ITERATIONS or max(seen, default=ENOUGH_TRUNCATIONS) < ENOUGH_TRUNCATIONS

    def after(self, call: Call, node: Node, result: Any) -> None:
        if not self._log.clock or (self._passes > MOST_PASSES and not self._has_policy_term):
            return
        op = call.op
        if op in InputTracker.OPERATIONS:
            self._tracker.time = self.history.time
            self._tracker.follow(call, node, result)
        if op in COLUMNS and not (self._is_learnt or node.live) and result.numel() == len(self._iteration.steps) > 8:
            self._iteration.columns.append((node, numbers(result).ravel()))
        if op in ops.CONVERSIONS:
            return
        if node.input_rows is None:
            if op in SPREADS and call.inputs:
                self._unstandardised.append(call.args[0].detach().clone())
        elif op in Decisions.OPERATIONS:
            self._decisions.see(call, node, result, self.history.time, self._tracker.fed_back)
        elif op in Critics.OPERATIONS:
            self._critics.see(call, node, result, self._iteration)
        elif op in SPREADS and not node.live:
            self._unstandardised.append(call.args[0].detach().clone())

    def env_call(self, call: EnvCall) -> None:
        log, tracker, history = self._log, self._tracker, self.history
        if not self._truncates and is_truncation(call):
            self._truncates = True
            if history.is_away:  # It is to come back for the next.
                self._close()
                log.forget()
        if history.is_away and not self.wants_more:
            return
        if steps := log.enter(call):
            history.acted_at, history.rewards_differ = history.time, log.rewards_differ
            history.work += STEP_WORK * len(steps)
        tracker.know(log.shown)
        self._act(call, steps)
        if call.method != "observe":
            tracker.clock, tracker.fed_back = log.clock, None

    def _act(self, call: EnvCall, steps: list[EnvStep]) -> None:
        if not steps:
            return
        self._decisions.match(steps, self.history.time, in_order=call.kind in ("single", "vector"))
        steps = [step for step in steps if step.decision is not None]
        if steps and call.kind == "parallel":
            self._critics.name_states(steps, self._tracker.known)
        if (self._is_learnt and steps) or len(self._iteration.steps) > LONGEST_ITERATION:
            self._close()
        self._tracker.know([step.key for step in steps])
        for step in steps:
            self._acting.see(step)
            self._iteration.add(step)

    def backward(self, backward: Backward) -> None:
        self._passes += 1
        if not (backward.is_plain and (term := backward.term) and term.scores):
            if self._passes > MOST_PASSES and not self._has_policy_term:
                self._iteration = Iteration()
            return
        self._has_policy_term |= backward.examined and bool(backward.products)
        self._is_learnt |= bool(self._iteration.steps)
        if sum(len(policy.weighted) for policy in self._iteration.policies.values()) < len(self._iteration.steps):
            with _quietly():
                self._learn(backward, term)

    def finish(self, *, complete: bool) -> None:
        self._close()
        self._acting.report(self.findings)
        if not self._acting.is_mostly_stale:
            with _quietly():
                self._scoring.report(self.findings, has_other_ratio=self._samples.has_other_ratio)
                self._samples.report(self.findings)
        if not self._is_misaligned:
            for diagnosis in self._diagnoses.values():
                with _quietly():
                    diagnosis.flush()
                diagnosis.report(self.findings)
                if diagnosis.falls_with_reward:
                    self.history.falling_with_reward.append(diagnosis.advantages.loss_site)
        if (why := self._why_unchecked()) is not None:
            self.findings.unchecked.append(f"returns and advantages, since {why}")

    @property
    def _is_misaligned(self) -> bool:
        return self._scoring.is_a_step_late or self._acting.is_mostly_stale or self._samples.runs_past_ends

    def _why_unchecked(self) -> str | None:
        if any(diagnosis.is_understood for diagnosis in self._diagnoses.values()) and not self._is_misaligned:
            return None
        if self._is_misaligned:
            return "the samples are not the steps that they seem to be. Run the doctor again once that is mended."
        if not self._has_policy_term:
            return "no loss weights the log-probabilities of actions." if self._log.clock else None
        if not self._log.clock:
            return "no Gymnasium or PettingZoo env was seen, so the samples could not be tied to steps."
        if not self._diagnoses:
            return "the samples in the loss could not be tied to the env's steps."
        if not any(diagnosis.examined for diagnosis in self._diagnoses.values()):
            return "too few samples in the loss could be tied to steps that follow one another."
        measured = [each.advantages.correlation for each in self._diagnoses.values() if each.advantages.agreements]
        nearest = f" Their correlation with the nearest sound estimator is {min(measured):.2f}." if measured else ""
        return f"they follow no exact rule that the doctor knows, so a fault in them may have gone unseen.{nearest}"

    def _learn(self, backward: Backward, term: PolicyTerm) -> None:
        iteration = self._iteration
        tied: dict[Node | None, list[TiedScore]] = {}
        for score in term.scores:
            if (input_rows := score.node.input_rows) is not None and score.value.numel():
                rows = min(len(input_rows.keys), score.value.numel())
                if score.value.numel() % rows == 0:
                    tied.setdefault(input_rows.model, []).append((score, iteration.tie(input_rows, rows)))
        for model, scores in tied.items():
            product, factor = next(((p, f) for p, _, f in backward.products if f is not None), (None, None))
            meets = product.site if product else backward.site
            version = max(node.stepped_at for node in graph(scores[0][0].node) if isinstance(node, Weight))
            if not any(step for _, steps in scores for step in steps):
                if len(term.ratios) == 1 and not iteration.policies and version <= iteration.steps[0].decision.time:
                    self._samples.see_ratio(term.ratios[0], None, version)
            elif model not in iteration.policies:
                known = self._diagnoses.get(model)
                site = known.advantages.site if known else where_made(factor, meets)
                iteration.policies[model] = WatchedPolicy(site, meets, _is_modelled(factor))
            self._add_weights(iteration.policies.get(model), scores, term, meets, version)

    def _add_weights(
        self, policy: WatchedPolicy | None, scores: list[TiedScore], term: PolicyTerm, site: Site, version: int
    ) -> None:
        """`version` is the time of the policy's last step."""
        tied = [step for _, steps in scores for step in steps if step]
        weights, untied = dict.fromkeys(tied, 0.0), list[int]()
        for score, steps in scores:
            of_rows = numbers(term.weights[score]).reshape(len(steps), -1).mean(1)
            # A step that is drawn twice into one batch has its weight once.
            for step, weight in dict(zip(steps, of_rows.tolist(), strict=True)).items():
                if step is not None:
                    weights[step] += weight
            if term.ratios or of_rows.min() < 0:
                untied += (key for key, step in zip(score.node.input_rows.keys, steps, strict=False) if not step)
        row = np.array([*weights.values()])
        is_imitation = len(row) >= 4 and not np.ptp(row) > 0  # It weights all its samples alike.
        self._samples.see_weights(site, {} if is_imitation else weights, untied)
        if policy is None or policy.weighted.issuperset(tied):
            return
        for score, steps in scores[:64] if len(weights) == len(tied) and not is_imitation else ():
            fresh = [step if step and step.is_sure and step.decision.time >= version else None for step in steps]
            if any(fresh):
                self._samples.see_scores(score, fresh, version)
                if len(term.ratios) == len(term.scores) == 1:
                    self._samples.see_ratio(term.ratios[0], fresh, version)
                self._scoring.see(
                    score, [step if step and self._samples.agrees(step, version) else None for step in fresh]
                )
        policy.weightings.append(Weighting([*weights], row, self._before_standardising(row)))
        policy.weighted.update(tied)

    def _before_standardising(self, weights: Numbers) -> Numbers | None:
        for tensor in reversed(self._unstandardised):
            if tensor.numel() == len(weights) and slope_between(raw := numbers(tensor).ravel(), weights):
                return raw
        return None

    def _close(self) -> None:
        iteration, was_learnt = self._iteration, self._is_learnt
        self._iteration, self._is_learnt = Iteration(), False
        self._learnt += was_learnt
        self._samples.close(iteration.steps)
        self._critics.carry_over(self._iteration)
        for model, policy in iteration.policies.items():
            if model not in self._diagnoses:
                self._diagnoses[model] = Diagnosis.of(policy)
            self.history.work += min(TABLE_WORK, 20 * len(iteration.steps))
            with _quietly():
                self._diagnoses[model].add(StepTable.of(iteration, policy), iteration.critics)
        for step in iteration.steps:  # One that is kept as evidence would hold every later step, and its graph.
            step.decision = step.next = None


def _is_modelled(factor: Node | None) -> bool:
    nearby = islice(
        ancestors([factor] if factor else [], lambda node: node.op not in ops.LAYERS and not node.role), 600
    )
    return any(node.op in ops.LAYERS and node.shape[-1:] != (1,) for node in nearby)
