"""`zero-advantage` and `zero-gradient`: the graph is whole, but nothing flows along it."""

import math
from collections import Counter
from itertools import islice
from typing import Any

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tracing.operations import DIFFERENCES, LAYERS
from upswing.doctor.tracing.provenance import Call, Node, Weight, ancestors, describe, lineage

PASSES = 3
STEPS = 4  # layers that start at zero begin to get gradient one after another
FLAT = {
    "round": "`round`",
    "floor": "`floor`",
    "ceil": "`ceil`",
    "sign": "`sign`",
    "clamp": "a clamp whose input is always outside its bounds",
    "relu": "a ReLU whose input is never positive",
}


class ZeroGradients(Rule):
    after_ops = frozenset(FLAT)

    def start(self) -> None:
        self._passes = 0
        self._has_weight = False  # some log-probability has had a weight
        self._suspect: tuple[Site, str | None] | None = None
        self._zero: Counter[Weight] = Counter()
        self._nonzero: set[Weight] = set()
        self._flat: dict[Site, Node | None] = {}  # None once an operation on that line has let gradient through
        self._last: Backward | None = None

    def after(self, call: Call, node: Node, result: Any) -> None:
        if node.live and self._flat.get(call.site, node) is not None:
            passes = result.any() if call.op == "relu" else call.op == "clamp" and (result == call.args[0]).any()
            self._flat[call.site] = None if passes else node

    def backward(self, backward: Backward) -> None:
        self._last = backward if backward.examined else self._last
        term = None if self._has_weight else backward.term
        if term is None or not term.scores:
            return
        # Of a ratio whose two sides both have gradient, each side has its weight.
        self._has_weight = any(term.score_weights(ratio).any() for ratio in (1.0, 0.1))
        self._has_weight |= any(all(p.live for p in r.comparison.node.parents) for r in term.ratios if r.comparison)
        self._passes += 1
        factors = [(product, factor) for product, _, factor in backward.products if factor is not None]
        if not self._has_weight and (self._suspect is None or self._suspect[1] is None):
            causes = (cause for _, factor in factors if (cause := _cause_of_zeros(factor)))
            self._suspect = next(causes, (factors[0][0].site if factors else backward.site, None))

    def step(self, step: Step) -> None:
        for weight, tensor in step.weights:
            if weight not in self._nonzero and tensor.grad is not None and not weight.cleared and weight.backwards:
                if _any(tensor.grad):
                    self._nonzero.add(weight)
                    self._zero.pop(weight, None)
                else:
                    self._zero[weight] += 1

    def finish(self, *, complete: bool) -> None:
        if self._passes and not self._has_weight:
            self._report_advantages()
        elif self._nonzero:
            self._report_weights()

    def _report_advantages(self) -> None:
        """Before the first reward, all advantages are rightly zero."""
        assert self._suspect is not None
        site, cause = self._suspect
        if self._passes >= (1 if cause else PASSES) and (cause or self.history.rewards_differ):
            self.report(
                "zero-advantage",
                site,
                f"Every advantage is exactly zero, in all {self._passes} passes, so reward never moves the policy. "
                + (cause or "The env's rewards do differ. Check that the advantages are filled in before their use."),
            )

    def _report_weights(self) -> None:
        # A loss on differences, such as a ranking, rightly gives nothing to the last bias.
        dead = [weight for weight, steps in self._zero.items() if steps >= STEPS]
        if not any(len(weight.shape) > 1 or "bias" not in weight.name for weight in dead) or self._last is None:
            return
        flat = (node for node in self._flat.values() if node and set(dead) & set(ancestors([node], lambda n: n.live)))
        scaled = (node for node in self._last.graph if node.op == "mul" and node.number == 0)
        scaled = (node for node in scaled if set(dead) & set(ancestors([node], lambda n: n.live)))
        users = [node for node in self._last.graph if set(dead).intersection(node.parents)]
        if node := next(flat, None):
            cause = f"Its only way to the loss is through {FLAT[node.op]}, here, whose slope is 0."
        elif node := next(scaled, None):
            cause = "Its term is multiplied by 0 here. If that is meant, freeze it with requires_grad_(False)."
        else:
            node = users[0] if users else dead[0]
            cause = (
                "Look for an input or a next layer that is all zeros, a saturated activation, a factor of 0, or a "
                "softmax over one entry."
            )
        self.report(
            "zero-gradient",
            node.site,
            f"The gradient of {describe(dead)} is exactly zero in all {self._zero[dead[0]]} steps, so that part "
            f"of the model never learns. {cause}",
        )


def _any(gradient: Tensor) -> bool:
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())


def _cause_of_zeros(factor: Node) -> tuple[Site, str] | None:
    for node in islice(ancestors([factor], lambda node: node.op not in LAYERS), 256):
        if node.op not in DIFFERENCES or len(node.parents) != 2:
            continue
        whole, part = (lineage(parent)[-1] for parent in node.parents)
        if whole is part and node.parents[0].shape == node.parents[1].shape and not _is_picked(node):
            return node.site, "This subtracts a tensor from itself. Subtract the baseline from the return."
        if part.op == "mean" and part.parents and lineage(part.parents[0])[-1] is whole:
            shape = part.parents[0].shape
            if math.prod(shape) == math.prod(part.shape):
                return node.site, (
                    f"This subtracts a mean that is taken over an axis of length 1, of a tensor of shape "
                    f"{list(shape)}, which is the tensor itself. Standardise over all samples of a batch."
                )
    return None


def _is_picked(difference: Node) -> bool:
    return any(node.op == "getitem" for parent in difference.parents for node in lineage(parent))
