"""What the policy is given when it acts: `stale-observation` and `state-survives-reset`.

Each step of an env is first joined to the forward pass that chose its action.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.experience.env_steps import EnvStep, Keys, Stream
from upswing.doctor.experience.input_rows import InputRows
from upswing.doctor.experience.messages import SURVIVES
from upswing.doctor.report import Findings, Tally
from upswing.doctor.tracing.operations import DRAWS, names
from upswing.doctor.tracing.provenance import Call, Node, Role, ancestors
from upswing.doctor.tracing.tape import policy_of

REMEMBERED_OBSERVATIONS = 100_000
SAMPLERS = DRAWS | names("rsample normal")
EXITS = names("numpy array tolist item")
REMEMBERED_DECISIONS = 256


@dataclass(eq=False, slots=True)
class Decision:
    """A forward pass that something was drawn from. Failing that, one whose result left PyTorch."""

    node: Node
    input_rows: InputRows
    site: Site
    time: int
    is_draw: bool
    policy: Tensor | None  # its probabilities or means
    fed_back: Site | None  # where a cell that is written by hand took its old state
    draws: list[Tensor] = field(default_factory=list)
    used: set[int] = field(default_factory=set)
    rows: int = 0


class Decisions:
    OPERATIONS = SAMPLERS | EXITS

    def __init__(self) -> None:
        self._pending: deque[Decision] = deque(maxlen=REMEMBERED_DECISIONS)
        self._draws_actions = False

    def see(self, call: Call, node: Node, result: Any, time: int, fed_back: Site | None) -> None:
        is_table = node.role is Role.PROBABILITIES or node.role is Role.LOG_PROBABILITIES
        is_sampler = call.op in SAMPLERS
        if not (is_sampler or is_table) and self._draws_actions:
            return
        last = self._pending[-1] if self._pending else None
        if last is None or last.input_rows is not node.input_rows:
            last = Decision(
                node, node.input_rows, call.site, time, False, None, fed_back, rows=len(node.input_rows.keys)
            )
            self._pending.append(last)
        if (is_sampler or is_table) and not last.is_draw and call.args:
            last.is_draw, last.site = True, call.site
            last.policy = policy_of(call.args[0], None if is_sampler else node.role)
        if is_sampler:
            last.draws.append(result.detach())

    def match(self, steps: list[EnvStep], time: int, *, in_order: bool) -> None:
        """Give the steps their decisions. Those of one env or vector are `in_order`; a team's need not be."""
        since = min(step.since for step in steps)
        while self._pending and self._is_spent(self._pending[0], time):
            self._pending.popleft()
        fresh = [
            each for each in reversed(self._pending) if each.input_rows.rank[0] >= since and len(each.used) < each.rows
        ]
        fresh = [each for each in fresh if each.is_draw] or fresh
        places = _by_observation(fresh, steps)
        is_sure = places is not None
        if places is None:
            places = _by_position([each for each in fresh if each.time == time], steps)
            is_sure = in_order and bool(places) and places[0][0].is_draw and places[0][0].rows == len(steps)
        for step, (decision, row) in zip(steps, places, strict=False):
            keys = decision.input_rows.rows(decision.rows)
            assert keys is not None
            decision.used.add(row)
            step.decision, step.row, step.key, step.is_sure = decision, row, keys[0][row], is_sure
            step.clock = keys[1][row]
            self._draws_actions |= decision.is_draw

    def _is_spent(self, decision: Decision, time: int) -> bool:
        is_old = decision.time < time and decision is not self._pending[-1]
        return is_old or len(decision.used) == decision.rows or (self._draws_actions and not decision.is_draw)


def _by_observation(decisions: list[Decision], steps: list[EnvStep]) -> list[tuple[Decision, int]] | None:
    """Rows that hold the very observations, if every step has one."""
    for decision in decisions:
        keys = decision.input_rows.keys
        if len(keys) == len(steps) and all(key in step.shown for key, step in zip(keys, steps, strict=True)):
            return [(decision, row) for row in range(len(keys))]
    free: dict[int, list[tuple[Decision, int]]] = {}
    for decision in decisions[::-1] if len(steps) > 1 else decisions:
        if decision.rows != len(decision.input_rows.keys):
            continue
        for row, key in enumerate(decision.input_rows.keys):
            if row not in decision.used:
                free.setdefault(key, []).append((decision, row))
    places = [next((free[key].pop(0) for key in step.shown if free.get(key)), None) for step in steps]
    found = [place for place in places if place is not None]
    return found if len(found) == len(steps) else None


def _by_position(decisions: list[Decision], steps: list[EnvStep]) -> list[tuple[Decision, int]]:
    """Where the script transforms observations, the latest rows are taken for the steps, in their order."""
    if not decisions:
        return []
    latest = decisions[0]
    if (
        latest.draws
        and not latest.used
        and latest.draws[0].numel() == len(steps)
        and latest.input_rows.rows(len(steps))
    ):
        latest.rows = len(steps)
    if latest.rows >= len(steps):
        free = [row for row in range(latest.rows) if row not in latest.used]
        return [(latest, row) for row in free[: len(steps)]] if len(free) >= len(steps) else []
    each = decisions[: len(steps)][::-1]
    return [(decision, 0) for decision in each] if [one.rows for one in each] == [1] * len(steps) else []


