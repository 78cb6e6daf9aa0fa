"""`wrong-sign` and one kind of `no-gradient`: the product of a log-probability and its weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.calls import Call
from upswing.doctor.operations import DIFFERENCES, DISTRIBUTIONS, DRAWS, LAYERS, PRODUCTS, is_binary
from upswing.doctor.provenance import Node, Role, Weight, graph, lineage, terms
from upswing.doctor.roles import SURPRISES, factors, residual
from upswing.doctor.rules.rule import Backward, Rule, Step

ACTING = DRAWS | {"rsample", "numpy", "tolist"}


@dataclass
class Factors:
    """What has multiplied log-probabilities on one line, over the whole run."""

    negative: bool = False
    first_number: float | None = None
    varies: bool = False  # as rewards do, and a coefficient does not


@dataclass
class Suspect:
    """The latest loss, if all its log-probabilities have one sign and a reward multiplies them."""

    site: Site
    sites: set[Site]  # the lines of all its factors
    weights: set[Weight]
    is_negated: bool


class PolicyLoss(Rule):
    before_ops = frozenset({"neg", "mul"})
    after_ops = PRODUCTS | ACTING | {"div"}

    def start(self) -> None:
        self._factors: dict[Site, Factors] = {}
        self._descents: dict[Site, set[Site]] = {}  # for a suspect product, the lines of all its factors
        self._pending: Suspect | None = None
        self._acquitted = self._acts = False

    def after(self, call: Call, node: Node, result: Any) -> None:
        if call.op in ACTING:
            self._acts |= node.derived
        elif call.op == "div":
            if node.role is Role.SCORE and isinstance(divisor := call.argument(1, "other"), Tensor):
                self._acquitted |= bool((divisor < 0).any())
        elif pair := factors(node):
            self._see_factor(call, node, pair)

    def _see_factor(self, call: Call, node: Node, pair: tuple[Node, Node | None]) -> None:
        seen = self._factors.setdefault(call.site, Factors())
        values = call.tensors()
        if len(values) == 2 and pair[1] is not None:
            factor = values[node.parents[0] is pair[0]]
            if not self._acts and is_binary(factor):
                return  # Where no action was ever drawn, zeros and ones are a mask and not a reward.
            low = factor.min().item() if factor.numel() else 0.0
            seen.varies |= factor.numel() > 1 and bool(factor.any())
            # `log_prob * -reward` has its minus sign, and `value - target` may be one too.
            seen.negative |= _is_negated(pair[1])
        else:
            low = node.number or 0.0
        seen.negative |= low < 0
        seen.first_number = low if seen.first_number is None else seen.first_number
        seen.varies |= low != seen.first_number

    def backward(self, backward: Backward) -> None:
        if not backward.examined:
            return
        self._pending = None
        for product, score, _ in backward.products:
            if self._factors[product.site].varies and self._scores_own_draw(score, backward):
                return
        if backward.products and backward.is_plain:
            self._weigh_sign(backward)

    def step(self, step: Step) -> None:
        if self._pending is not None and any(weight in self._pending.weights for weight, _ in step.weights):
            self._judge(self._pending, ascends=step.ascends)

    def write(self, call: Call, weight: Weight, tensor: Tensor) -> Callable[[], None] | None:
        """Without an optimizer, the way that a weight moves tells descent from ascent."""
        pending, gradient = self._pending, tensor.grad
        if pending is None or pending.is_negated or weight.owners or gradient is None or weight not in pending.weights:
            return None
        before = tensor.detach().clone()

        def compare() -> None:
            if slope := ((tensor.detach() - before) * gradient).sum().item():
                self._judge(pending, ascends=slope > 0)

        return compare

    def before(self, call: Call) -> None:
        """Turning the gradient round by hand is one more way to ascend."""
        if call.inputs and not call.inputs[0].live and lineage(call.inputs[0])[-1].op == "grad":
            factor = call.argument(1, "other")
            self.ledger.gradient_turned |= call.op == "neg" or (isinstance(factor, int | float) and factor < 0)

    def finish(self, *, complete: bool) -> None:
        if self._acquitted or self.ledger.gradient_turned:
            return
        for site, sites in self._descents.items():
            if not any(self._factors[other].negative for other in sites):
                self.report(
                    "wrong-sign",
                    site,
                    "The optimizer minimises log-probability times a reward that was never negative, so "
                    "the more an action earns, the less likely it becomes: the policy learns to do badly. "
                    "Use either a minus sign before the product or `maximize=True`, and not both. (If the "
                    "factor is a cost, the sign is right; subtract a baseline.)",
                )
                return

    def _weigh_sign(self, backward: Backward) -> None:
        parts = list(terms(backward.loss, monotone=True))
        signs = [-sign if node.op in SURPRISES else sign for node, sign in parts if node.is_source and node.live]
        products = [node for node, _ in parts if factors(node)]
        rewarded = [node for node in products if self._factors[node.site].varies]
        if not (signs and rewarded) or any(node.op == "rsample" for node in backward.graph):
            return
        if min(signs) != max(signs):
            self._acquitted |= rewarded[0].site in self._descents
            return
        weights = {node for node in backward.graph if isinstance(node, Weight)}
        self._pending = Suspect(rewarded[0].site, {node.site for node in products}, weights, signs[0] < 0)

    def _judge(self, suspect: Suspect, *, ascends: bool) -> None:
        if ascends == suspect.is_negated:
            self._descents.setdefault(suspect.site, set()).update(suspect.sites)
        else:
            self._acquitted |= ascends or suspect.site in self._descents

    def _scores_own_draw(self, score: Node, backward: Backward) -> bool:
        """Report a weighted log-probability of a reparameterised draw that reaches the loss in no other way."""
        for source in graph(score, lambda node: not node.is_source):
            if not source.is_source:
                continue
            draw = _scored_draw(source)
            if draw is None or _has_own_path(draw, backward.loss):
                return False
            self.report(
                "no-gradient",
                source.site,
                "This scores a draw that is still attached to its own distribution (made on "
                f"{draw.site.seen_from(source.site)}). The draw moves with the mean, so the two gradients "
                "cancel and the policy cannot learn where to act. Use sample() in place of rsample(), or "
                "detach the action.",
            )
            return True
        return False


def _is_negated(factor: Node) -> bool:
    made = lineage(factor)[-1]
    subtracts = made.op in DIFFERENCES and made.derived
    return made.op == "neg" or subtracts or (made.op == "mul" and (made.number or 0) < 0)


def _scored_draw(source: Node) -> Node | None:
    """The step at which the value being scored was made, with gradient, out of its distribution or mean."""
    difference = residual(source)
    operands = source.parents if source.op == "log_prob" else difference.parents[::-1] if difference else ()
    if len(operands) != 2:
        return None
    distribution, value = operands
    own = {distribution, *distribution.parents[:1]} if distribution.op in DISTRIBUTIONS else {distribution}
    for node in graph(value, lambda node: node not in own and node.op not in LAYERS):
        if node.op in ("rsample", "add") and own.intersection(node.parents):
            return node
    return None


def _has_own_path(draw: Node, loss: Node) -> bool:
    """Whether gradient reaches the draw other than through its score, a change of variables, or the reward."""
    seen, stack = set(), [loss]
    while stack and draw not in seen:
        node = stack.pop()
        if node in seen or not node.live:
            continue
        seen.add(node)
        if node.op not in ("log", "softplus") and (not node.is_source or _scored_draw(node) is not draw):
            stack += pair[:1] if (pair := factors(node)) else node.parents
    return draw in seen
