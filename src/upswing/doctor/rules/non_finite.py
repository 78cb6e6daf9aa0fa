"""`non-finite`: the first operation that made an inf or a NaN, once that value goes on to do harm.

Infinities are ordinary in masks and NaNs in statistics. So each is only traced, from its origin through whatever
it spoils, until it reaches a layer, a distribution, a loss or a gradient.
"""

import re
from collections import deque
from typing import Any

import torch
from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor import operations as ops
from upswing.doctor.calls import Call
from upswing.doctor.provenance import Node, Weight, ancestors
from upswing.doctor.rules import poisons
from upswing.doctor.rules.feedback import Feedback
from upswing.doctor.rules.poisons import Poison, is_finite
from upswing.doctor.rules.rule import Backward, Rule, Step

# Finite inputs give these finite results, so they are checked only when an input is spoilt.
BOUNDED = ops.names("""
    clone neg abs tanh sigmoid relu leaky_relu elu gelu silu softplus clamp clip min minimum maximum dropout
    zeros ones zeros_like ones_like new_zeros arange eye zero entropy repeat grad cat stack copy
""")
SAFE = BOUNDED | ops.VIEWS | ops.PICKS | ops.SOFTMAXES | ops.RANDOM | ops.CHOICES
UNWRITTEN = ops.names("empty empty_like new_empty empty_strided new")
STEEP = ops.names("sqrt pow acos asin")
REFUSERS = ops.DISTRIBUTIONS | ops.DRAWS | ops.names("log_prob normal binary_cross_entropy")
LARGE = 1e4  # from here on, a result's size is kept on record


class _Written:
    """Every operation but those that hand out memory as they find it."""

    def __contains__(self, op: object) -> bool:
        return op not in UNWRITTEN


def is_alarming(result: Any) -> bool:
    """Whether it is a tensor of numbers that are large or not finite."""
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return False
    # For a few numbers, Python's own sum is several times faster.
    if (count := result.numel()) == 1:
        total = result.item()
    elif count <= 32 and result.dim() <= 2:
        total = sum(result.tolist()) if result.dim() == 1 else sum(map(sum, result.tolist()))
    else:
        total = (result.detach() if result.requires_grad else result).sum().item()
    return not -LARGE < total < LARGE


def inspect_adopted(node: Node, tensor: Tensor) -> None:
    if is_alarming(tensor) and not is_finite(tensor):
        node.poison = poisons.arrival(node.site, tensor)


