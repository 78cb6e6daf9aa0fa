"""What each head with one output predicts, and what it is trained towards."""

from collections import deque
from typing import Any

from torch import Tensor

from upswing.doctor import operations as ops
from upswing.doctor.calls import Call
from upswing.doctor.experience.fingerprints import numbers
from upswing.doctor.experience.journal import Move
from upswing.doctor.experience.rounds import Critic, Round
from upswing.doctor.provenance import Node, Weight, lineage

HEADS = ops.names("linear matmul")
SQUARES = ops.names("pow square mul abs")
RESHAPES = ops.COPIES | ops.names("cat concat stack vstack hstack")


class Critics:
    OPERATIONS = HEADS | SQUARES | ops.DISTANCES | {"sub", "getitem"}

    def __init__(self) -> None:
        self._latest: deque[tuple[Weight, int, int, list[int], list[float]]] = deque(maxlen=64)
        self._differences: dict[Node, tuple[Call, int, Weight]] = {}

    def see(self, call: Call, node: Node, result: Any, round: Round) -> None:
        if call.op == "getitem" and _takes_a_column(call):
            node.is_column = True
        if call.op in HEADS or call.op == "getitem":
            if (head := _head(node)) and (rows := node.reading.rows(result.numel())):
                values = result.detach().flatten().tolist()
                self._latest.append((head, head.steps, node.reading.rank[0], rows[0], values))
                round.add_values(head, head.steps, rows[0], values)
        elif not (node.live and node.role is None):
            return
        elif call.op in SQUARES:
            is_square = self._differences and (call.op != "mul" or len(set(call.inputs)) < len(call.inputs))
            if is_square and (found := self._differences.pop(lineage(call.inputs[0], RESHAPES)[-1], None)):
                self._regress(*found, round)
        elif len(call.inputs) == 2 and len(call.args) >= 2:
            for side, given in enumerate(call.inputs):
                if given.live and given.reading is not None and (head := _head_behind(given)):
                    if call.op != "sub":
                        self._regress(call, side, head, round)
                    else:
                        # It is a regression only if it is squared. Python numbers and in-place forms have no target.
                        self._keep(node, call, side, head)
                    return

    def name_states(self, moves: list[Move], known: set[int]) -> None:
        """A team's critic may see more than any agent does. What it read as they acted stands for their steps."""
        for _, _, clock, keys, _ in self._latest:
            if clock == moves[0].clock and len(keys) in (1, len(moves)) and keys[0] not in known:
                for move, key in zip(moves, keys * len(moves), strict=False):
                    if key != move.key and key not in move.other_keys:
                        move.other_keys += (key,)

    def carry_over(self, round: Round) -> None:
        """A round is known to be over only at the next one's first step, whose values have been computed by then."""
        for head, version, _, keys, values in self._latest:
            if version == head.steps:
                round.add_values(head, version, keys, values)
        self._differences.clear()

    def _keep(self, node: Node, call: Call, side: int, head: Weight) -> None:
        if not call.in_place:
            args = tuple(value.detach() if isinstance(value, Tensor) else value for value in call.args[:2])
            self._differences[node] = Call("sub", False, call.function, args, {}, call.site, call.inputs), side, head
            if len(self._differences) > 4096:
                del self._differences[next(iter(self._differences))]

    def _regress(self, call: Call, side: int, head: Weight, round: Round) -> None:
        values, targets = numbers(call.args[side]).ravel(), numbers(call.args[1 - side]).ravel()
        if not round.moves or len(values) != len(targets) or not len(values):
            return
        if head not in round.critics:
            round.critics[head] = Critic(call.inputs[1 - side], call.site)
        critic = round.critics[head]
        critic.is_alone &= critic.loss_site == call.site
        if critic.loss_site == call.site and len(critic.targets) < len(round.moves):
            is_buffer = lineage(call.inputs[side], RESHAPES)[-1].op == "setitem"
            moves = round.valued(head, values) if is_buffer else round.tie(call.inputs[side].reading, len(values))
            for move, target, value in zip(moves, targets.tolist(), values.tolist(), strict=True):
                if move is not None:
                    critic.targets.setdefault(move, (target, value))


def _head_behind(node: Node) -> Weight | None:
    """The head whose values these are, reshaped, joined or written into a buffer."""
    line = lineage(node, RESHAPES)
    if line[-1].op == "setitem" and line[-1].parents:
        line = lineage(line[-1].parents[-1], RESHAPES)
    return next(filter(None, map(_head, line)), None)


def _takes_a_column(call: Call) -> bool:
    """Whether it is the last output of a wider layer, where some models keep the value beside the logits."""
    layer, index = call.inputs[0], call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    if (
        layer.op not in HEADS
        or (width := layer.shape[-1]) < 3
        or not (len(index) == len(layer.shape) or index[0] is ...)
    ):
        return False
    return type(index[-1]) in (int, slice) and range(width)[index[-1]] in (width - 1, range(width - 1, width))


def _head(node: Node) -> Weight | None:
    if node.op == "getitem" and node.parents and isinstance(table := node.parents[0], Weight):
        return table if len(table.shape) == 1 and node.reading is not None else None
    if node.is_column and node.parents:
        node = node.parents[0]
    elif node.op not in HEADS or node.shape[-1:] != (1,):
        return None
    return next((parent for parent in node.parents if isinstance(parent, Weight)), None)
