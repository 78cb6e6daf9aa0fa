"""`detached-graph`: gradient that should reach a weight is lost on the way.

Detaching is usually right, so it alone proves nothing. It is a fault when `backward` has no graph at
all, when the weights behind it never learn, or when it leaves the policy's term of the loss a constant.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from upswing.base.sites import Site
from upswing.doctor.rules.optimizers import unoptimized_weights
from upswing.doctor.rules.rule import Backward, Rule, Step
from upswing.doctor.tracing.operations import CHOICES, DRAWS, EXPORTS, LAYERS
from upswing.doctor.tracing.provenance import Node, Role, Weight, ancestors, describe, terms, weights_behind

REWRAP = "Use the tensor itself, and join several with torch.stack."
ADVICE = {
    "detach": ("`.detach()`", "Remove it here: only advantages, targets and old log-probabilities are detached."),
    "data": ("`.data`", "Use the tensor itself, without `.data`."),
    "Variable": ("Wrapping a tensor in `Variable`", "Drop the wrapper: it makes a new leaf with no history."),
    "tensor": ("Rebuilding a tensor with `torch.tensor`", REWRAP),
}


@dataclass(frozen=True)
class Suspect:
    """A node that loses gradient, and the weights behind it."""

    node: Node
    weights: list[Weight]


class DetachedGraphs(Rule):
    def start(self) -> None:
        self._unstepped: list[Backward] = []
        self._suspects: dict[Site | None, Suspect] = {}
        self._constant_term: Suspect | None = None
        self._seen_live_score = False

    def backward(self, backward: Backward) -> None:
        if not backward.examined:
            return
        self._unstepped = [*self._unstepped[-3:], backward]
        self._seen_live_score |= any(node.is_source for node in backward.graph)
        if not self._seen_live_score and self._constant_term is None:
            lost = next(self._detachments(*(term for term in _constants(backward) if term.role is Role.SCORE)), None)
            if lost is not None and lost.op not in CHOICES:
                self._constant_term = Suspect(lost, weights_behind(lost))

    def backward_failed(self, backward: Backward, error: Exception) -> None:
        if backward.loss.tracked or "does not require grad" not in str(error):
            return
        effect = "The loss has no graph, so backward() on {} fails and nothing can learn."
        lost = next(self._detachments(backward.loss), None) or next(self._exports(), None)
        if lost is not None and lost.detached_at is not None:
            self._blame(lost, effect.format(backward.site.seen_from(lost.detached_at)))
        else:
            self.report(
                "detached-graph",
                backward.site,
                "The loss depends on no parameter that requires grad, so backward() fails and nothing can "
                "learn. Compute it from the model's output, and check that the model is not wholly frozen.",
            )
        self.findings.explain(error)

    def step(self, step: Step) -> None:
        passes, idle = self._unstepped, {weight for weight, _ in step.weights if weight.lacks_gradient}
        wholly = bool(idle) and len(idle) == len(step.weights) and not unoptimized_weights(self.history)
        for backward in reversed(passes):
            if idle and (suspect := self._explain_missing_gradient(idle, backward, wholly=wholly)):
                self._suspects.setdefault(suspect.node.detached_at, suspect)
                break
        # Several optimizers may step on one pass, so it is kept until a later pass has come.
        self._unstepped = [b for b in passes if b.time >= self.history.time - len(self.history.optimizers) - 1]

    def finish(self, *, complete: bool) -> None:
        if self.findings.has("detached-graph"):
            return
        for suspect in self._suspects.values():
            if idle := [weight for weight in suspect.weights if weight.lacks_gradient]:
                self._blame(suspect.node, f"No gradient reaches {describe(idle)}, so they never learn.")
                return
        term = self._constant_term
        if term is None or self._seen_live_score:
            return
        # A model that is in no optimizer, while others are, is a fixed one.
        if any(w.optimizers for w in term.weights) or not any(w.optimizers for w in self.history.weights()):
            self._blame(term.node, "The policy's term is a constant: backward() runs, but reward has no effect.")

    def _explain_missing_gradient(self, idle: set[Weight], backward: Backward, *, wholly: bool) -> Suspect | None:
        """Look where detaching cannot be meant. A target network is detached too, but behind a squared error."""
        roots = _constants(backward)
        for node in backward.graph:
            if node.op in LAYERS or node.op == "cat":
                roots += (parent for parent in node.parents if _is_detached_feature(parent))
            elif node.op == "mul" and not self._seen_live_score:
                roots += (p for p in node.parents if p.role is Role.SCORE and not p.live)
        detachments = [*self._detachments(*roots)]
        if wholly:
            detachments += self._detachments(backward.loss, past_live=True)
        if wholly or not self._seen_live_score:
            detachments += (lost for lost in self._exports() if wholly or lost.role in (Role.SCORE, Role.CHOSEN))
        for lost in detachments:
            acts = lost.op in DRAWS and (self._seen_live_score or not wholly)
            if not acts and (weights := [weight for weight in weights_behind(lost) if weight in idle]):
                return Suspect(lost, weights)
        return None

    def _detachments(self, *roots: Node, past_live: bool = False) -> Iterator[Node]:
        """The nodes that lose the roots' gradient, one for each line, the likeliest cause first."""
        starts = [*(_follow_score(root) for root in roots if root.role is Role.SCORE), *roots]
        found = [
            node
            for start in (starts[:1], starts)
            for node in ancestors(start, lambda node: node.detached_at is None and (past_live or not node.live))
            if node.detached_at is not None
        ]
        return _one_per_line(sorted(found, key=lambda lost: lost.op in CHOICES))

    def _exports(self) -> Iterator[Node]:
        """Arithmetic in Python or NumPy hides where a value went, so what last left PyTorch is the best lead."""
        exports = sorted(self.history.last_exports.values(), key=lambda node: (node.role is None, -node.time))
        for export in exports:
            for lost in self._detachments(export):
                if lost.op not in CHOICES:
                    yield lost

    def _blame(self, lost: Node, effect: str) -> None:
        assert lost.detached_at is not None
        what, remedy = ADVICE.get(lost.op, (f"`{lost.op}`", "Keep to differentiable operations on tensors here."))
        if lost.detached_at != lost.site:
            what = f"Running {lost.site.seen_from(lost.detached_at)} with gradients switched off"
            remedy = "Act without gradients if you like, but compute what goes into the loss with them on."
        elif lost.op in EXPORTS:
            what, remedy = "Taking the values out of PyTorch", REWRAP
        elif lost.op in CHOICES:
            what = f"`{lost.op}` has no derivative, and"
            remedy = "Train on -log_prob(action) * reward, or draw a continuous action with rsample()."
        elif lost.op in LAYERS:
            what, remedy = "Running the model with gradients switched off", "Switch them on for the loss."
        self.report(
            "detached-graph",
            lost.detached_at,
            f"{what} cuts the graph between the model and the loss. {effect} {remedy}",
        )


def _constants(backward: Backward) -> list[Node]:
    """The terms of the loss that have no gradient."""
    return [term for term, _ in terms(backward.loss) if not term.live]


def _follow_score(node: Node) -> Node:
    """Go up the log-probability's own line, past the advantages and old log-probabilities beside it."""
    while node.detached_at is None and node.role is not None:
        parent = next((parent for parent in node.parents if parent.role is not None), None)
        if parent is None:
            return node.parents[0] if node.is_source and node.parents and node.parents[0].derived else node
        node = parent
    return node


def _is_detached_feature(node: Node) -> bool:
    """Whether a layer's input was detached from its maker, other than by a `no_grad` that froze the maker."""
    if node.live or not node.derived:
        return False
    lost = next((found for found in ancestors([node], lambda found: found.derived) if found.detached_at), None)
    return lost is not None and lost.detached_at == lost.site and lost.op not in LAYERS and lost.time == node.time


def _one_per_line(detachments: Iterable[Node]) -> Iterator[Node]:
    seen = set()
    for lost in detachments:
        if (lost.detached_at, lost.op) not in seen:
            seen.add((lost.detached_at, lost.op))
            yield lost
