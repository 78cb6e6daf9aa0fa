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
from upswing.doctor.report import THROUGHOUT
from upswing.doctor.rules import non_finite_causes as causes
from upswing.doctor.rules.non_finite_causes import NonFiniteCause, StateGrowth, is_finite
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tracing import operations as ops
from upswing.doctor.tracing.provenance import Call, Node, Weight, ancestors, describe

# Finite inputs give these finite results, so they are checked only when an input is non-finite.
BOUNDED = ops.names("""
    clone neg abs tanh sigmoid relu leaky_relu elu gelu silu softplus clamp clip min minimum maximum dropout
    zeros ones zeros_like ones_like new_zeros arange eye zero entropy repeat grad cat stack copy
""")
SAFE = BOUNDED | ops.VIEWS | ops.PICKS | ops.SOFTMAXES | ops.RANDOM | ops.CHOICES
UNINITIALISED = ops.names("empty empty_like new_empty empty_strided new")  # They hand out memory as they find it.
STEEP = ops.names("sqrt pow acos asin")
VALIDATING = ops.DISTRIBUTIONS | ops.DRAWS | ops.names("log_prob normal binary_cross_entropy")
LARGE = 1e4  # from here on, a result's size is kept on record


class _AllButUninitialised:
    def __contains__(self, op: object) -> bool:
        return op not in UNINITIALISED


def is_large_or_non_finite(result: Any) -> bool:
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
    if is_large_or_non_finite(tensor) and not is_finite(tensor):
        node.non_finite = causes.bad_data(node.site, tensor)


class NonFinite(Rule):
    after_ops = _AllButUninitialised()

    def start(self) -> None:
        self._sizes: dict[tuple[Site, str], deque[float]] = {}
        self._steep: dict[Site, NonFiniteCause] = {}
        self._shown: tuple[NonFiniteCause, Site] | None = None
        self._runaway: NonFiniteCause | None = None
        self._last_loss: Node | None = None
        self._growth = StateGrowth()

    def after(self, call: Call, node: Node, result: Any) -> None:
        cause = None
        for parent in call.inputs:
            if parent.non_finite is not None and (cause is None or cause.is_mask):
                cause = parent.non_finite
        if call.op in ops.EXPORTS:
            if cause is not None and not cause.is_mask:
                self._see_export(call, node, cause)
        elif not isinstance(result, Tensor):
            node.non_finite = cause
        elif (cause is not None or call.op not in SAFE) and result.is_floating_point():
            self._inspect(call, node, result, cause)

    def failed(self, call: Call, error: Exception) -> None:
        if call.op not in VALIDATING:
            return
        for node in call.inputs:
            cause = node.non_finite
            if cause is not None and (not cause.is_mask or call.op == "Categorical"):
                self._blame(causes.nan_from_mask(call, cause) if cause.is_mask else cause, call.site, f"`{call.op}`")
                self.findings.explain(error)

    def backward(self, backward: Backward) -> None:
        self._last_loss = backward.loss
        if backward.loss.non_finite is not None:
            self._blame(backward.loss.non_finite, backward.site, "the loss")

    def step(self, step: Step) -> None:
        self._growth.see_step(step.weights)
        self._check_gradients([tensor.grad for _, tensor in step.weights], step.site)

    def write(self, call: Call, weight: Weight, tensor: Tensor) -> None:
        if weight.fresh and not weight.optimizers:
            self._check_gradients([tensor.grad], call.site)

    def crashed(self, error: Exception) -> None:
        if self.findings.has("non-finite") and re.search(r"\b(nan|inf)\b", str(error), re.IGNORECASE):
            self.findings.explain(error)

    def finish(self, *, complete: bool) -> None:
        """Beside a healthy loss, a NaN that is printed is only a statistic. Without a loss it is the result."""
        if self._shown is not None and self._last_loss is None:
            self._blame(*self._shown, "a result")
        if self.history.stood_back_at and not self.findings.has("non-finite"):
            spoilt = [weight for weight, tensor in self.history.living_weights() if not is_finite(tensor)]
            if spoilt and (site := spoilt[0].backward_site):
                message = f"The updates from here made {describe(spoilt)} inf or NaN, after the doctor had stood back."
                self.report("non-finite", site, f"{message} {THROUGHOUT} That names the operation.")

    def _inspect(self, call: Call, node: Node, result: Tensor, inherited: NonFiniteCause | None) -> None:
        if call.op == "setitem" and call.inputs[0].non_finite is None:
            result = torch.as_tensor(call.args[2])  # The rest of a buffer may be large, or not written yet.
        is_large = is_large_or_non_finite(result)
        if call.op in ops.LAYERS:
            self._growth.see_layer(call, node, is_large=is_large)
        if not is_large:
            if call.op in STEEP and node.live and (steep := causes.infinite_slope(call)):
                self._steep[call.site] = steep
        elif result.isfinite().all():
            self._sizes.setdefault((call.site, call.op), deque(maxlen=256)).append(causes.peak(result))
        elif inherited is not None and inherited.is_mask:
            node.non_finite = causes.nan_from_mask(call, inherited) if result.isnan().any() else inherited
        else:
            node.non_finite = inherited or causes.first_cause(call, result) or self._overflow(call)
            reaches_model = call.op in ops.LAYERS or (call.op in ops.SOFTMAXES and result.isnan().any())
            if reaches_model and node.derived:
                self._blame(node.non_finite, call.site, f"`{call.op}`")

    def _overflow(self, call: Call) -> NonFiniteCause:
        # A ReLU can swallow the first -inf of a growing value, which then overflows again somewhere else.
        if self._runaway is not None:
            return self._runaway
        own = self._sizes.get((call.site, call.op), ())
        sizes = list(own if len(own) > 2 else max(self._sizes.values(), key=len, default=()))
        grew = len(sizes) > 2 and sizes[-1] > 10 * sizes[0]
        cause = causes.overflow(call, sizes if grew else [], self.history.living_weights())
        self._runaway = cause if grew else None
        return cause

    def _see_export(self, call: Call, node: Node, cause: NonFiniteCause) -> None:
        if cause.is_overflow or (node.live and node.role is not None):
            self._blame(cause, call.site, "a result")
        elif node.live and self._shown is None:
            self._shown = cause, call.site

    def _check_gradients(self, gradients: list[Tensor | None], site: Site) -> None:
        if self._last_loss is None or all(each is None or each.is_sparse or is_finite(each) for each in gradients):
            return
        used = [] if self.findings.has("non-finite") else list(ancestors([self._last_loss], lambda node: node.live))
        found = [node.non_finite for node in used if node.non_finite is not None and not node.non_finite.is_mask]
        found += (self._steep[node.site] for node in used if node.op in STEEP and node.site in self._steep)
        unknown = NonFiniteCause(
            site, "A derivative overflows.", "torch.autograd.detect_anomaly() will show which.", is_overflow=True
        )
        self._blame(found[0] if found else unknown, site, "the gradient of a finite loss")

    def _blame(self, cause: NonFiniteCause, site: Site, reached: str) -> None:
        # Training would blame its own divergence, which is only the effect of a state that grew first.
        if cause.is_overflow and (runaway := self._growth.runaway()):
            cause = causes.runaway_state(*runaway)
        # The same line may already be known to take the log of a log-probability.
        if not self.findings.has("non-finite") and not self.findings.has_at(cause.site, "wrong-scale"):
            effect = f"It reaches {reached} on {site.seen_from(cause.site)}, and spoils all that is computed from it."
            self.report("non-finite", cause.site, f"{cause.why} {effect} {cause.remedy}")
