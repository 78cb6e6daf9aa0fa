"""Tells probabilities and log-probabilities from other numbers, by how they were made."""

from typing import Any

from upswing.doctor.tracing.operations import COPIES, CROSS_ENTROPIES, DIFFERENCES, JOINS, PICKS, PRODUCTS, RISING, SUMS
from upswing.doctor.tracing.provenance import LINEAR, Node, Role, ancestors, lineage

SOFTMAX_ROLES = {"softmax": Role.PROBABILITIES, "log_softmax": Role.LOG_PROBABILITIES}
LOGS = {Role.PROBABILITIES: Role.LOG_PROBABILITIES, Role.CHOSEN: Role.SCORE}
PICKED = {Role.PROBABILITIES: Role.CHOSEN, Role.LOG_PROBABILITIES: Role.SCORE}
KEEPS_ROLE = COPIES | JOINS | PICKS | (RISING - {"exp", "max", "min"}) | {"add", "div"}
KEEPS_SCORE = LINEAR | PRODUCTS | RISING | PICKS
SCORERS = frozenset({"log_prob", "log_sigmoid", "fused_scores"})
SQUARES = frozenset({"pow", "square"})
OPERATIONS = KEEPS_SCORE | CROSS_ENTROPIES | SOFTMAX_ROLES.keys() | SQUARES | SCORERS | {"log"}
# The scores that are minus a log-probability, up to a constant.
NEGATIVE_LOG_LIKELIHOODS = CROSS_ENTROPIES | SQUARES


def assign(node: Node, args: tuple[Any, ...]) -> None:
    op = node.op
    if (op == "div" or op in SQUARES) and _mark_gaussian(node):
        return
    if op in SOFTMAX_ROLES:
        node.role = SOFTMAX_ROLES[op]
    elif op in SCORERS or op in CROSS_ENTROPIES or (op == "log" and _is_logistic(node)):
        node.role, node.is_source = Role.SCORE, True
    elif (parent := _leading_parent(node)) is not None:
        node.role = _inherit(node, parent, args)
        node.is_source = node.role is Role.SCORE and parent.role is not Role.SCORE
    elif op in DIFFERENCES and len(node.parents) == 2 and lineage(node.parents[1])[-1].op == "logsumexp":
        node.role = Role.LOG_PROBABILITIES


def factors(node: Node) -> tuple[Node, Node | None] | None:
    """The live score in a product and the tensor that multiplies it, which is None for a Python number."""
    if node.op not in PRODUCTS or node.role is not Role.SCORE or node.is_source:
        return None
    scores = [parent for parent in node.parents if parent.role is Role.SCORE and parent.live]
    if not scores:
        return None
    return scores[0], next((parent for parent in node.parents if parent is not scores[0]), None)


def residual(source: Node) -> Node | None:
    """The `action - mean` that a Gaussian log-density written out by hand is the square of."""
    return lineage(source.parents[0], frozenset({"div"}))[-1] if source.op in SQUARES and source.parents else None


def _mark_gaussian(node: Node) -> bool:
    """Recognise `((a - m) / s) ** 2` and `-(a - m) ** 2 / v`, where the spread is learnt."""
    line = lineage(node, SQUARES | {"div", "neg", "mul"})
    squares = [place for place, step in enumerate(line) if step.op in SQUARES]
    divisors = [step.parents[1] for step in line if step.op == "div" and len(step.parents) == 2]
    if line[-1].op != "sub" or len(squares) != 1 or len(divisors) != 1 or line[squares[0]].is_source:
        return False
    spread = ancestors(divisors, lambda step: step.op in COPIES | SQUARES | {"add", "mul", "clamp"})
    if not any(step.derived and step.op in ("exp", "softplus") for step in spread):
        return False
    for step in line[: squares[0] + 1]:
        step.role = Role.SCORE
    line[squares[0]].is_source = True
    return True


def _is_logistic(log: Node) -> bool:
    return lineage(log, COPIES | {"log", "rsub", "add", "clamp"})[-1].op == "sigmoid"


def _leading_parent(node: Node) -> Node | None:
    """The parent whose role passes on. What has a gradient takes no role from a constant beside it."""
    leader = None
    for parent in node.parents:
        if parent.role is not None and (parent.live or not node.live):
            if parent.role is Role.SCORE:
                return parent
            leader = leader or parent
    return leader


def _inherit(node: Node, parent: Node, args: tuple[Any, ...]) -> Role | None:
    op, role = node.op, parent.role
    assert role is not None
    if role is Role.SCORE:
        return role if op in KEEPS_SCORE else None
    if op == "log":
        return LOGS.get(role)
    if op == "exp":
        return Role.PROBABILITIES if role is Role.LOG_PROBABILITIES else None
    if role in PICKED and _picks(node, parent, args):
        return PICKED[role]
    if op in KEEPS_ROLE or (role is Role.CHOSEN and op in SUMS):
        return role
    masked = op == "mul" and role is not Role.LOG_PROBABILITIES and sum(p.live for p in node.parents) <= 1
    return role if masked else None


def _picks(node: Node, parent: Node, args: tuple[Any, ...]) -> bool:
    """Whether the operation selects entries of the last axis."""
    if node.op == "getitem":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        last = index[-1] if index else None
        reaches_last = len(index) == len(parent.shape) or any(part is Ellipsis for part in index)
        return reaches_last and not (last is None or last is Ellipsis or isinstance(last, slice))
    if node.op == "mul":
        return any(lineage(other)[-1].op in ("one_hot", "scatter", "eye") for other in node.parents)
    return node.op in PICKS
