"""Why an operation on finite inputs made an inf or a NaN, and what to do about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.calls import Call
from upswing.doctor.operations import CONSTANTS, CONVERSIONS, SOFTMAXES, names
from upswing.doctor.provenance import Weight

FILLS = CONSTANTS | names("masked_fill where fill setitem index_fill scatter pad")
DIVERGED = 1e3


@dataclass(frozen=True)
class Poison:
    """Where a non-finite value began."""

    site: Site
    why: str
    remedy: str
    is_mask: bool = False
    is_overflow: bool = False


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.detach().sum().item()) or bool(tensor.isfinite().all())


def peak(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max()) if tensor.numel() and tensor.is_floating_point() else 0.0


def origin(call: Call, result: Tensor) -> Poison | None:
    """The cause, or None if it is an overflow."""
    op, site, values = call.op, call.site, call.tensors()
    is_log_of_mask = op == "log" and not call.inputs[0].derived and ((values[0] == 0) | (values[0] == 1)).all()
    if (op in FILLS or is_log_of_mask) and not result.isnan().any():
        return Poison(site, "An infinite mask is made here.", "Mask with a large finite number.", is_mask=True)
    if op in CONVERSIONS | FILLS or any(isinstance(value, float) and not math.isfinite(value) for value in call.args):
        return arrival(site, result)
    for weight in call.inputs:
        if isinstance(weight, Weight) and (tensor := weight.tensor()) is not None and not is_finite(tensor):
            return Poison(site, f"{weight.name} holds an inf or a NaN.", "Lower the learning rate.", is_overflow=True)
    known = _domain_error(call, values) if values else None
    return known and Poison(site, *known)


def arrival(site: Site, tensor: Tensor) -> Poison:
    """Values from outside PyTorch. Zeros and -inf alone are an additive mask."""
    values = tensor.detach()
    bad = ~values.isfinite()
    why = f"Data comes into PyTorch here with {values[bad][0].item()} at index {bad.nonzero()[0].tolist()}."
    is_mask = bool((values[~bad] == 0).all() and (values[bad] < 0).all())
    return Poison(site, why, "Check the env, the data or the NumPy code that made it.", is_mask)


def spoilt_mask(call: Call, mask: Poison) -> Poison:
    where = mask.site.seen_from(call.site)
    if call.op in SOFTMAXES | {"Categorical"}:
        return Poison(call.site, f"The mask from {where} leaves a row with no choice.", "Keep one choice legal.")
    why = f"`{call.op}` turns the -inf of the mask from {where} into NaN, as in 0 * inf."
    return Poison(call.site, why, "Mask with a large finite number, such as -1e9, or leave those entries out.")


def overflow(call: Call, growth: Sequence[float], weights: Sequence[tuple[Weight, Tensor]]) -> Poison:
    """`growth` has the sizes that led here, if they grew."""
    largest = max(map(peak, call.tensors()), default=math.nan)
    why = f"`{call.op}` is the first operation to overflow, on values as large as {largest:.2g}."
    if growth:
        why += f" They had been {_growing(growth)}."
    size, name = max(((peak(tensor), weight.name) for weight, tensor in weights if weight.steps), default=(0, ""))
    if size > DIVERGED:
        remedy = f"Training has diverged: {name} has reached {size:.2g}. Lower the learning rate, or clip the gradient."
    elif call.op == "exp":
        remedy = "Clamp the exponent, subtract its maximum first, or use softmax or logsumexp."
    else:
        remedy = (
            "The weights are finite. If a state is fed back into itself, bound it with tanh or layer norm, and "
            "average what is summed; otherwise scale the inputs down."
        )
    return Poison(call.site, why, remedy, is_overflow=True)


def runaway_state(site: Site, growth: Sequence[float]) -> Poison:
    why = (
        "The state that is made here is fed back into itself with nothing to bound it. It grows even at the first "
        f"weights, and went on until something overflowed: {_shown(growth)}."
    )
    remedy = "No step size prevents that. Bound the state with tanh or layer norm, and average what is summed."
    return Poison(site, why, remedy, is_overflow=True)


def _growing(sizes: Sequence[float]) -> str:
    rate = (sizes[-1] / sizes[0]) ** (1 / (len(sizes) - 1))
    return f"growing about {rate:.3g}x a pass for {len(sizes)} passes: {_shown(sizes)}"


def _shown(sizes: Sequence[float]) -> str:
    return ", ".join(f"{sizes[place]:.1e}" for place in sorted({(len(sizes) - 1) * part // 3 for part in range(4)}))


def infinite_slope(call: Call) -> Poison | None:
    """For a root or an inverse sine or cosine, whose value is finite where its derivative is not."""
    given, power, edge = call.args[0], call.argument(1, "exponent", 0.5), call.op in ("acos", "asin")
    if isinstance(given, Tensor) and isinstance(power, float) and 0 < power < 1 and (given.abs() == edge).any():
        why = f"`{call.op}` is taken at {edge:d}, where its slope is infinite."
        return Poison(call.site, why, f"Keep its input a little away from {edge:d}.")
    return None


def _domain_error(call: Call, values: list[Tensor]) -> tuple[str, str] | None:
    op, first = call.op, values[0]
    if op in ("log", "log2", "log10", "log1p", "xlogy"):
        what = "a negative number is NaN" if (first < 0).any() else "0, log(0), is -inf"
        return f"The log of {what}.", "Use log_softmax or logsigmoid on the logits, or clamp the input above 0."
    if op in ("std", "var", "std_mean", "var_mean") and peak(first) < 1e18:
        return f"The `{op}` of one sample is NaN.", "Skip the normalisation for one sample, or pass correction=0."
    if op == "mean" and not first.numel():
        return "The mean of an empty tensor is NaN.", "Check that the mask or the batch selects something."
    divisor = call.argument(1, "other") if op == "div" else first if op in ("reciprocal", "rsqrt") else 1
    if (first.new_zeros(()) == divisor).any():
        return "This divides by zero.", "Add a small number, such as 1e-8, to the divisor."
    if op in ("sqrt", "rsqrt", "pow") and (first < 0).any() and peak(first) < 1e9:
        return f"`{op}` of a negative number is NaN.", "Clamp the input at 0."
    if op in ("atanh", "acos", "asin"):
        return f"`{op}` is given a value at or beyond 1 in size.", "Clamp the input to within 1e-6 of that limit."
    if op == "log_prob":
        return "The action has probability 0, or is too far out.", "Bound the scale below, and check the mask."
    return None
