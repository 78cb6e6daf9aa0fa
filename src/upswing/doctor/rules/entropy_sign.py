"""`entropy-sign`: the loss of a policy falls as its entropy does."""

from upswing.base.sites import Site
from upswing.doctor.rules.rule import Backward, Rule
from upswing.doctor.tracing.operations import COPIES, DISTRIBUTIONS
from upswing.doctor.tracing.provenance import Node, Weight, graph, lineage, terms
from upswing.doctor.tracing.tape import Entry, PolicyTerm


class EntropySign(Rule):
    def start(self) -> None:
        self._penalised_at: Site | None = None
        self._is_sound = False

    def backward(self, backward: Backward) -> None:
        if self._is_sound or self.history.has_ascended or not (backward.examined and backward.is_plain):
            return
        term = backward.term
        # Learning from data without labels punishes entropy on purpose.
        if term is None or not (self.history.acted_at >= 0 or (term.scores and backward.products)):
            return
        for root in term.roots:
            if root.is_entropy or _scores_own_draw(root):
                push = term.weights[root] * (1 if root.is_entropy else -1)
                self._is_sound |= bool((push > 0).any())
                if (push < 0).any():
                    self._penalised_at = self._penalised_at or _joins_loss(root, term)
        if term.scores and (site := _penalised_log_std(backward)):
            self._penalised_at = self._penalised_at or site

    def finish(self, *, complete: bool) -> None:
        if self._penalised_at is not None and not (self._is_sound or self.history.may_ascend):
            self.report(
                "entropy-sign",
                self._penalised_at,
                "The loss rises with the policy's entropy, so the bonus is a penalty: the policy is pushed to "
                "be sure of itself, and stops exploring early. Subtract the entropy from the loss. Written by "
                "hand it is -(p * log(p)).sum(), with its minus sign.",
            )


def _scores_own_draw(root: Entry) -> bool:
    """The log-probability of a reparameterised draw estimates minus the entropy."""
    if root.node.op != "log_prob" or len(root.node.parents) != 2:
        return False
    distribution, value = root.node.parents
    draw = lineage(value)[-1]
    return draw.op == "rsample" and draw.live and distribution.op in DISTRIBUTIONS and distribution in draw.parents


def _joins_loss(root: Entry, term: PolicyTerm) -> Site:
    """The line on which the entropy is first added to something else."""
    reached = {root}
    for entry in term.entries:
        if reached.intersection(entry.inputs):
            reached.add(entry)
            others = [each for each in entry.inputs if each not in reached]
            if entry.node.op in ("add", "sub") and any(_holds_score(each) for each in others):
                return entry.node.site
    return root.node.site


def _holds_score(entry: Entry) -> bool:
    while entry.inputs:
        entry = entry.inputs[0]
    return not entry.is_entropy


def _penalised_log_std(backward: Backward) -> Site | None:
    """A Gaussian's entropy by hand is its log standard deviation. A KL divergence has one too, beside a quotient."""
    parts = list(terms(backward.loss))
    if any(node.op == "div" and len(node.parents) == 2 and node.parents[1].live for node, _ in parts):
        return None
    scales = {_origin(node) for node in backward.graph if node.op == "exp" and node.role is None}
    signs = {sign for node, sign in parts if isinstance(node, Weight) and node in scales}
    if signs != {1} or any(node.is_source for node, _ in parts):
        return None
    return backward.loss.site if any(node.is_source for node in graph(backward.loss)) else None


def _origin(exponential: Node) -> Node:
    return lineage(exponential, COPIES | {"exp"})[-1]
