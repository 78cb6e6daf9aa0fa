"""`non-finite`: the first operation that made an inf or a NaN, once that value goes on to do harm.

Infinities are ordinary in masks and NaNs in statistics. So each is only traced, from its origin through whatever
it spoils, until it reaches a layer, a distribution, a loss or a gradient.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from upswing.doctor import operations as ops
from upswing.doctor.provenance import Node, Weight, ancestors
from upswing.doctor.rules.rule import Backward, Call, Rule, Step
from upswing.doctor.sites import Site

# Finite inputs give these finite results, so they are checked only when an input is spoilt.
SAFE = (
    ops.VIEWS
    | ops.JOINS
    | ops.PICKS
    | ops.SOFTMAXES
    | ops.RANDOM
    | ops.CHOICES
    | ops.names("""
    clone neg abs tanh sigmoid relu leaky_relu elu gelu silu softplus clamp clip min minimum maximum dropout
    zeros ones zeros_like ones_like new_zeros arange eye zero entropy repeat grad
""")
) - {"setitem"}
UNWRITTEN = ops.names("empty empty_like new_empty empty_strided new")
MASKS = ops.CONSTANTS | ops.names("masked_fill where fill setitem index_fill scatter pad")
STEEP = ops.names("sqrt pow acos asin")
LARGE = 1e4


@dataclass(frozen=True)
class Poison:
    """Where a non-finite value began."""

    site: Site
    why: str
    remedy: str
    is_mask: bool = False
    is_overflow: bool = False


class _Everything:
    def __contains__(self, op: object) -> bool:
        return op not in UNWRITTEN


def inspect_adopted(node: Node, tensor: Tensor) -> None:
    if tensor.is_floating_point() and not _is_finite(tensor):
        node.poison = _arrival(node.site, tensor)


class NonFinite(Rule):
    after_ops = _Everything()

    def start(self) -> None:
        self._growth: dict[tuple[Site, str], deque[float]] = {}
        self._steep: dict[Site, Poison] = {}
        self._shown: tuple[Poison, Site] | None = None
        self._runaway: Poison | None = None
        self._last_loss: Node | None = None

    def after(self, call: Call, node: Node, result: Any) -> None:
        poison = None
        for parent in call.inputs:
            if parent.poison is not None and (poison is None or poison.is_mask):
                poison = parent.poison
        if call.op in ops.EXPORTS or not isinstance(result, Tensor):
            node.poison = poison
            if poison and not poison.is_mask and call.op in ops.EXPORTS:
                if poison.is_overflow or (node.live and node.role is not None):
                    self._blame(poison, call.site, "a result")
                elif node.live:
                    self._shown = self._shown or (poison, call.site)
            return
        if (poison is None and call.op in SAFE) or not result.is_floating_point():
            return
        if call.op == "setitem" and call.inputs[0].poison is None:
            result = torch.as_tensor(call.args[2])
        total = result.item() if result.numel() == 1 else result.detach().sum().item()
        if -LARGE < total < LARGE:
            if call.op in STEEP and node.live:
                self._note_steepness(call, result)
        elif result.isfinite().all():
            self._growth.setdefault((call.site, call.op), deque(maxlen=256)).append(_peak(result))
        else:
            self._spoil(call, node, result, poison)

    def _spoil(self, call: Call, node: Node, result: Tensor, poison: Poison | None) -> None:
        from_mask = poison is not None and poison.is_mask
        if poison is None or (from_mask and result.isnan().any()):
            poison = _from_mask(call, poison) if poison else self._origin(call, result)
        node.poison = poison
        if call.op in ops.LAYERS | ops.SOFTMAXES and node.derived and not (from_mask or poison.is_mask):
            if call.op in ops.LAYERS or result.isnan().any():
                self._blame(poison, call.site, f"`{call.op}`")

    def failed(self, call: Call, error: Exception) -> None:
        if call.op in ops.DISTRIBUTIONS | ops.DRAWS | {"log_prob", "normal", "binary_cross_entropy"}:
            for poison in (node.poison for node in call.inputs if node.poison is not None):
                if not poison.is_mask:
                    self._blame(poison, call.site, f"`{call.op}`, which refuses it,")
                elif call.op == "Categorical":
                    self._blame(_from_mask(call, poison), call.site, "`Categorical`")
                self.casebook.explain(error)

    def backward(self, backward: Backward) -> None:
        self._last_loss = backward.loss
        if backward.loss.poison is not None:
            self._blame(backward.loss.poison, backward.site, "the loss")

    def step(self, step: Step) -> None:
        gradients = [t.grad for _, t in step.weights if t.grad is not None and not t.grad.is_sparse]
        if not gradients or self._last_loss is None or self.casebook.has("non-finite"):
            return
        if sum(gradient.sum().item() for gradient in gradients) * 0 == 0 or all(map(_is_finite, gradients)):
            return
        used = list(ancestors([self._last_loss], lambda node: node.live))
        poisons = [node.poison for node in used if node.poison is not None and not node.poison.is_mask]
        poisons += (self._steep[node.site] for node in used if node.op in STEEP and node.site in self._steep)
        unknown = Poison(
            step.site,
            "The loss is finite, but the gradient that this step applies is not.",
            "Run once under torch.autograd.detect_anomaly() to see which derivative overflows.",
        )
        self._blame(poisons[0] if poisons else unknown, step.site, "the gradient, though the loss is finite,")

    def finish(self, *, complete: bool) -> None:
        """Beside a healthy loss, a NaN that is printed is only a statistic. Without a loss it is the result."""
        if self._shown is not None and self._last_loss is None:
            self._blame(*self._shown, "a result")

    def _note_steepness(self, call: Call, result: Tensor) -> None:
        given, power = call.args[0], call.argument(1, "exponent", 0.5)
        if isinstance(given, Tensor) and isinstance(power, float) and 0 < power < 1:
            edge = 0 if call.op in ("sqrt", "pow") else 1
            if (given.detach().abs() == edge).any():
                why = f"`{call.op}` is taken at {edge}, where its slope is infinite."
                self._steep[call.site] = Poison(call.site, why, f"Keep its input 1e-8 or more away from {edge}.")

    def _origin(self, call: Call, result: Tensor) -> Poison:
        op, site = call.op, call.site
        values = [value.detach() for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)]
        first = values[0] if values else result
        if op in MASKS or (op == "log" and not call.inputs[0].derived and ((first == 0) | (first == 1)).all()):
            if not result.isnan().any():
                return Poison(site, "An infinite mask is made here.", "Mask with a large finite number.", True)
        numbers = [value for value in call.args if isinstance(value, float) and not math.isfinite(value)]
        if op in ops.CONVERSIONS | MASKS or numbers:
            return _arrival(site, result)
        for weight in (node for node in call.inputs if isinstance(node, Weight)):
            if (tensor := weight.tensor()) is not None and not _is_finite(tensor):
                return Poison(site, f"{weight.name} holds an inf or a NaN.", "Lower the learning rate.")
        if known := _domain_error(op, values, call):
            return Poison(site, *known)
        return self._overflow(call, values)

    def _overflow(self, call: Call, values: list[Tensor]) -> Poison:
        # A ReLU can swallow the first -inf of a growing value, which then overflows again somewhere else.
        if self._runaway is not None:
            return self._runaway
        largest = max(map(_peak, values), default=math.nan)
        why = f"`{call.op}` is the first operation to overflow, on values as large as {largest:.2g}."
        own = self._growth.get((call.site, call.op), ())
        history = list(own if len(own) > 2 else max(self._growth.values(), key=len, default=()))
        poison = Poison(call.site, why, self._overflow_remedy(call), is_overflow=True)
        if len(history) > 2 and history[-1] > 10 * history[0]:
            rate = (history[-1] / history[0]) ** (1 / (len(history) - 1))
            shown = ", ".join(f"{history[(len(history) - 1) * part // 3]:.1e}" for part in range(4))
            growth = f"They had been growing about {rate:.2g}x a pass for {len(history)} passes: {shown}."
            poison = self._runaway = replace(poison, why=f"{why} {growth}")
        return poison

    def _overflow_remedy(self, call: Call) -> str:
        tensors = [(weight, tensor) for weight, tensor in self.ledger.living_weights() if weight.steps]
        weight, peak = max(((w, _peak(t)) for w, t in tensors), key=lambda pair: pair[1], default=(None, 0.0))
        if weight is not None and peak > 1e3:
            return (
                f"Training has diverged: {weight.name} has reached {peak:.2g}. Lower the learning rate, "
                "clip the gradient, or scale the inputs and rewards down."
            )
        if call.op == "exp":
            return "Clamp the exponent, subtract its maximum first, or use softmax or logsumexp."
        return (
            "The weights are finite. If a state is fed back into itself, bound it with tanh or layer norm, "
            "and average what is summed; otherwise scale the inputs down."
        )

    def _blame(self, poison: Poison, site: Site, victim: str) -> None:
        # The same line may already be known to take the log of a log-probability.
        if not self.casebook.has("non-finite") and not self.casebook.has_at(poison.site, "wrong-scale"):
            effect = f"From here it reaches {victim} on {site.seen_from(poison.site)}, and spoils all that follows."
            self.report("non-finite", poison.site, f"{poison.why} {effect} {poison.remedy}")


def _domain_error(op: str, values: list[Tensor], call: Call) -> tuple[str, str] | None:
    first = values[0]
    if op in ("log", "log2", "log10", "log1p", "xlogy"):
        what = "a negative number gives NaN" if (first < 0).any() else "0 gives -inf"
        return (
            f"The log of {what}.",
            "Use log_softmax or logsigmoid on the logits, or clamp the input above 0.",
        )
    if op in ("std", "var", "std_mean", "var_mean") and _peak(first) < 1e18:
        return (
            f"The `{op}` of one sample is NaN.",
            "Skip the normalisation for one sample, or pass correction=0.",
        )
    if op == "mean" and not first.numel():
        return "The mean of an empty tensor is NaN.", "Check that the mask or the batch selects something."
    if (op in ("div", "reciprocal", "rsqrt") and not (values[-1] != 0).all()) or (
        op == "div" and call.args[1:] == (0,)
    ):
        return "This divides by zero.", "Add a small number, such as 1e-8, to the divisor."
    if op in ("sqrt", "rsqrt", "pow") and (first < 0).any() and _peak(first) < 1e9:
        return f"`{op}` of a negative number is NaN.", "Clamp the input at 0."
    if op in ("atanh", "acos", "asin"):
        return (
            f"`{op}` is given a value at or beyond 1 in size.",
            "Clamp the input to within 1e-6 of that limit.",
        )
    if op == "log_prob":
        return (
            "The action has probability 0, or is too far out.",
            "Bound the scale below, and check the mask.",
        )
    return None


def _from_mask(call: Call, mask: Poison) -> Poison:
    where = mask.site.seen_from(call.site)
    if call.op in ops.SOFTMAXES | {"Categorical"}:
        return Poison(call.site, f"The mask from {where} leaves a row with no choice.", "Keep one choice legal.")
    why = f"`{call.op}` turns the -inf of the mask from {where} into NaN, as in 0 * inf."
    return Poison(call.site, why, "Mask with a large finite number, such as -1e9, or leave those entries out.")


def _arrival(site: Site, tensor: Tensor) -> Poison:
    values = tensor.detach()
    bad = ~values.isfinite()
    why = f"Data comes into PyTorch here with {values[bad][0].item()} at index {bad.nonzero()[0].tolist()}."
    is_mask = not values.isnan().any() and bool((values[~bad] == 0).all() and (values[bad] < 0).all())
    return Poison(site, why, "Check the env, the data or the NumPy code that made it.", is_mask)


def _is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.detach().sum().item()) or bool(tensor.isfinite().all())


def _peak(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max()) if tensor.numel() and tensor.is_floating_point() else 0.0
