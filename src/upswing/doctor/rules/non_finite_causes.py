"""Why an operation on finite inputs made an inf or a NaN, and what to do about it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.tracing.operations import CONSTANTS, CONVERSIONS, COPIES, SOFTMAXES, names
from upswing.doctor.tracing.provenance import Call, Node, Weight

FILLS = CONSTANTS | names("masked_fill where fill setitem index_fill scatter pad")
DIVERGED = 1e3
LONGEST_SEARCH = 512
FIRST_USES = 4  # of each layer are measured, and after them those with a large result
MOST_USES = 256
FAST_GROWTH = 4  # A state that will settle less than doubles from one pass to the next.
BOUNDS = names("tanh sigmoid softmax clamp clip layer_norm normalize LSTM GRU LSTMCell GRUCell")


@dataclass(frozen=True)
class NonFiniteCause:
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


def first_cause(call: Call, result: Tensor) -> NonFiniteCause | None:
    """The cause, or None if it is an overflow."""
    op, site, values = call.op, call.site, call.tensors()
    is_log_of_mask = op == "log" and not call.inputs[0].derived and ((values[0] == 0) | (values[0] == 1)).all()
    if (op in FILLS or is_log_of_mask) and not result.isnan().any():
        return NonFiniteCause(site, "An infinite mask is made here.", "Mask with a large finite number.", is_mask=True)
    if op in CONVERSIONS | FILLS or any(isinstance(value, float) and not math.isfinite(value) for value in call.args):
        return bad_data(site, result)
    for weight in call.inputs:
        if isinstance(weight, Weight) and (tensor := weight.tensor()) is not None and not is_finite(tensor):
            return NonFiniteCause(
                site, f"{weight.name} holds an inf or a NaN.", "Lower the learning rate.", is_overflow=True
            )
    known = _domain_error(call, values) if values else None
    return known and NonFiniteCause(site, *known)


def bad_data(site: Site, tensor: Tensor) -> NonFiniteCause:
    """Values from outside PyTorch. Zeros and -inf alone are an additive mask."""
    values = tensor.detach()
    bad = ~values.isfinite()
    why = f"Data comes into PyTorch here with {values[bad][0].item()} at index {bad.nonzero()[0].tolist()}."
    is_mask = bool((values[~bad] == 0).all() and (values[bad] < 0).all())
    return NonFiniteCause(site, why, "Check the env, the data or the NumPy code that made it.", is_mask)


def nan_from_mask(call: Call, mask: NonFiniteCause) -> NonFiniteCause:
    where = mask.site.seen_from(call.site)
    if call.op in SOFTMAXES | {"Categorical"}:
        return NonFiniteCause(
            call.site, f"The mask from {where} leaves a row with no choice.", "Keep one choice legal."
        )
    why = f"`{call.op}` turns the -inf of the mask from {where} into NaN, as in 0 * inf."
    return NonFiniteCause(call.site, why, "Mask with a large finite number, such as -1e9, or leave those entries out.")


def overflow(call: Call, growth: Sequence[float], weights: Sequence[tuple[Weight, Tensor]]) -> NonFiniteCause:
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
    return NonFiniteCause(call.site, why, remedy, is_overflow=True)


def runaway_state(site: Site, growth: Sequence[float]) -> NonFiniteCause:
    why = (
        "The state that is made here is fed back into itself with nothing to bound it. It grows even at the first "
        f"weights, and went on until something overflowed: {_shown(growth)}."
    )
    remedy = "No step size prevents that. Bound the state with tanh or layer norm, and average what is summed."
    return NonFiniteCause(site, why, remedy, is_overflow=True)


def _growing(sizes: Sequence[float]) -> str:
    rate = (sizes[-1] / sizes[0]) ** (1 / (len(sizes) - 1))
    return f"growing about {rate:.3g}x a pass for {len(sizes)} passes: {_shown(sizes)}"


def _shown(sizes: Sequence[float]) -> str:
    return ", ".join(f"{sizes[place]:.1e}" for place in sorted({(len(sizes) - 1) * part // 3 for part in range(4)}))


def infinite_slope(call: Call) -> NonFiniteCause | None:
    """For a root or an inverse sine or cosine, whose value is finite where its derivative is not."""
    given, power = call.args[0], call.argument(1, "exponent", 0.5)
    edge = 1 if call.op in ("acos", "asin") else 0
    if isinstance(given, Tensor) and isinstance(power, float) and 0 < power < 1 and (given.abs() == edge).any():
        why = f"`{call.op}` is taken at {edge}, where its slope is infinite."
        return NonFiniteCause(call.site, why, f"Keep its input a little away from {edge}.")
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
    divisor = first if op in ("reciprocal", "rsqrt") else 1
    if op == "div":
        divisor = call.argument(1, "other")
    if (first.new_zeros(()) == divisor).any():
        return "This divides by zero.", "Add a small number, such as 1e-8, to the divisor."
    if op in ("sqrt", "rsqrt", "pow") and (first < 0).any() and peak(first) < 1e9:
        return f"`{op}` of a negative number is NaN.", "Clamp the input at 0."
    if op in ("atanh", "acos", "asin"):
        return f"`{op}` is given a value at or beyond 1 in size.", "Clamp the input to within 1e-6 of that limit."
    if op == "log_prob":
        return "The action has probability 0, or is too far out.", "Bound the scale below, and check the mask."
    return None


@dataclass
class InputSizes:
    """The sizes of what one layer was given."""

    amplifies: bool  # at its first weights
    sizes: list[float] = field(default_factory=list)
    were_stable: bool = True  # the weights, at its last use


class StateGrowth:
    """Finds a state that grows by being fed back, before the huge gradients that it brings blur the picture."""

    def __init__(self) -> None:
        self._inputs: dict[Node, InputSizes] = {}
        self._first_peaks: dict[Weight, float] = {}
        self._found: tuple[Site, InputSizes] | None = None

    def see_step(self, weights: list[tuple[Weight, Tensor]]) -> None:
        self._first_peaks |= {weight: peak(tensor) for weight, tensor in weights if weight.steps == 1}

    def see_layer(self, call: Call, node: Node, *, is_large: bool) -> None:
        weight = call.inputs[1] if len(call.inputs) > 1 else None
        if type(weight) is not Weight or not weight.is_parameter:
            return
        if (inputs := self._inputs.get(weight)) is None:
            inputs = self._inputs[weight] = InputSizes(call.op == "linear" and _gain(call.tensors()[1]) > FAST_GROWTH)
        sizes = inputs.sizes
        if len(sizes) >= (MOST_USES if is_large else FIRST_USES):
            return
        if 0 < (size := peak(call.tensors()[0])) < math.inf:
            sizes.append(size)
        if self._found is None and sizes and len(sizes) <= 2 * FIRST_USES:
            grows = inputs.amplifies or (inputs.were_stable and sizes[-1] > FAST_GROWTH * sizes[0])
            if grows and (site := _loop_through(node)):
                self._found = site, inputs
            inputs.were_stable = self._weights_are_stable()

    def runaway(self) -> tuple[Site, list[float]] | None:
        """In a run that trains, where the state is made and how it grew."""
        if self._found is None or not self._first_peaks:
            return None
        site, inputs = self._found
        return (site, inputs.sizes) if max(inputs.sizes) > 100 * inputs.sizes[0] else None

    def _weights_are_stable(self) -> bool:
        """Whether training has left the weights about as large as they began."""
        now = (weight.tensor() for weight in self._first_peaks)
        largest = max(self._first_peaks.values(), default=0)
        return all(peak(tensor) <= 2 * largest for tensor in now if tensor is not None)


def _gain(weight: Tensor) -> float:
    """By how much a dense layer scales an input that points nowhere in particular."""
    return float(weight.float().norm()) / math.sqrt(len(weight))


def _loop_through(node: Node) -> Site | None:
    """The last line on the shortest unbounded way by which the node comes from an earlier use of its layer."""
    children: dict[Node, Node] = {}
    queue = deque([node])
    while queue and len(children) < LONGEST_SEARCH:
        step = queue.popleft()
        for parent in step.parents:
            if parent in children or isinstance(parent, Weight) or parent.op in BOUNDS:
                continue
            children[parent] = step
            queue.append(parent)
            if parent.op == node.op and parent.parents[1:2] == node.parents[1:2]:
                loop = [parent]
                while loop[-1] is not node:
                    loop.append(children[loop[-1]])
                return max((each.site for each in loop if each.op not in COPIES), key=lambda site: site.line)
    return None
