"""`stale-graph`: a tensor carries the graph of one backward pass or update into another."""

from collections import deque
from collections.abc import Callable

from upswing.doctor.rules.rule import Backward, Rule
from upswing.doctor.tracing.operations import VIEWS
from upswing.doctor.tracing.provenance import Node, Weight, graph

REMEDY = (
    "Detach it before it is used again (`state = state.detach()`), or compute it under torch.no_grad() if it is an "
    "advantage, a target or an old log-probability; if it should learn, compute it anew for each update. "
    "retain_graph=True is not the remedy: it keeps the old graph, and its gradients are those of old weights."
)


class StaleGraphs(Rule):
    def start(self) -> None:
        self._passes: deque[Backward] = deque(maxlen=4)

    def backward(self, backward: Backward) -> None:
        retained = any(earlier.retains_graph and earlier.is_plain for earlier in self._passes)
        if backward.examined and retained and backward.is_plain and (carried := self._outdated(backward)):
            self._blame(carried, backward, "Gradient flows back through weights that have since changed.")
        self._passes.append(backward)

    def backward_failed(self, backward: Backward, error: Exception) -> None:
        earlier = [other for other in self._passes if other is not backward]
        if "modified by an inplace operation" in str(error):
            if carried := self._outdated(backward):
                self._blame(carried, backward, "A step has changed the weights in that graph, so it fails.")
                self.findings.explain(error)
        elif "through the graph a second time" in str(error):
            for other in reversed(earlier):
                if self._explain_second_pass(backward, other):
                    self.findings.explain(error)
                    return

    def _explain_second_pass(self, backward: Backward, other: Backward) -> bool:
        used = (node for node in graph(other.loss) if not isinstance(node, Weight) and node.weight is None)
        freed = set(map(_operation, used))
        shared = _first(backward, lambda node: _operation(node) in freed)
        if shared is None:
            return False
        if other.site == backward.site or shared.time < other.time or other.site.line > backward.site.line:
            self._blame(shared, backward, "An earlier backward() has freed that graph, so it fails.")
        elif not self.findings.has("leaky-target"):
            self.report(
                "stale-graph",
                shared.site,
                f"The losses on {other.site.seen_from(shared.site)} and {backward.site.seen_from(shared.site)} share "
                "this tensor's graph. The first backward() frees it, so the second fails. If only one of them should "
                "train it, detach it for the other; otherwise add them and call backward() once.",
            )
        return True

    def _outdated(self, backward: Backward) -> Node | None:
        """The tensor through which the loss reaches a use of some weight from before that weight's last step."""
        steps = [
            parent.stepped_at
            for node in backward.graph
            for parent in node.parents
            if isinstance(parent, Weight) and parent.live and parent.stepped_at > node.time and node.op not in VIEWS
        ]
        return _first(backward, lambda node: node.time < max(steps) and not isinstance(node, Weight)) if steps else None

    def _blame(self, carried: Node, backward: Backward, effect: str) -> None:
        where = backward.site.seen_from(carried.site)
        message = f"A tensor made here still holds its graph when a later backward(), on {where}, uses it."
        self.report("stale-graph", carried.site, f"{message} {effect} {REMEDY}")
        if sum(other.site == backward.site for other in self._passes) > 1:
            self.findings.withdraw("leaky-target")


def _operation(node: Node) -> int:
    """What the results of one call, such as an LSTM's output and its state, have in common: the tuple of inputs."""
    return id(node.parents or node)


def _first(backward: Backward, is_old: Callable[[Node], bool]) -> Node | None:
    return next((node for node in backward.graph if is_old(node) and node.weight is None), None)
