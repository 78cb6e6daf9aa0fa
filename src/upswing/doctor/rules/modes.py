"""`train-mode`: dropout or batch norm makes the policy that is scored differ from the one that acted."""

from typing import Any
from weakref import WeakSet

from upswing.doctor.operations import CHOICES, DRAWS, EXPORTS, names
from upswing.doctor.provenance import Node, Role, graph, lineage, weights_behind
from upswing.doctor.roles import factors
from upswing.doctor.rules.rule import Backward, Call, Rule
from upswing.doctor.sites import Site

DROPOUTS = names("dropout dropout1d dropout2d dropout3d alpha_dropout")
POLICY = (Role.PROBABILITIES, Role.LOG_PROBABILITIES)


class Modes(Rule):
    after_ops = DROPOUTS | CHOICES | EXPORTS | {"batch_norm"}

    def start(self) -> None:
        self._acted_on: WeakSet[Node] = WeakSet()
        self._draws: dict[Site, Node] = {}

    def after(self, call: Call, node: Node, result: Any) -> None:
        if call.op == "batch_norm":
            if call.argument(5, "training"):
                node.noise = node
        elif call.op in DROPOUTS:
            if call.argument(2, "training", call.kwargs.get("train")) and call.argument(1, "p"):
                node.noise = node
        elif node.derived and (call.op in CHOICES or node.role in POLICY):
            policy = node if call.op in EXPORTS else call.inputs[0]
            if policy.noise is not None:
                self._acted_on.add(policy.noise)
            if call.op in CHOICES:
                node.noise = None
            if call.op in DRAWS or call.op == "numpy":
                self._draws[call.site] = policy

    def backward(self, backward: Backward) -> None:
        if not backward.examined or not self._draws or self.casebook.has("train-mode"):
            return
        for node in backward.graph:
            pair = factors(node)
            if (
                pair is None
                or pair[1] is None
                or lineage(pair[1])[-1].op in ("ne", "eq", "gt", "lt", "ge", "le")
            ):
                continue
            scored = next((n for n in graph(pair[0], lambda n: not n.is_source) if n.is_source), None)
            if scored is None or not scored.parents or scored.parents[0].noise in self._acted_on:
                continue
            if any(parent.live for parent in scored.parents[1:]):
                continue
            self._compare(scored.parents[0])
            return

    def _compare(self, scored: Node) -> None:
        for site, acted in self._draws.items():
            noise = scored.noise or acted.noise
            if noise is not None and _head(acted) is _head(scored) and noise.live == (noise is scored.noise):
                what, why = (
                    ("Batch norm", "uses the statistics of whichever batch it is given")
                    if noise.op == "batch_norm"
                    else ("Dropout", "draws a new mask in each pass")
                )
                self.report(
                    "train-mode",
                    noise.site,
                    f"{what} is in training mode here and {why}, so the policy that chose the actions on "
                    f"{site.seen_from(noise.site)} is not the one that scores them for the loss. The ratio is not 1 "
                    "even before any update, and the gradient is biased. Remove the layer (layer norm is safe), or "
                    "keep the model in eval() mode both to act and to learn.",
                )
                return


def _head(node: Node) -> object:
    return next(iter(weights_behind(node)), node)
