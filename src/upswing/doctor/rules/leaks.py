"""`leaky-target`: the policy loss trains the critic, through an advantage that was not detached."""

from upswing.doctor.operations import DIFFERENCES, LAYERS, PICKS
from upswing.doctor.provenance import Node, Role, Weight, ancestors, graph
from upswing.doctor.roles import SURPRISES
from upswing.doctor.rules.rule import Backward, Rule, Step


class Leaks(Rule):
    def start(self) -> None:
        self._critic: set[Weight] = set()  # the weights that hold leaked gradient
        self._discarded = self._harmful = False

    def backward(self, backward: Backward) -> None:
        if self._critic and all(weight.cleared for weight in self._critic):
            self._critic, self._discarded = set(), True
        for product, score, factor in backward.products if backward.examined else ():
            if factor is not None and factor.live and (_leaks(score, factor) or _leaks(factor, score)):
                self._critic = {node for node in graph(factor) if isinstance(node, Weight)}
                self._report_leak(product)
                return

    def backward_failed(self, backward: Backward, error: Exception) -> None:
        self._harmful = True

    def step(self, step: Step) -> None:
        self._harmful |= any(weight in self._critic and not weight.cleared for weight, _ in step.weights)

    def finish(self, *, complete: bool) -> None:
        """A leak does nothing if the critic's own `zero_grad` always comes before its step."""
        if self._discarded and not self._harmful:
            self.casebook.withdraw("leaky-target")

    def _report_leak(self, product: Node) -> None:
        self.report(
            "leaky-target",
            product.site,
            "The advantage that multiplies the log-probability here still carries gradient, so the policy "
            "loss also trains the critic, towards whatever makes that loss small and away from the true "
            "returns. Multiply by `advantage.detach()`.",
        )


def _leaks(score: Node, factor: Node) -> bool:
    """Whether the factor is a critic's work. A temperature, a gate or the policy's own probability is not."""

    def is_open(node: Node) -> bool:
        is_policy = node.is_source or node.role not in (None, Role.SCORE) or node.op in ("entropy", "rsample")
        return node.live and not (is_policy or node.op in LAYERS or node.op in ("sigmoid", "gumbel_softmax"))

    if score.role is not Role.SCORE or not score.live:
        return False
    reached = [node for node in ancestors([factor], is_open) if node.live]
    subtracts = any(node.op in DIFFERENCES and node.role is not Role.LOG_PROBABILITIES for node in reached)
    sources = [node for node in graph(score, lambda node: not node.is_source) if node.is_source]
    policy = {node for source in sources[:1] for node in graph(source, lambda node: node.op not in LAYERS)}
    # One layer may give both the logits and the value, each a slice of its output.
    sliced = subtracts and any(node.op in PICKS and node not in policy for node in reached)
    critic = [node for node in reached if sliced or node not in policy]
    if any(node.op in LAYERS for node in critic):
        return subtracts or not any(source.op in SURPRISES for source in sources)
    return subtracts and any(isinstance(node, Weight) for node in critic)
