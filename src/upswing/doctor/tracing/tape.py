"""The end of the loss, from each log-probability on, kept so that it can be run again.

A rerun gives the loss's slope at each log-probability, which is that sample's weight, and can ask what the slope
would be at a ratio that the run never reached. The user's own graph is never touched.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from upswing.doctor.tracing import operations as ops
from upswing.doctor.tracing.history import History
from upswing.doctor.tracing.provenance import Call, Node, Role, lineage
from upswing.doctor.tracing.roles import NEGATIVE_LOG_LIKELIHOODS

LARGEST = 2**18  # numbers in one tensor
REMEMBERED_NUMBERS = 2**22
ENTRY_SIZE = 128  # what an entry counts as, beside its numbers

UNREPEATABLE = ops.DRAWS | ops.RANDOM | ops.DISTRIBUTIONS | ops.RECURRENT | ops.names("rsample normal dropout log_prob")
# What may lie between a difference of log-probabilities and its exponential.
BEFORE_EXP = ops.COPIES | ops.SUMS | ops.CLAMPS | ops.names("mul div neg where masked_fill")


@dataclass(eq=False)
class Entry:
    """One operation. Among its arguments, entries stand for the tensors that are on the tape too."""

    node: Node
    serial: int
    value: Tensor
    call: Call | None = None  # None at a root
    inputs: list["Entry"] = field(default_factory=list)
    place: int = 0  # among the results of its call
    sign: int = 1  # -1 if it falls as the log-probability, or the entropy, rises
    is_entropy: bool = False
    action: Tensor | None = None  # the action that a root scores
    policy: Tensor | None = None  # the probabilities or means that it is scored by
    comparison: "Entry | None" = None  # at a ratio: where the new policy meets the old
    follows_ratio: bool = False


class Tape:
    def __init__(self, history: History) -> None:
        self._history, self._serials = history, count()
        self._nodes: deque[tuple[ref[Node], int]] = deque()
        self._size = 0

    def extend(self, call: Call, node: Node, result: Any) -> None:
        """Enter an operation on something that is on the tape."""
        if call.op in UNREPEATABLE or not isinstance(result, Tensor) or result.numel() > LARGEST:
            return
        inputs = [parent.entry for parent in call.inputs if parent.entry is not None]
        follows_ratio = any(entry.follows_ratio for entry in inputs)
        # A mask that is made from the ratio has no gradient, but must follow the ratio that a rerun puts in.
        if not (node.live or (follows_ratio and not call.in_place)):
            return
        args = self._kept(call.args)
        if call.in_place and call.inputs[0].entry is not None:
            args[0] = call.inputs[0].entry
        kwargs = dict(zip(call.kwargs, self._kept(call.kwargs.values()), strict=True))
        kept = Call(call.op, call.in_place, call.function, tuple(args), kwargs, call.site)
        entry = Entry(node, next(self._serials), result.detach(), kept, inputs, call.results, inputs[0].sign)
        call.results += 1
        subtracted = call.op in ops.DIFFERENCES and not isinstance(args[1 if call.op == "rsub" else 0], Entry)
        if subtracted or call.op == "neg" or (node.number or 0) < 0:
            entry.sign = -entry.sign
        if not follows_ratio and call.op in ("exp", "div"):
            entry.comparison = _comparison(entry)
        entry.follows_ratio = follows_ratio or entry.comparison is not None
        self._keep(entry)

    def begin(self, call: Call, node: Node, result: Any) -> None:
        """Enter a log-probability, a probability or an entropy, if that is what `result` is."""
        if not isinstance(result, Tensor) or result.numel() > LARGEST:
            return
        if node.role is Role.SCORE or node.role is Role.CHOSEN:
            entry = Entry(node, next(self._serials), result.detach().clone())
            if call.op in NEGATIVE_LOG_LIKELIHOODS or (call.op == "div" and bool((entry.value >= 0).all())):
                entry.sign = -1
            entry.action, entry.policy = _scored(call)
            self._keep(entry)
        elif sign := _entropy_sign(call, result):
            self._keep(Entry(node, next(self._serials), result.detach().clone(), sign=sign, is_entropy=True))

    def _kept(self, values: Any) -> list[Any]:
        kept = []
        for value in values:
            if isinstance(value, Tensor):
                node = self._history.find(value)
                kept.append(node.entry if node is not None and node.entry is not None else value.detach())
            elif type(value) in (list, tuple):
                kept.append(type(value)(self._kept(value)))
            else:
                kept.append(value)
        return kept

    def _keep(self, entry: Entry) -> None:
        entry.node.entry, size = entry, entry.value.numel() + ENTRY_SIZE
        self._nodes.append((ref(entry.node), size))
        self._size += size
        while self._size > REMEMBERED_NUMBERS:
            oldest, size = self._nodes.popleft()
            self._size -= size
            if node := oldest():
                node.entry = None


class PolicyTerm:
    """All of one loss that is on the tape."""

    def __init__(self, loss: Entry) -> None:
        found, stack = {loss}, [loss]
        while stack:
            fresh = [entry for entry in stack.pop().inputs if entry not in found]
            found.update(fresh)
            stack += fresh
        self.entries = sorted(found, key=lambda entry: entry.serial)
        self.roots = [entry for entry in self.entries if entry.call is None]
        self.scores = [root for root in self.roots if not root.is_entropy and not _is_attached(root)]
        self.ratios = [entry for entry in self.entries if entry.comparison is not None and entry.node.live]

    @cached_property
    def weights(self) -> dict[Entry, Tensor]:
        """How hard descent on the loss pushes up each root. For a log-probability that is its advantage."""
        return self.weights_at(1.0)

    def weights_at(self, ratio: float, *, without: Sequence[Entry] = ()) -> dict[Entry, Tensor]:
        """The weights if every ratio had this value, over that value. No gradient passes the entries in `without`."""
        forced: dict[Entry, Callable[[Tensor], Tensor]] = {}
        for entry in self.ratios:
            assert entry.comparison is not None
            if entry.comparison is entry:
                forced[entry] = lambda x: x / x.detach() * ratio
            else:
                # Differences that are summed before the exponential each take their share.
                log_ratio = math.log(ratio) / (_shares(entry) * entry.comparison.sign)
                forced[entry.comparison] = partial(_with_value, log_ratio)
        forced |= dict.fromkeys(without, lambda x: x.detach() + 0 * x)
        with torch.enable_grad():
            leaves = {root: root.value.clone().requires_grad_() for root in self.roots}
            loss = self._run(dict(leaves), forced)
            slopes = torch.autograd.grad(loss.sum(), list(leaves.values()), materialize_grads=True)
        return {
            root: slope * (-root.sign / ratio) * (root.value if root.node.role is Role.CHOSEN else 1)
            for root, slope in zip(self.roots, slopes, strict=True)
        }

    def score_weights(self, ratio: float = 1.0, *, without: Sequence[Entry] = ()) -> Tensor:
        """The weights of all log-probabilities, in one row."""
        weights = self.weights if ratio == 1 and not without else self.weights_at(ratio, without=without)
        return torch.cat([weights[root].flatten() for root in self.scores]).cpu().double()

    def _run(self, values: dict[Entry, Tensor], forced: dict[Entry, Callable[[Tensor], Tensor]]) -> Tensor:
        def filled(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(filled, value))
            return values[value] if isinstance(value, Entry) else value

        for entry in self.entries:
            if (call := entry.call) is None:
                continue
            args = [*map(filled, call.args)]
            if call.in_place:
                args[0] = args[0].clone()
            result = call.function(*args, **{name: filled(value) for name, value in call.kwargs.items()})
            if call.in_place:
                result = args[0]
            elif not isinstance(result, Tensor):
                result = [*ops.tensors_in(result)][entry.place]
            result = result if entry.node.live else result.detach()
            values[entry] = forced[entry](result) if entry in forced else result
        return values[self.entries[-1]]


def _with_value(value: float, x: Tensor) -> Tensor:
    """`value`, with the gradient of `x`."""
    return x - x.detach() + value


def _comparison(entry: Entry) -> Entry | None:
    """If `entry` is a ratio of new to old probabilities, the quotient or the difference that compares them."""
    if entry.node.op == "div":
        assert entry.call is not None
        top = entry.inputs[0].node
        is_probability = top.role is Role.CHOSEN or lineage(top, ops.COPIES | {"add"})[-1].op == "exp"
        return entry if is_probability and entry.call.args[0] is entry.inputs[0] and _compares(entry) else None
    step = entry.inputs[0]
    while step.node.op in BEFORE_EXP and step.inputs:
        step = step.inputs[0]
    return step if entry.sign > 0 and step.node.op in ("sub", "add") and _compares(step) else None


def _compares(entry: Entry) -> bool:
    """Whether it joins two tensors of one size, of which the other is no term of the new log-probability."""
    parents = entry.node.parents
    if len(parents) != 2 or math.prod(parents[0].shape) != math.prod(parents[1].shape):
        return False
    return not all(parent.live for parent in parents) or (entry.node.op != "add" and len(entry.inputs) == 2)


def _shares(ratio: Entry) -> float:
    step, shares = ratio, 1.0
    while step is not ratio.comparison:
        if step.node.op == "sum":
            shares *= step.inputs[0].value.numel() / step.value.numel()
        step = step.inputs[0]
    return shares


def _is_attached(root: Entry) -> bool:
    """Whether what it scores has gradient itself, as a reparameterised draw has."""
    return root.node.op == "log_prob" and len(root.node.parents) == 2 and root.node.parents[1].live


def _scored(call: Call) -> tuple[Tensor | None, Tensor | None]:
    if call.op == "log_prob":
        action = call.argument(1, "value")
    elif call.op == "gather":
        action = call.argument(2, "index")
    elif call.op in ("cross_entropy", "nll_loss", "fused_scores"):
        action = call.argument(1, "target")
    elif call.op in ("binary_cross_entropy", "binary_cross_entropy_with_logits"):
        given = call.argument(0, "input").detach()
        return call.argument(1, "target").detach(), given.sigmoid() if call.op.endswith("logits") else given
    elif call.op == "getitem":
        action = call.args[1][-1] if isinstance(call.args[1], tuple) else call.args[1]
    else:
        return None, None
    role = Role.LOG_PROBABILITIES if call.op in ("cross_entropy", "fused_scores") else call.inputs[0].role
    return torch.as_tensor(action).detach(), policy_of(call.args[0], role)


def policy_of(source: Any, role: Role | None) -> Tensor | None:
    """The probabilities or the means in a distribution or a table, without making it work anything out."""
    if not isinstance(source, Tensor):
        source = vars(source).get("_dirichlet", source)
        name = next(
            (name for name in ("probs", "logits", "loc", "concentration", "_param") if name in vars(source)), ""
        )
        source = vars(source).get(name)
        role = Role.LOG_PROBABILITIES if name == "logits" and hasattr(source, "dim") and source.dim() else None
    if source is None:
        return None
    return source.detach().softmax(-1) if role is Role.LOG_PROBABILITIES else source.detach()


def _entropy_sign(call: Call, result: Tensor) -> int:
    """1 if the result adds up to an entropy, as `-p * log(p)` does, -1 if to its negative, else 0."""
    if call.op != "mul":
        return 1 if call.op == "entropy" else 0
    parents = call.inputs
    if len(parents) != 2 or not (parents[0].live and parents[1].live) or parents[0].shape != parents[1].shape:
        return 0
    if not any(parent.role in (Role.PROBABILITIES, Role.LOG_PROBABILITIES) for parent in parents):
        return 0
    first, second = (value.flatten()[:8].abs() for value in call.tensors())
    if min((p - (-log).exp()).abs().max() for p, log in ((first, second), (second, first))) > 1e-3:
        return 0
    return 1 if result.detach().sum() > 0 else -1
