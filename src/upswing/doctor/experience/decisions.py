"""Joins each step of an env to the forward pass that chose its action."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.calls import Call
from upswing.doctor.experience.journal import Move
from upswing.doctor.experience.readings import Reading
from upswing.doctor.operations import DRAWS, names
from upswing.doctor.provenance import Node, Role
from upswing.doctor.tape import policy_of

SAMPLERS = DRAWS | names("rsample normal")
EXITS = names("numpy array tolist item")
REMEMBERED_DECISIONS = 256


@dataclass(eq=False, slots=True)
class Decision:
    """A forward pass that something was drawn from. Failing that, one whose result left PyTorch."""

    node: Node
    reading: Reading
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
        if last is None or last.reading is not node.reading:
            last = Decision(node, node.reading, call.site, time, False, None, fed_back, rows=len(node.reading.keys))
            self._pending.append(last)
        if (is_sampler or is_table) and not last.is_draw and call.args:
            last.is_draw, last.site = True, call.site
            last.policy = policy_of(call.args[0], None if is_sampler else node.role)
        if is_sampler:
            last.draws.append(result.detach())

    def match(self, moves: list[Move], time: int, *, in_order: bool) -> None:
        """Give the moves their decisions. Those of one env or vector are `in_order`; a team's need not be."""
        since = min(move.since for move in moves)
        while self._pending and self._is_spent(self._pending[0], time):
            self._pending.popleft()
        fresh = [
            each for each in reversed(self._pending) if each.reading.rank[0] >= since and len(each.used) < each.rows
        ]
        fresh = [each for each in fresh if each.is_draw] or fresh
        places = _by_observation(fresh, moves)
        is_sure = places is not None
        if places is None:
            places = _by_position([each for each in fresh if each.time == time], moves)
            is_sure = in_order and bool(places) and places[0][0].is_draw and places[0][0].rows == len(moves)
        for move, (decision, row) in zip(moves, places, strict=False):
            keys = decision.reading.rows(decision.rows)
            assert keys is not None
            decision.used.add(row)
            move.decision, move.row, move.key, move.is_sure = decision, row, keys[0][row], is_sure
            move.clock = keys[1][row]
            self._draws_actions |= decision.is_draw

    def _is_spent(self, decision: Decision, time: int) -> bool:
        is_old = decision.time < time and decision is not self._pending[-1]
        return is_old or len(decision.used) == decision.rows or (self._draws_actions and not decision.is_draw)


def _by_observation(decisions: list[Decision], moves: list[Move]) -> list[tuple[Decision, int]] | None:
    """Rows that hold the very observations, if every move has one."""
    for decision in decisions:
        keys = decision.reading.keys
        if len(keys) == len(moves) and all(key in move.shown for key, move in zip(keys, moves, strict=True)):
            return [(decision, row) for row in range(len(keys))]
    free: dict[int, list[tuple[Decision, int]]] = {}
    for decision in decisions[::-1] if len(moves) > 1 else decisions:
        for row, key in enumerate(decision.reading.keys if decision.rows == len(decision.reading.keys) else ()):
            if row not in decision.used:
                free.setdefault(key, []).append((decision, row))
    places = [next((free[key].pop(0) for key in move.shown if free.get(key)), None) for move in moves]
    return None if None in places else places  # type: ignore[return-value]


def _by_position(decisions: list[Decision], moves: list[Move]) -> list[tuple[Decision, int]]:
    """Where the script transforms observations, the latest rows are taken for the moves, in their order."""
    if not decisions:
        return []
    latest = decisions[0]
    if latest.draws and not latest.used and latest.draws[0].numel() == len(moves) and latest.reading.rows(len(moves)):
        latest.rows = len(moves)
    if latest.rows >= len(moves):
        free = [row for row in range(latest.rows) if row not in latest.used]
        return [(latest, row) for row in free[: len(moves)]] if len(free) >= len(moves) else []
    each = decisions[: len(moves)][::-1]
    return [(decision, 0) for decision in each] if [one.rows for one in each] == [1] * len(moves) else []
