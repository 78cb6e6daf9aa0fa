"""The rule that sees the env: it gathers each iteration of the loop, and has it judged."""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from upswing.doctor.experience.acting import ActingCheck, Decisions
from upswing.doctor.experience.critics import Critics
from upswing.doctor.experience.diagnosis import Diagnosis
from upswing.doctor.experience.env_steps import EnvStep, StepLog
from upswing.doctor.experience.episode_ends import EndCounts
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.experience.input_rows import InputTracker
from upswing.doctor.experience.iterations import Iteration, WatchedPolicy, Weighting
from upswing.doctor.experience.scoring import ScoringCheck
from upswing.doctor.experience.step_table import StepTable, slope_between
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tracing import operations as ops
from upswing.doctor.tracing.env_calls import EnvCall
from upswing.doctor.tracing.provenance import Call, Node, where_made
from upswing.doctor.tracing.tape import Entry, PolicyTerm

SPREADS = ops.names("std var std_mean var_mean mean")
LONGEST_ITERATION = 2**17  # steps
MOST_PASSES = 400  # backward passes, after which a loop with no policy term is taken to have none
FIRST_ITERATIONS, FIRST_STEPS = 3, 1024  # are all followed
EVERY = 31  # and of the later iterations, one in this many
ENOUGH_ENDS = 8
MOST_EXTRA_ITERATIONS = 48  # for the sake of a kind of end

TiedScore = tuple[Entry, list[EnvStep | None]]  # log-probabilities, and the step of each row


class SamplingSchedule:
    """Which iterations are followed. A loop does the same in each, and following one costs as much as running it."""

    def __init__(self) -> None:
        self._iterations = self._steps = self._extra = 0
        self._calls = 0  # of `step`, in this iteration
        self._terminated = self._truncated = False  # some episode, in this iteration
        self._latest: list[EnvStep] = []

    def see(self, steps: list[EnvStep]) -> None:
        self._steps, self._calls, self._latest = self._steps + len(steps), self._calls + 1, steps
        for step in steps:
            self._terminated |= step.terminated
            self._truncated |= step.truncated

    def wants_next(self, examined: list[EndCounts]) -> bool:
        """Ask once an iteration, with each policy's counts of the ends that have been examined."""
        will_terminate = self._terminated
        will_truncate = self._truncated or any(
            step.stream.age + self._calls >= step.stream.limit for step in self._latest
        )
        self._calls, self._terminated, self._truncated = 0, False, False
        self._iterations += 1
        if self._iterations < FIRST_ITERATIONS or self._steps < FIRST_STEPS or self._iterations % EVERY == 0:
            return True
        few_terminations = any(ends.terminations_cut.total < ENOUGH_ENDS for ends in examined)
        few_truncations = any(ends.truncations_cut.total < ENOUGH_ENDS for ends in examined)
        if (will_terminate and few_terminations) or (will_truncate and few_truncations):
            self._extra += 1
            return self._extra <= MOST_EXTRA_ITERATIONS
        return False