class NonFinite(Rule):
    after_ops = _Written()

    def start(self) -> None:
        self._sizes: dict[tuple[Site, str], deque[float]] = {}
        self._steep: dict[Site, Poison] = {}
        self._shown: tuple[Poison, Site] | None = None
        self._runaway: Poison | None = None
        self._last_loss: Node | None = None
        self._feedback = Feedback()

    def after(self, call: Call, node: Node, result: Any) -> None:
        poison = None
        for parent in call.inputs:
            if parent.poison is not None and (poison is None or poison.is_mask):
                poison = parent.poison
        if call.op in ops.EXPORTS:
            if poison is not None and not poison.is_mask:
                self._see_export(call, node, poison)
        elif not isinstance(result, Tensor):
            node.poison = poison
        elif (poison is not None or call.op not in SAFE) and result.is_floating_point():
            self._inspect(call, node, result, poison)

    def failed(self, call: Call, error: Exception) -> None:
        for poison in (node.poison for node in call.inputs if node.poison is not None and call.op in REFUSERS):
            if not poison.is_mask or call.op == "Categorical":
                self._blame(poisons.spoilt_mask(call, poison) if poison.is_mask else poison, call.site, f"`{call.op}`")
                self.casebook.explain(error)

    def backward(self, backward: Backward) -> None:
        self._last_loss = backward.loss
        if backward.loss.poison is not None:
            self._blame(backward.loss.poison, backward.site, "the loss")

    def step(self, step: Step) -> None:
        self._feedback.see_step(step.weights)
        self._check_gradients([tensor.grad for _, tensor in step.weights], step.site)

    def write(self, call: Call, weight: Weight, tensor: Tensor) -> None:
        if weight.fresh and not weight.owners:
            self._check_gradients([tensor.grad], call.site)

    def crashed(self, error: Exception) -> None:
        if self.casebook.has("non-finite") and re.search(r"\b(nan|inf)\b", str(error), re.IGNORECASE):
            self.casebook.explain(error)

    def finish(self, *, complete: bool) -> None:
        """Beside a healthy loss, a NaN that is printed is only a statistic. Without a loss it is the result."""
        if self._shown is not None and self._last_loss is None:
            self._blame(*self._shown, "a result")

    def _inspect(self, call: Call, node: Node, result: Tensor, inherited: Poison | None) -> None:
        if call.op == "setitem" and call.inputs[0].poison is None:
            result = torch.as_tensor(call.args[2])  # The rest of a buffer may be large, or not written yet.
        is_large = is_alarming(result)
        if call.op in ops.LAYERS:
            self._feedback.see_layer(call, node, is_large=is_large)
        if not is_large:
            if call.op in STEEP and node.live and (steep := poisons.infinite_slope(call)):
                self._steep[call.site] = steep
        elif result.isfinite().all():
            self._sizes.setdefault((call.site, call.op), deque(maxlen=256)).append(poisons.peak(result))
        elif inherited is not None and inherited.is_mask:
            node.poison = poisons.spoilt_mask(call, inherited) if result.isnan().any() else inherited
        else:
            node.poison = inherited or poisons.origin(call, result) or self._overflow(call)
            spoils_model = call.op in ops.LAYERS or (call.op in ops.SOFTMAXES and result.isnan().any())
            if spoils_model and node.derived:
                self._blame(node.poison, call.site, f"`{call.op}`")

    def _overflow(self, call: Call) -> Poison:
        # A ReLU can swallow the first -inf of a growing value, which then overflows again somewhere else.
        if self._runaway is not None:
            return self._runaway
        own = self._sizes.get((call.site, call.op), ())
        sizes = list(own if len(own) > 2 else max(self._sizes.values(), key=len, default=()))
        grew = len(sizes) > 2 and sizes[-1] > 10 * sizes[0]
        poison = poisons.overflow(call, sizes if grew else [], self.ledger.living_weights())
        self._runaway = poison if grew else None
        return poison

    def _see_export(self, call: Call, node: Node, poison: Poison) -> None:
        if poison.is_overflow or (node.live and node.role is not None):
            self._blame(poison, call.site, "a result")
        elif node.live and self._shown is None:
            self._shown = poison, call.site

    def _check_gradients(self, gradients: list[Tensor | None], site: Site) -> None:
        if self._last_loss is None or all(each is None or each.is_sparse or is_finite(each) for each in gradients):
            return
        used = [] if self.casebook.has("non-finite") else list(ancestors([self._last_loss], lambda node: node.live))
        causes = [node.poison for node in used if node.poison is not None and not node.poison.is_mask]
        causes += (self._steep[node.site] for node in used if node.op in STEEP and node.site in self._steep)
        unknown = Poison(
            site, "A derivative overflows.", "torch.autograd.detect_anomaly() will show which.", is_overflow=True
        )
        self._blame(causes[0] if causes else unknown, site, "the gradient of a finite loss")

    def _blame(self, poison: Poison, site: Site, victim: str) -> None:
        # Training would blame its own divergence, which is only the effect of a state that grew first.
        if poison.is_overflow and (runaway := self._feedback.runaway()):
            poison = poisons.runaway_state(*runaway)
        # The same line may already be known to take the log of a log-probability.
        if not self.casebook.has("non-finite") and not self.casebook.has_at(poison.site, "wrong-scale"):
            effect = f"It reaches {victim} on {site.seen_from(poison.site)}, and spoils all that is computed from it."
            self.report("non-finite", poison.site, f"{poison.why} {effect} {poison.remedy}")
