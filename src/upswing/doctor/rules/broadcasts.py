"""`broadcast`: a vector meets a column, and the loss averages over every pair."""

from collections.abc import Iterator
from typing import Any

from upswing.doctor.operations import COPIES, DIFFERENCES, DISTANCES, RISING, SUMS, names
from upswing.doctor.provenance import Node, Role, ancestors, lineage
from upswing.doctor.rules.rule import Backward, Call, Rule

BINARY = DIFFERENCES | DISTANCES | names("add mul div min max minimum maximum log_prob")
# Scores built in pairs on purpose go through something else: a sum along one axis, a softmax, a hinge, a mask.
PASSES = BINARY | SUMS | RISING | COPIES | names("neg pow square abs stack")


class Broadcasts(Rule):
    after_ops = DISTANCES

    def after(self, call: Call, node: Node, result: Any) -> None:
        if node.live:
            self._examine(node)

    def backward(self, backward: Backward) -> None:
        if backward.examined:
            found = [node for node in ancestors([backward.loss], _keeps_pairs) if _keeps_pairs(node)]
            # A square that has been made meets more vectors and columns, so the deepest is the cause.
            for node in reversed(found):
                if node.op in BINARY and self._examine(node):
                    return

    def _examine(self, node: Node) -> bool:
        for vector, column in _pairs(node):
            if not _is_deliberate(node, vector, column):
                self._blame(node, vector, column)
                return True
        return False

    def _blame(self, node: Node, vector: Node, column: Node) -> None:
        size = vector.shape[-1]
        if node.role is Role.SCORE:
            effect = "each log-probability meets every sample's weight, so no action gets credit for its own result"
        else:
            effect = (
                "each prediction is compared with every target, so the model learns only the batch's mean"
            )
        self.report(
            "broadcast",
            node.site,
            f"Shapes {list(vector.shape)} and {list(column.shape)} broadcast to {[*vector.shape, size]} here, and "
            f"the loss takes in all of it: {effect}. Give both one shape, for example with `.squeeze(-1)` on the "
            f"column, which comes from {column.site.seen_from(node.site)}.",
        )


def _keeps_pairs(node: Node) -> bool:
    if node.op not in PASSES or node.op in ("diagonal", "masked_select", "masked_fill", "where"):
        return False
    if node.op in DISTANCES or not node.parents:
        return True
    if node.op in ("clamp", "clip", "clamp_min") and node.parents[0].op != "exp" and node.role is None:
        return False
    if node.op == "mul" and any(
        len(p.shape) > 1 and p.shape == node.shape and _is_mask(p) for p in node.parents
    ):
        return False
    given = node.parents[0].shape
    along_one_axis = len(given) > len(node.shape) > 0 and len(given) > 1 and given[-1] == given[-2] > 1
    return not along_one_axis


def _is_mask(node: Node) -> bool:
    return not node.derived and not any(
        _pairs(made) for made in ancestors([node], _keeps_pairs) if made.op in BINARY
    )


def _pairs(node: Node) -> list[tuple[Node, Node]]:
    return [
        (v, c)
        for v, c in _operands(node)
        if len(v.shape) == 1 and v.shape[0] > 1 and c.shape == (*v.shape, 1)
    ]


def _operands(node: Node) -> Iterator[tuple[Node, Node]]:
    if len(node.parents) == 2:
        first, second = node.parents
        if node.op == "log_prob":
            if first.op != "Normal" or not first.parents:
                return
            first = first.parents[0]
        yield first, second
        yield second, first


def _is_deliberate(node: Node, vector: Node, column: Node) -> bool:
    if lineage(vector)[-1] is lineage(column)[-1] and lineage(vector)[-1].op not in ("adopted", "tensor"):
        return True
    if node.op in DISTANCES or node.role is Role.SCORE:
        return False
    stood_up = column.op in COPIES and column.parents and column.parents[0].shape == vector.shape
    return bool(stood_up) and (column.site == node.site or (column.live and vector.live))
