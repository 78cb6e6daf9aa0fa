"""`weights-overwritten`: a weight is changed in place by something that is not learning."""

from collections import Counter
from collections.abc import Callable
from itertools import islice

from torch import Tensor, nn

from upswing.doctor.operations import CONSTANTS, COPIES, JOINS, LAYERS, RANDOM, names
from upswing.doctor.provenance import Node, Weight, ancestors, lineage
from upswing.doctor.rules.rule import Call, Rule
from upswing.doctor.sites import Site, frames

ERASERS = names("zero fill normal uniform random bernoulli")
ARITHMETIC = names("add sub mul div addcmul addcdiv lerp neg relu masked_fill")
LOADERS = names("copy setitem")
# Weight decay, averaging and the like move a weight by a few hundredths of its size.
LARGE_CHANGE = 0.2


class Writes(Rule):
    before_ops = LAYERS

    def start(self) -> None:
        self._pending: dict[Weight, tuple[Site, str]] = {}
        self._resets: Counter[tuple[Weight, Site]] = Counter()
        self._reset_at: dict[Weight, int] = {}

    def before(self, call: Call) -> None:
        """Setting a weight looks like initialisation, until the tensor that was set is used as an input."""
        for given in call.inputs:
            if isinstance(given, Weight):
                continue
            for node in lineage(given, COPIES | ERASERS):
                if node.op in ERASERS and node.weight is not None and node.weight.is_parameter:
                    self.report(
                        "weights-overwritten",
                        node.site,
                        f"`{node.op}_()` overwrites {node.weight.name}, which {call.site.seen_from(node.site)} then "
                        "uses as an input. The tensor shares the weight's memory, so what the weight held is lost "
                        "each time. Make a new tensor instead, such as `weight.new_zeros(shape)`.",
                    )

    def write(self, call: Call, weight: Weight, tensor: Tensor) -> Callable[[], None] | None:
        op = call.op.removeprefix("foreach_")
        if op not in ERASERS | ARITHMETIC | LOADERS or (
            weight.managed and not (weight.steps or weight.backwards)
        ):
            return None
        operands = [node for node in call.inputs[1:] if node is not weight and node.weight is not weight]
        sources = list(islice(ancestors(operands, lambda node: node.op not in LAYERS), 256))
        if any(node.op in ("grad", "gradients") for node in sources):
            weight.managed = True
            if not weight.owners:
                weight.step(self.ledger.time + 1)
        elif _is_loading(op, sources):
            weight.managed = True
            self._pending.pop(weight, None)
        elif _is_initialising():
            self._count_reset(call, weight)
        elif weight.backwards or (weight.used and op in ("zero", "fill")):
            return self._measure(call, weight, tensor)
        return None

    def finish(self, *, complete: bool) -> None:
        for (weight, site), count in self._resets.items():
            if count > 2 and 2 * count >= weight.steps:
                self._pending.setdefault(weight, (site, f"is set anew here {count} times"))
        for weight, (site, what) in self._pending.items():
            self.report(
                "weights-overwritten",
                site,
                f"{weight.name} {what}, outside any optimizer, so what it has learnt is lost. If a copy was meant, "
                "use `.clone()` or an operation that is not in place: `.data` and `.detach()` share the weight's "
                "memory. Initialise weights once, before training.",
            )

    def _measure(self, call: Call, weight: Weight, tensor: Tensor) -> Callable[[], None]:
        before = tensor.detach().clone()

        def compare() -> None:
            if (
                tensor.shape != before.shape
                or (tensor.detach() - before).norm() <= LARGE_CHANGE * before.norm()
            ):
                return
            self._pending.setdefault(
                weight, (call.site, "is changed in place here while the model is in use")
            )

        return compare

    def _count_reset(self, call: Call, weight: Weight) -> None:
        if self._reset_at.get(weight, 0) != weight.steps:
            self._reset_at[weight] = weight.steps
            self._resets[weight, call.site] += 1


def _is_initialising() -> bool:
    """Whether the write comes from `torch.nn.init`, from `Module.apply`, or from building a module."""
    return any(
        frame.f_globals.get("__name__") == "torch.nn.init"
        or frame.f_code is nn.Module.apply.__code__
        or frame.f_code.co_name == "__init__"
        for frame in frames()
    )


def _is_loading(op: str, sources: list[Node]) -> bool:
    """Whether the values are another weight's, or come from outside, as a checkpoint's do."""
    if any(node.op in LAYERS for node in sources):
        return False
    if any(isinstance(node, Weight) for node in sources):
        return True
    made_up = any(node.op in CONSTANTS | RANDOM for node in sources) and not any(
        n.op in JOINS for n in sources
    )
    return op in LOADERS and bool(sources) and not made_up
