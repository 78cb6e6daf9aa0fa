"""`broadcast`: a vector meets a column, and the loss averages over every pair."""

import math
from typing import Any

import torch

from upswing.doctor.rules.rule import Backward, Rule
from upswing.doctor.tracing.operations import COPIES, DIFFERENCES, DISTANCES, SUMS, names
from upswing.doctor.tracing.provenance import Call, Node, Role, Weight, ancestors, lineage

BINARY = DIFFERENCES | DISTANCES | names("add mul div log_prob")
# Pairs built on purpose go through something else: a softmax, a kernel, a hinge, a mask or a choice among them.
AVERAGING = BINARY | SUMS | (COPIES - {"diagonal"}) | names("neg pow square abs stack")
CLIPPING = names("exp clamp clip")  # of a probability ratio
EXTREMES = names("min max minimum maximum")  # of two tensors


class Broadcasts(Rule):
    after_ops = DISTANCES

    def after(self, call: Call, node: Node, result: Any) -> None:
        if node.live and (pair := _pair(node)):
            self._blame(node, *pair)

    def backward(self, backward: Backward) -> None:
        if not backward.examined:
            return
        reached = list(ancestors([backward.loss], _averages))
        meetings = [(node, pair) for node in reached if (pair := _pair(node))]
        # A column that is paired with its own values was made for pairing.
        meant = {column for _, (vector, column) in meetings if lineage(vector)[-1] is lineage(column)[-1]}
        # Once made, the pairs meet more vectors and columns, so the deepest meeting is the cause.
        for node, pair in reversed(meetings):
            if pair[1] not in meant and not _is_deliberate(node, *pair):
                wide = _joint_shape(*pair)
                if not any(_joins_natural_pairs(other, wide) for other in reached):
                    self._blame(node, *pair)
                    return

    def _blame(self, node: Node, vector: Node, column: Node) -> None:
        if node.role is Role.SCORE:
            effect = "each action is paired with every sample's result, so none gets credit for its own"
        else:
            effect = "each prediction is compared with every target, so the model learns only the batch's mean"
        self.report(
            "broadcast",
            node.site,
            f"Shapes {list(vector.shape)} and {list(column.shape)} broadcast to "
            f"{list(_joint_shape(vector, column))} here, and the loss takes in all of it: {effect}. Give "
            f"both one shape, as with `.squeeze(-1)` on the column from {column.site.seen_from(node.site)}.",
        )


def _averages(node: Node) -> bool:
    if node.op in EXTREMES:
        return len(node.parents) == 2
    return node.op in AVERAGING or (node.op in CLIPPING and node.role is Role.SCORE)


def _pair(node: Node) -> tuple[Node, Node] | None:
    """The operands, if one has the other's shape and a last axis of 1, and they make more values than either."""
    if node.op not in BINARY or len(node.parents) != 2:
        return None
    first, second = node.parents
    if first.op in ("MultivariateNormal", "Dirichlet"):
        return None  # The last axis of its value is that of one draw.
    if first.op == "Normal" and first.parents:
        first = first.parents[0]
    for vector, column in ((first, second), (second, first)):
        if column.shape == (*vector.shape, 1) and math.prod(_joint_shape(vector, column)) > math.prod(vector.shape):
            return vector, column
    return None


def _joint_shape(vector: Node, column: Node) -> tuple[int, ...]:
    return torch.broadcast_shapes(vector.shape, column.shape)


def _joins_natural_pairs(node: Node, wide: tuple[int, ...]) -> bool:
    """Whether the pairs here meet a tensor that has their shape by nature, which shows that it was meant."""
    operands = [parent for parent in node.parents if parent.shape == wide]
    return _averages(node) and len(operands) > 1 and not all(map(_comes_from_pairs, operands))


def _comes_from_pairs(node: Node) -> bool:
    return any(map(_pair, ancestors([node], lambda other: other.shape == node.shape and _averages(other))))


def _is_deliberate(node: Node, vector: Node, column: Node) -> bool:
    if isinstance(lineage(vector)[-1], Weight):
        return True
    if node.op in DISTANCES or node.role is Role.SCORE:
        return False
    stood_up = column.op in COPIES and any(parent.shape == vector.shape for parent in column.parents)
    return stood_up and (column.site == node.site or (column.live and vector.live))
