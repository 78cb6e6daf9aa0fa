"""`weights-overwritten`: a weight is changed in place by something that is not learning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from upswing.base.sites import Site, frames
from upswing.doctor.rules.rule import Rule
from upswing.doctor.tracing.operations import CONSTANTS, JOINS, LAYERS, RANDOM, VIEWS, is_binary, names, tensors_in
from upswing.doctor.tracing.provenance import Call, Node, OptimizerRecord, Weight, ancestors, lineage

ERASERS = names("zero fill normal uniform random bernoulli")
ARITHMETIC = names("add sub mul div addcmul addcdiv lerp neg relu masked_fill")
LOADERS = names("copy setitem")
# Weight decay moves a weight by a hundredth of its size or less.
LARGE_CHANGE = 0.05


@dataclass
class Overwrite:
    """The writes to one weight that nothing has excused so far."""

    site: Site
    optimizers: list[OptimizerRecord]
    before: Tensor
    count: int = 0
    is_total: bool = False  # the whole of a trained weight was hit, so once is enough


class OverwrittenWeights(Rule):
    before_ops = LAYERS | {"add", "cat"}

    def start(self) -> None:
        self._overwrites: dict[Weight, Overwrite] = {}
        self._resets: dict[tuple[Weight, Site], tuple[int, int]] = {}  # how many, and the step of the last

    def before(self, call: Call) -> None:
        """Setting a weight looks like initialisation, until the tensor that was set is used as an input."""
        if call.in_place:
            return
        for given in call.inputs:
            written = lineage(given)[-1]
            weight = written.weight
            if weight is None or written.op in VIEWS or weight.managed or not weight.is_parameter:
                continue
            if call.op in LAYERS or written.op in ERASERS:
                self.report(
                    "weights-overwritten",
                    written.site,
                    f"`{written.op}_()` overwrites {weight.name}, which {call.site.seen_from(written.site)} "
                    "then uses as an input. The tensor shares the weight's memory, so what the weight held "
                    "is lost each time. Make a new tensor instead, such as `weight.new_zeros(shape)`.",
                )

    def write(self, call: Call, weight: Weight, tensor: Tensor) -> Callable[[], None] | None:
        op = call.op.removeprefix("foreach_")
        is_follower = weight.managed and not (weight.optimizers or weight.backwards)
        if op not in ERASERS | ARITHMETIC | LOADERS or is_follower:
            return None
        operands = [node for node in call.inputs[1:] if weight not in (node, node.weight)]
        sources = list(islice(ancestors(operands, lambda node: node.op not in LAYERS), 256))
        if any(node.op in ("grad", "gradients") for node in sources):
            weight.managed = True
            if not weight.optimizers:
                weight.step(self.history.time + 1)
        elif _is_loading(op, sources):
            weight.managed = True
            self._overwrites.pop(weight, None)
        elif op in ("add", "sub", "mul", "div") and weight.shape[:1] == (1,) and _is_statistic(operands, sources):
            return None  # A critic's offset and unit are changed through its head, as in PopArt.
        elif _is_initialising():
            count, last = self._resets.get((weight, call.site), (0, 0))
            if weight.steps > last:
                self._resets[weight, call.site] = count + 1, weight.steps
        elif not _selects_entries(call) and (weight.backwards or (weight.used and op in ("zero", "fill"))):
            is_noise = bool(weight.optimizers) and any(node.op in RANDOM for node in sources)
            return self._measure(call, weight, tensor, 0.0 if is_noise else LARGE_CHANGE)
        return None

    def finish(self, *, complete: bool) -> None:
        for weight, overwrite in self._overwrites.items():
            # What is followed by a new optimizer, or by the first training, was initialisation after all.
            repeated = overwrite.count > 1
            if repeated or (overwrite.optimizers == weight.optimizers and (overwrite.is_total or not weight.backwards)):
                self._blame(weight, overwrite.site, "is changed in place here while the model is in use")
        for (weight, site), (count, _) in self._resets.items():
            if count > 2 and 2 * count >= weight.steps:
                self._blame(weight, site, f"is initialised again here after {count} of its steps")

    def _measure(self, call: Call, weight: Weight, tensor: Tensor, allowed: float) -> Callable[[], None]:
        before, target = tensor.detach().clone(), call.args[0]
        is_whole = call.op != "setitem" and isinstance(target, Tensor) and target.numel() == tensor.numel()

        def compare() -> None:
            after, overwrite = tensor.detach(), self._overwrites.get(weight)
            if after.shape != before.shape:
                return
            if overwrite is not None and torch.allclose(after, overwrite.before, atol=1e-6):
                del self._overwrites[weight]  # A perturbation has been taken back.
            elif (after - before).norm() > allowed * before.norm():
                overwrite = self._overwrites.setdefault(weight, Overwrite(call.site, weight.optimizers, before))
                if overwrite.site == call.site and overwrite.optimizers == weight.optimizers:
                    overwrite.count += 1
                overwrite.is_total |= is_whole and weight.backwards > 0

        return compare

    def _blame(self, weight: Weight, site: Site, what: str) -> None:
        self.report(
            "weights-overwritten",
            site,
            f"{weight.name} {what}, outside any optimizer, so what it has learnt is lost. If a copy was "
            "meant, use `.clone()` or an operation that is not in place: `.data` and `.detach()` share the "
            "weight's memory. Initialise weights once, before training.",
        )


def _is_statistic(operands: list[Node], sources: list[Node]) -> bool:
    is_one_number = bool(operands) and all(math.prod(node.shape) == 1 for node in operands)
    return is_one_number and not any(node.op in RANDOM for node in sources)


def _is_initialising() -> bool:
    """Whether the write comes from `torch.nn.init`, from `Module.apply`, or from building a module."""
    return any(
        frame.f_globals.get("__name__") == "torch.nn.init"
        or frame.f_code is nn.Module.apply.__code__
        or frame.f_code.co_name == "__init__"
        for frame in frames()
    )


def _selects_entries(call: Call) -> bool:
    """Whether a mask or a tensor of indices picks what is written, as in pruning or the reseeding of dead units."""
    if call.op == "mul":
        mask = call.argument(1, "other")
        return isinstance(mask, Tensor) and bool(mask.any()) and is_binary(mask)
    return call.op == "masked_fill" or (call.op == "setitem" and any(True for _ in tensors_in(call.args[1:2])))


def _is_loading(op: str, sources: list[Node]) -> bool:
    """Whether the values are another weight's, or come from outside, as a checkpoint's do."""
    made_by = {node.op for node in sources}
    if made_by & LAYERS:
        return False
    made_up = made_by & (CONSTANTS | RANDOM) and not made_by & JOINS
    return "weight" in made_by or (op in LOADERS and bool(sources) and not made_up)