class _Previous(NamedTuple):
    """A stream's step before this one."""

    key: int | None
    shown: Keys
    final: Keys
    carried_state: bool


@dataclass
class _InputCounts:
    """What the policy was given, at either the first steps of episodes or the later ones."""

    steps: int = 0
    unchanged: int = 0  # the env gave the same observation again, so there is no telling
    stale: Tally = field(default_factory=Tally)  # the input of the step before

    def always_stale(self, at_least: int) -> bool:
        return self.stale.count >= at_least and self.stale.count + self.unchanged >= 0.98 * self.steps


class ActingCheck:
    def __init__(self) -> None:
        self.is_mostly_stale = False  # within episodes, so that no sample is what it seems
        self._observations: set[int] = set()
        self._previous: dict[Stream, _Previous] = {}
        self._first, self._later = _InputCounts(), _InputCounts()
        self._returned = self._recurred = 0  # observations that the env gave, and those it had given before
        self._old, self._old_at_first = Tally(), 0  # inputs that are any earlier observation
        self._survived = Tally()

    def see(self, step: EnvStep) -> None:
        input_rows = step.decision.input_rows
        if len(self._observations) > REMEMBERED_OBSERVATIONS:
            self._observations.clear()
            self._previous.clear()
        carried = bool(step.decision.fed_back or (input_rows.carried and input_rows.carried[step.row]))
        previous = self._previous.get(step.stream)
        self._previous[step.stream] = _Previous(step.key, step.shown, step.final, carried)
        if step.final:
            self._returned += 1
            if step.final[0] in self._observations:
                self._recurred += 1
        if step.key not in step.shown:
            # Among a list of envs, a row that holds this env's last observation is this env's.
            if previous is not None and step.decision.is_draw and step.key in previous.shown:
                step.is_sure = True
            if step.is_sure and step.key in self._observations and _also_sees(step):
                step.is_sure = False
        if previous is not None and step.is_sure and not step.is_idle:
            self._count_input(step, previous)
            # A vector env's idle step belongs to neither episode, so a reset on either side of it will do.
            if not step.age and carried and (previous.carried_state or not step.follows_idle):
                self._survived.add(step.decision.fed_back or input_rows.state_site)
        self._observations.update(step.shown, step.final)

    def report(self, findings: Findings) -> None:
        self._report_stale(findings)
        survived, starts = self._survived, self._first.steps
        if survived.site and survived.count >= starts / 2:
            where = f"At {survived.count} of {starts} episode starts"
            message = f"{where}, this is given the state that the last episode left. {SURVIVES}"
            findings.add("state-survives-reset", survived.site, message)

    def _count_input(self, step: EnvStep, previous: _Previous) -> None:
        counts, site = self._later if step.age else self._first, step.decision.input_rows.site
        counts.steps += 1
        repeats = (
            step.key == previous.key or step.key in previous.shown or (not step.age and step.key in previous.final)
        )
        if not step.shown or step.key in step.shown:
            if repeats:
                counts.unchanged += 1
            return
        if repeats:
            counts.stale.add(site)
        if step.key in self._observations:
            self._old.add(site)
            if not step.age:
                self._old_at_first += 1

    def _stale_inputs(self) -> tuple[Tally, bool]:
        """The inputs that prove the fault, if any do, and whether all are at the starts of episodes."""
        first, later, old = self._first, self._later, self._old
        # Where observations recur, an old one may be the script's own encoding of the new one.
        if old.count >= 2 and self._recurred < 0.25 * self._returned:
            return old, old.count == self._old_at_first
        if later.always_stale(16) and (old.count or first.steps > first.stale.count):
            return later.stale, False
        if first.always_stale(4) and not later.stale.count and self._old_at_first:
            return first.stale, True
        return Tally(), False

    def _report_stale(self, findings: Findings) -> None:
        stale, only_at_starts = self._stale_inputs()
        if stale.site is None:
            return
        if only_at_starts:
            where = f"At {stale.count} of {self._first.steps} episode starts"
            remedy = "Keep the observation that reset() returns."
        else:
            self.is_mostly_stale = stale.count > self._later.steps / 2
            where = f"In {stale.count} of {self._first.steps + self._later.steps} steps"
            remedy = "After step(), go on from its observation."
        findings.add(
            "stale-observation",
            stale.site,
            f"{where}, the policy is given an earlier observation here, and not the one that the env has just "
            f"returned, so it acts on a state that is gone. {remedy}",
        )


def _also_sees(step: EnvStep) -> bool:
    """Whether the policy has read the new observation too, as it does where each frame has its own pass."""
    nodes = islice(ancestors([step.decision.node], lambda node: node.derived), 256)
    return any(node.input_rows is not None and not set(step.shown).isdisjoint(node.input_rows.keys) for node in nodes)
