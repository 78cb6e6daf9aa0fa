"""The rule that sees the env: it gathers each round of the loop, and has it judged."""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from upswing.doctor import operations as ops
from upswing.doctor.calls import Call
from upswing.doctor.experience.acting import ActingRecord
from upswing.doctor.experience.critics import Critics
from upswing.doctor.experience.decisions import Decisions
from upswing.doctor.experience.diagnosis import Diagnosis
from upswing.doctor.experience.fingerprints import Numbers, numbers
from upswing.doctor.experience.journal import Journal, Move
from upswing.doctor.experience.origins import where_made
from upswing.doctor.experience.readings import NodeReader
from upswing.doctor.experience.rounds import Round, WatchedPolicy, Weighting
from upswing.doctor.experience.scoring import Scoring
from upswing.doctor.experience.sheet import Sheet, slope_between
from upswing.doctor.experience.shifts import Shifts
from upswing.doctor.provenance import Node
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tape import Entry, PolicyTerm
from upswing.doctor.taps import EnvCall

SPREADS = ops.names("std var std_mean var_mean mean")
LONGEST_ROUND = 2**17  # steps
PATIENCE = 400  # backward passes, after which a loop with no policy term is taken to have none


@contextmanager
def _quietly() -> Iterator[None]:
    """NaN stands for what was not seen, and is no reason to warn the user."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


class Audit(Rule):
    after_ops = NodeReader.OPERATIONS | Decisions.OPERATIONS | Critics.OPERATIONS | SPREADS | ops.CONVERSIONS

    def start(self) -> None:
        self._journal, self._reader, self._decisions = Journal(), NodeReader(), Decisions()
        self._acting, self._scoring, self._critics = ActingRecord(), Scoring(), Critics()
        self._round = Round()
        self._shifts, self._passes = Shifts(), 0
        self._is_learnt = False  # the policy has begun to learn from this round
        self._follows = self._follows_next = True
        self._diagnoses: dict[Node | None, Diagnosis] = {}
        self._unstandardised: deque[Tensor] = deque(maxlen=6)
        self._stepped_at = -1
        self._descends = self._ascends = self._has_policy_term = False

    def after(self, call: Call, node: Node, result: Any) -> None:
        if not (self._journal.clock and (self._follows or self._follows_next)):
            return
        op = call.op
        if op in NodeReader.OPERATIONS:
            self._reader.time = self.ledger.time
            self._reader.follow(call, node, result)
        if op in ops.CONVERSIONS:
            if not self._is_learnt and result.numel() == len(self._round.moves) > 8:
                self._round.columns.append(numbers(result).ravel())
        elif node.reading is None:
            if op in SPREADS and call.inputs:
                self._unstandardised.append(call.args[0].detach().clone())
        elif op in Decisions.OPERATIONS:
            self._decisions.see(call, node, result, self.ledger.time, self._reader.fed_back)
        elif op in Critics.OPERATIONS:
            self._critics.see(call, node, result, self._round)
        elif op in SPREADS and not node.live:
            self._unstandardised.append(call.args[0].detach().clone())

    def env_call(self, call: EnvCall) -> None:
        journal, reader = self._journal, self._reader
        moves = journal.enter(call)
        if moves:
            self.ledger.acted_at, self.ledger.rewards_differ = self.ledger.time, journal.rewards_differ
            self._shifts.see(moves)
        if self._follows or self._follows_next:
            reader.know(journal.shown)
            self._act(call, moves)
        elif moves and self._is_learnt:
            self._close()
        self.ledger.is_resting = not (self._follows or self._is_learnt)
        if call.method != "observe":
            reader.clock, reader.fed_back = journal.clock, None

    def _act(self, call: EnvCall, moves: list[Move]) -> None:
        if not moves:
            return
        self._decisions.match(moves, self.ledger.time, in_order=call.kind in ("single", "vector"))
        moves = [move for move in moves if move.decision is not None]
        if moves and call.kind == "parallel":
            self._critics.name_states(moves, self._reader.known)
        if (self._is_learnt and (moves or not self._follows)) or len(self._round.moves) > LONGEST_ROUND:
            self._close()
        self._reader.know([move.key for move in moves])
        for move in moves if self._follows else ():
            self._acting.see(move)
            self._round.add(move)

    def backward(self, backward: Backward) -> None:
        self.ledger.is_resting = False
        self._passes += 1
        term = backward.term if self._follows and backward.is_plain else None
        has_scores = bool(term and term.scores) if self._follows else backward.loss.entry is not None
        self._has_policy_term |= has_scores and backward.examined and bool(backward.products)
        ends_round = has_scores and (self._round.moves or not self._follows or self._passes > PATIENCE)
        if not self._is_learnt and (ends_round or (self._passes > PATIENCE and not self._has_policy_term)):
            counts = (each.advantages.counts for each in self._diagnoses.values())
            self._is_learnt = True
            self._follows_next = self._shifts.wants_next(each for each in counts if each["fitted"])
        taught = sum(len(policy.taught) for policy in self._round.policies.values())
        if term and has_scores and taught < len(self._round.moves):
            self._learn(backward, term)

    def step(self, step: Step) -> None:
        self._stepped_at = self.ledger.time
        self._ascends |= step.ascends
        self._descends |= not step.ascends

    def finish(self, *, complete: bool) -> None:
        self._close()
        self._acting.report(self.casebook)
        if not self._acting.is_blind:
            self._scoring.report(self.casebook)
        for diagnosis in self._diagnoses.values() if not self._is_misaligned else ():
            with _quietly():
                diagnosis.flush()
            diagnosis.report(
                self.casebook, descends=self._descends and not (self._ascends or self.ledger.gradient_turned)
            )
        if (why := self._why_unchecked()) is not None:
            self.casebook.unchecked.append(f"returns and advantages, since {why}")

    @property
    def _is_misaligned(self) -> bool:
        return self._scoring.is_a_step_late or self._acting.is_blind

    def _why_unchecked(self) -> str | None:
        if any(diagnosis.is_understood for diagnosis in self._diagnoses.values()) and not self._is_misaligned:
            return None
        if self._is_misaligned:
            return "observations and actions are out of step. Run the doctor again once that is mended."
        if not self._has_policy_term:
            return "no loss weights the log-probabilities of actions." if self._journal.clock else None
        if not self._journal.clock:
            return "no Gymnasium or PettingZoo env was seen, so the samples could not be tied to steps."
        if not self._diagnoses:
            return "the samples in the loss could not be tied to the env's steps."
        if not any(diagnosis.sheets for diagnosis in self._diagnoses.values()):
            return "too few samples in the loss could be tied to steps that follow one another."
        return "they follow no rule that the doctor knows. That is no fault: V-trace and AWR follow none either."

    def _learn(self, backward: Backward, term: PolicyTerm) -> None:
        round = self._round
        tied: dict[Node | None, list[tuple[Entry, list[Move | None]]]] = {}
        for score in term.scores:
            if (reading := score.node.reading) is not None and score.value.numel():
                rows = min(len(reading.keys), score.value.numel())
                if score.value.numel() % rows == 0 and any(moves := round.tie(reading, rows)):
                    tied.setdefault(reading.model, []).append((score, moves))
        for model, scores in tied.items():
            if model not in round.policies:
                product, factor = next(((p, f) for p, _, f in backward.products if f is not None), (None, None))
                meets = product.site if product else backward.site
                known = self._diagnoses.get(model)
                round.policies[model] = WatchedPolicy(
                    known.advantages.site if known else where_made(factor, meets), meets
                )
            policy = round.policies[model]
            steps = {move for _, moves in scores for move in moves if move}
            if steps <= policy.taught:
                continue
            weights = dict.fromkeys((move for _, moves in scores for move in moves if move), 0.0)
            for score, moves in scores:
                of_rows = numbers(term.weights[score]).reshape(len(moves), -1).mean(1)
                # A step that is drawn twice into one batch has its weight once.
                for move, weight in dict(zip(moves, of_rows.tolist(), strict=True)).items():
                    if move is not None:
                        weights[move] += weight
            row = np.array([*weights.values()])
            if np.ptp(row) > 0 or len(row) < 4:  # Imitation weights all its samples alike.
                for score, moves in (
                    islice(scores, 64) if len(steps) == sum(sum(map(bool, moves)) for _, moves in scores) else ()
                ):
                    self._scoring.see(score, moves, term, self._stepped_at)
            policy.lessons.append(Weighting([*weights], row, self._raw(row)))
            policy.taught |= steps

    def _raw(self, weights: Numbers) -> Numbers | None:
        for tensor in reversed(self._unstandardised):
            if tensor.numel() == len(weights) and slope_between(raw := numbers(tensor).ravel(), weights):
                return raw
        return None

    def _close(self) -> None:
        round, self._round, self._is_learnt = self._round, Round(), False
        if not self._follows:
            self._acting.forget_streams()
        self._follows = self._follows_next
        self._critics.carry_over(self._round)
        for model, policy in round.policies.items():
            if model not in self._diagnoses:
                self._diagnoses[model] = Diagnosis.of(policy)
            with _quietly():
                self._diagnoses[model].add(Sheet.of(round, policy), round.critics)
