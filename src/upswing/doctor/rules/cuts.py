"""`detached-graph`: gradient that should reach a weight is lost on the way.

Cutting the graph is usually right, so a cut alone proves nothing. It is a fault when `backward` has no graph at
all, when the weights behind it never learn, or when it leaves the policy's term of the loss a constant.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from upswing.base.sites import Site
from upswing.doctor.operations import CHOICES, DRAWS, EXPORTS, LAYERS
from upswing.doctor.provenance import Node, Role, Weight, ancestors, describe, terms, weights_behind
from upswing.doctor.rules.optimizers import orphans
from upswing.doctor.rules.rule import Backward, Rule, Step

REWRAP = "Use the tensor itself, and join several with torch.stack."
ADVICE = {
    "detach": (
        "`.detach()`",
        "Remove it here: only advantages, targets and old log-probabilities are detached.",
    ),
    "data": ("`.data`", "Use the tensor itself, without `.data`."),
    "Variable": ("Wrapping a tensor in `Variable`", "Drop the wrapper: it makes a new leaf with no history."),
    "tensor": ("Rebuilding a tensor with `torch.tensor`", REWRAP),
}


@dataclass(frozen=True)
class SuspectCut:
    cut: Node
    weights: list[Weight]


class Cuts(Rule):
    def start(self) -> None:
        self._unstepped: list[Backward] = []
        self._starvers: dict[Site | None, SuspectCut] = {}
        self._constant_term: SuspectCut | None = None
        self._seen_live_score = False

    def backward(self, backward: Backward) -> None:
        if not backward.examined:
            return
        self._unstepped = [*self._unstepped[-3:], backward]
        self._seen_live_score |= any(node.is_source for node in backward.graph)
        if not self._seen_live_score and self._constant_term is None:
            cut = next(self._cuts(*(term for term in _constants(backward) if term.role is Role.SCORE)), None)
            if cut is not None and cut.op not in CHOICES:
                self._constant_term = SuspectCut(cut, weights_behind(cut))

    def backward_failed(self, backward: Backward, error: Exception) -> None:
        if backward.loss.tracked or "does not require grad" not in str(error):
            return
        effect = "The loss has no graph, so backward() on {} fails and nothing can learn."
        cut = next(self._cuts(backward.loss), None) or next(self._exports(), None)
        if cut is not None and cut.cut is not None:
            self._blame(cut, effect.format(backward.site.seen_from(cut.cut)))
        else:
            self.report(
                "detached-graph",
                backward.site,
                "The loss depends on no parameter that requires grad, so backward() fails and nothing can "
                "learn. Compute it from the model's output, and check that the model is not wholly frozen.",
            )
        self.casebook.explain(error)

    def step(self, step: Step) -> None:
        passes, starved = self._unstepped, {weight for weight, _ in step.weights if weight.starved}
        wholly = bool(starved) and len(starved) == len(step.weights) and not orphans(self.ledger)
        for backward in reversed(passes) if starved else ():
            if suspect := self._explain_starving(starved, backward, wholly=wholly):
                self._starvers.setdefault(suspect.cut.cut, suspect)
                break
        # Several optimizers may step on one pass, so it is kept until a later pass has come.
        self._unstepped = [b for b in passes if b.time >= self.ledger.time - len(self.ledger.owners) - 1]

    def finish(self, *, complete: bool) -> None:
        if self.casebook.has("detached-graph"):
            return
        for suspect in self._starvers.values():
            if starved := [weight for weight in suspect.weights if weight.starved]:
                self._blame(suspect.cut, f"No gradient reaches {describe(starved)}, so they never learn.")
                return
        term = self._constant_term
        if term is None or self._seen_live_score:
            return
        # A model that is in no optimizer, while others are, is a fixed one.
        if any(w.owners for w in term.weights) or not any(w.owners for w in self.ledger.weights()):
            self._blame(term.cut, "The policy's term is a constant: backward() runs, but reward has no effect.")

    def _explain_starving(self, starved: set[Weight], backward: Backward, *, wholly: bool) -> SuspectCut | None:
        """Look where a cut has no healthy reading. A target network is cut off too, but behind a squared error."""
        roots = _constants(backward)
        for node in backward.graph:
            if node.op in LAYERS or node.op == "cat":
                roots += (parent for parent in node.parents if _is_cut_feature(parent))
            elif node.op == "mul" and not self._seen_live_score:
                roots += (p for p in node.parents if p.role is Role.SCORE and not p.live)
        cuts = [*self._cuts(*roots)]
        if wholly:
            cuts += self._cuts(backward.loss, past_live=True)
        if wholly or not self._seen_live_score:
            cuts += (cut for cut in self._exports() if wholly or cut.role in (Role.SCORE, Role.CHOSEN))
        for cut in cuts:
            acts = cut.op in DRAWS and (self._seen_live_score or not wholly)
            if not acts and (weights := [weight for weight in weights_behind(cut) if weight in starved]):
                return SuspectCut(cut, weights)
        return None

    def _cuts(self, *roots: Node, past_live: bool = False) -> Iterator[Node]:
        """One cut for each line that feeds the roots, the likeliest cause first."""
        starts = [*(_follow_score(root) for root in roots if root.role is Role.SCORE), *roots]
        found = [
            node
            for start in (starts[:1], starts)
            for node in ancestors(start, lambda node: node.cut is None and (past_live or not node.live))
            if node.cut is not None
        ]
        return _one_per_line(sorted(found, key=lambda cut: cut.op in CHOICES))

    def _exports(self) -> Iterator[Node]:
        """Arithmetic in Python or NumPy hides where a value went, so what last left PyTorch is the best lead."""
        exports = sorted(self.ledger.last_exports.values(), key=lambda node: (node.role is None, -node.time))
        for export in exports:
            for cut in self._cuts(export):
                if cut.op not in CHOICES:
                    yield cut

    def _blame(self, cut: Node, effect: str) -> None:
        assert cut.cut is not None
        what, remedy = ADVICE.get(cut.op, (f"`{cut.op}`", "Keep to differentiable operations on tensors here."))
        if cut.cut != cut.site:
            what = f"Running {cut.site.seen_from(cut.cut)} with gradients switched off"
            remedy = "Act without gradients if you like, but compute what goes into the loss with them on."
        elif cut.op in EXPORTS:
            what, remedy = "Taking the values out of PyTorch", REWRAP
        elif cut.op in CHOICES:
            what = f"`{cut.op}` has no derivative, and"
            remedy = "Train on -log_prob(action) * reward, or draw a continuous action with rsample()."
        elif cut.op in LAYERS:
            what, remedy = "Running the model with gradients switched off", "Switch them on for the loss."
        self.report(
            "detached-graph",
            cut.cut,
            f"{what} cuts the graph between the model and the loss. {effect} {remedy}",
        )


def _constants(backward: Backward) -> list[Node]:
    """The terms of the loss that have no gradient."""
    return [term for term, _ in terms(backward.loss) if not term.live]


def _follow_score(node: Node) -> Node:
    """Go up the log-probability's own line, past the advantages and old log-probabilities beside it."""
    while node.cut is None and node.role is not None:
        parent = next((parent for parent in node.parents if parent.role is not None), None)
        if parent is None:
            return node.parents[0] if node.is_source and node.parents and node.parents[0].derived else node
        node = parent
    return node


def _is_cut_feature(node: Node) -> bool:
    """Whether a layer's input was cut off from its maker, other than by a `no_grad` that froze the maker."""
    if node.live or not node.derived:
        return False
    cut = next((found for found in ancestors([node], lambda found: found.derived) if found.cut), None)
    return cut is not None and cut.cut == cut.site and cut.op not in LAYERS and cut.time == node.time


def _one_per_line(cuts: Iterable[Node]) -> Iterator[Node]:
    seen = set()
    for cut in cuts:
        if (cut.cut, cut.op) not in seen:
            seen.add((cut.cut, cut.op))
            yield cut
