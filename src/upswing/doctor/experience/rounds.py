"""One round of a loop: the steps that it takes, and then what it learns from them."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from upswing.base.sites import Site
from upswing.doctor.experience.fingerprints import Numbers
from upswing.doctor.experience.journal import Move
from upswing.doctor.experience.readings import Pick, Reading
from upswing.doctor.provenance import Node


@dataclass
class Weighting:
    """The weights that one backward pass gave to steps, and what they were before they were standardised."""

    moves: list[Move]
    weights: Numbers
    raw: Numbers | None


@dataclass
class WatchedPolicy:
    site: Site  # where its advantages are made
    loss_site: Site
    lessons: list[Weighting] = field(default_factory=list)
    taught: set[Move] = field(default_factory=set)


@dataclass
class Critic:
    target: Node
    loss_site: Site
    targets: dict[Move, tuple[float, float]] = field(default_factory=dict)  # each with the value that met it
    is_alone: bool = True  # nothing else is asked of this head


class Round:
    def __init__(self) -> None:
        self.moves: list[Move] = []
        self.policies: dict[Node | None, WatchedPolicy] = {}
        self.critics: dict[Node, Critic] = {}
        self.values: dict[Node, dict[int, dict[int, float]]] = {}  # by head, by its count of steps, by key
        self.columns: deque[Numbers] = deque(maxlen=12)  # what came into PyTorch with one number for each step
        self._by_key: dict[int, list[Move]] = {}

    def add(self, move: Move) -> None:
        self.moves.append(move)
        for key in (move.key, *move.other_keys):
            self._by_key.setdefault(key, []).append(move)  # type: ignore[arg-type]

    def add_values(self, head: Node, version: int, keys: list[int], values: list[float]) -> None:
        """Advantages come from the critic as it was in acting, or as it is when the policy first learns."""
        versions = self.values.setdefault(head, {})
        if version not in versions:
            if self.policies and versions:
                return
            if len(versions) > 1:
                versions.popitem()
        versions.setdefault(version, {}).update(zip(keys, values, strict=True))

    def tie(self, reading: Reading | None, rows: int) -> list[Move | None]:
        """The step of each of a tensor's rows, or None where that is in doubt."""
        if reading is None or (found := reading.rows(rows)) is None:
            return [None] * rows
        keys, clocks = found
        options = [self._by_key.get(key, []) for key in keys]
        if all(len(moves) < 2 for moves in options):
            return [moves[0] if moves else None for moves in options]
        in_order = self._in_order(keys, reading.picks) if len(set(clocks)) == 1 else None
        if in_order and (clocks[0] > self.moves[-1].clock or all(move.clock == clocks[0] for move in in_order)):
            return [*in_order]
        # A row that was computed while acting is known by its time. Rows of one time come in their order.
        taken: Counter[tuple[int, int]] = Counter()
        tied: list[Move | None] = []
        for key, clock, moves in zip(keys, clocks, options, strict=True):
            if len(moves) > 1:
                moves = [move for move in moves if move.clock == clock][taken[key, clock] :]
                taken[key, clock] += 1
            tied.append(moves[0] if moves else None)
        return tied

    def valued(self, head: Node, values: Numbers) -> list[Move | None]:
        """The step that has each of these values, or None where several have."""
        steps: dict[float, set[Move]] = {}
        for table in self.values.get(head, {}).values():
            for key, value in table.items():
                steps.setdefault(value, set()).update(self._by_key.get(key, ()))
        found = (steps.get(value, ()) for value in values.tolist())
        return [next(iter(moves)) if len(moves) == 1 else None for moves in found]

    def _in_order(self, keys: list[int], picks: Sequence[Pick]) -> list[Move] | None:
        """Where observations recur, the rows may be the latest steps in some plain order, or picked from those."""
        for length, index in (*picks, (len(keys), slice(None))):
            rows = list(range(length))[index] if isinstance(index, slice) else index.flatten().tolist()
            for moves in (self.moves, [move for move in self.moves if not move.is_idle]):
                by_time = moves[-length:]
                if len(by_time) < length or len(rows) != len(keys):
                    continue
                for order in (by_time, sorted(by_time, key=lambda move: move.stream.number)):
                    if all(
                        order[row].key == key or key in order[row].other_keys
                        for row, key in zip(rows, keys, strict=True)
                    ):
                        return [order[row] for row in rows]
        return None