@contextmanager
def _quietly() -> Iterator[None]:
    """NaN stands for what was not seen, and is no reason to warn the user."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


class ExperienceRule(Rule):
    after_ops = InputTracker.OPERATIONS | Decisions.OPERATIONS | Critics.OPERATIONS | SPREADS | ops.CONVERSIONS

    def start(self) -> None:
        self._log, self._tracker, self._decisions = StepLog(), InputTracker(), Decisions()
        self._acting, self._scoring, self._critics = ActingCheck(), ScoringCheck(), Critics()
        self._iteration = Iteration()
        self._schedule, self._passes = SamplingSchedule(), 0
        self._is_learnt = False  # the policy has begun to learn from this iteration
        self._follows = self._follows_next = True
        self._diagnoses: dict[Node | None, Diagnosis] = {}
        self._unstandardised: deque[Tensor] = deque(maxlen=6)
        self._stepped_at = -1
        self._has_policy_term = False

    def after(self, call: Call, node: Node, result: Any) -> None:
        if not (self._log.clock and (self._follows or self._follows_next)):
            return
        op = call.op
        if op in InputTracker.OPERATIONS:
            self._tracker.time = self.history.time
            self._tracker.follow(call, node, result)
        if op in ops.CONVERSIONS:
            if not self._is_learnt and result.numel() == len(self._iteration.steps) > 8:
                self._iteration.columns.append(numbers(result).ravel())
        elif node.input_rows is None:
            if op in SPREADS and call.inputs:
                self._unstandardised.append(call.args[0].detach().clone())
        elif op in Decisions.OPERATIONS:
            self._decisions.see(call, node, result, self.history.time, self._tracker.fed_back)
        elif op in Critics.OPERATIONS:
            self._critics.see(call, node, result, self._iteration)
        elif op in SPREADS and not node.live:
            self._unstandardised.append(call.args[0].detach().clone())

    def env_call(self, call: EnvCall) -> None:
        log, tracker = self._log, self._tracker
        steps = log.enter(call)
        if steps:
            self.history.acted_at, self.history.rewards_differ = self.history.time, log.rewards_differ
            self._schedule.see(steps)
        if self._follows or self._follows_next:
            tracker.know(log.shown)
            self._act(call, steps)
        elif steps and self._is_learnt:
            self._close()
        self.history.is_skipping = not (self._follows or self._is_learnt)
        if call.method != "observe":
            tracker.clock, tracker.fed_back = log.clock, None

    def _act(self, call: EnvCall, steps: list[EnvStep]) -> None:
        if not steps:
            return
        self._decisions.match(steps, self.history.time, in_order=call.kind in ("single", "vector"))
        steps = [step for step in steps if step.decision is not None]
        if steps and call.kind == "parallel":
            self._critics.name_states(steps, self._tracker.known)
        if (self._is_learnt and (steps or not self._follows)) or len(self._iteration.steps) > LONGEST_ITERATION:
            self._close()
        self._tracker.know([step.key for step in steps])
        if self._follows:
            for step in steps:
                self._acting.see(step)
                self._iteration.add(step)

    def backward(self, backward: Backward) -> None:
        self.history.is_skipping = False
        self._passes += 1
        term = backward.term if self._follows and backward.is_plain else None
        has_scores = bool(term and term.scores) if self._follows else backward.loss.entry is not None
        self._has_policy_term |= has_scores and backward.examined and bool(backward.products)
        ends_iteration = has_scores and (self._iteration.steps or not self._follows or self._passes > MOST_PASSES)
        if not self._is_learnt and (ends_iteration or (self._passes > MOST_PASSES and not self._has_policy_term)):
            examined = [each.advantages.ends for each in self._diagnoses.values() if each.advantages.fitted]
            self._is_learnt = True
            self._follows_next = self._schedule.wants_next(examined)
        weighted = sum(len(policy.weighted) for policy in self._iteration.policies.values())
        if term and has_scores and weighted < len(self._iteration.steps):
            self._learn(backward, term)

    def step(self, step: Step) -> None:
        self._stepped_at = self.history.time

    def finish(self, *, complete: bool) -> None:
        self._close()
        self._acting.report(self.findings)
        if not self._acting.is_mostly_stale:
            self._scoring.report(self.findings)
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
        return self._scoring.is_a_step_late or self._acting.is_mostly_stale

    def _why_unchecked(self) -> str | None:
        if any(diagnosis.is_understood for diagnosis in self._diagnoses.values()) and not self._is_misaligned:
            return None
        if self._is_misaligned:
            return "observations and actions are out of step. Run the doctor again once that is mended."
        if not self._has_policy_term:
            return "no loss weights the log-probabilities of actions." if self._log.clock else None
        if not self._log.clock:
            return "no Gymnasium or PettingZoo env was seen, so the samples could not be tied to steps."
        if not self._diagnoses:
            return "the samples in the loss could not be tied to the env's steps."
        if not any(diagnosis.examined for diagnosis in self._diagnoses.values()):
            return "too few samples in the loss could be tied to steps that follow one another."
        return "they follow no rule that the doctor knows. That is no fault: V-trace and AWR follow none either."

    def _learn(self, backward: Backward, term: PolicyTerm) -> None:
        iteration = self._iteration
        tied: dict[Node | None, list[TiedScore]] = {}
        for score in term.scores:
            if (input_rows := score.node.input_rows) is not None and score.value.numel():
                rows = min(len(input_rows.keys), score.value.numel())
                if score.value.numel() % rows == 0 and any(steps := iteration.tie(input_rows, rows)):
                    tied.setdefault(input_rows.model, []).append((score, steps))
        for model, scores in tied.items():
            if model not in iteration.policies:
                product, factor = next(((p, f) for p, _, f in backward.products if f is not None), (None, None))
                meets = product.site if product else backward.site
                known = self._diagnoses.get(model)
                iteration.policies[model] = WatchedPolicy(
                    known.advantages.site if known else where_made(factor, meets), meets
                )
            self._add_weights(iteration.policies[model], scores, term)

    def _add_weights(self, policy: WatchedPolicy, scores: list[TiedScore], term: PolicyTerm) -> None:
        tied = [step for _, steps in scores for step in steps if step]
        if policy.weighted.issuperset(tied):
            return
        weights = dict.fromkeys(tied, 0.0)
        for score, steps in scores:
            of_rows = numbers(term.weights[score]).reshape(len(steps), -1).mean(1)
            # A step that is drawn twice into one batch has its weight once.
            for step, weight in dict(zip(steps, of_rows.tolist(), strict=True)).items():
                if step is not None:
                    weights[step] += weight
        row = np.array([*weights.values()])
        is_imitation = len(row) >= 4 and not np.ptp(row) > 0  # It weights all its samples alike.
        if len(weights) == len(tied) and not is_imitation:
            for score, steps in scores[:64]:
                self._scoring.see(score, steps, term, self._stepped_at)
        policy.weightings.append(Weighting([*weights], row, self._before_standardising(row)))
        policy.weighted.update(tied)

    def _before_standardising(self, weights: Numbers) -> Numbers | None:
        for tensor in reversed(self._unstandardised):
            if tensor.numel() == len(weights) and slope_between(raw := numbers(tensor).ravel(), weights):
                return raw
        return None

    def _close(self) -> None:
        iteration, self._iteration, self._is_learnt = self._iteration, Iteration(), False
        if not self._follows:
            self._acting.forget_streams()
        self._follows = self._follows_next
        self._critics.carry_over(self._iteration)
        for model, policy in iteration.policies.items():
            if model not in self._diagnoses:
                self._diagnoses[model] = Diagnosis.of(policy)
            with _quietly():
                self._diagnoses[model].add(StepTable.of(iteration, policy), iteration.critics)
