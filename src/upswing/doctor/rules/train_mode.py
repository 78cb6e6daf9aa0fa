"""`train-mode`: dropout or batch norm makes the policy that is scored differ from the one that acted."""

from typing import Any
from weakref import WeakSet

from upswing.base.sites import Site
from upswing.doctor.rules.rule import Backward, Rule
from upswing.doctor.tracing.operations import CHOICES, COPIES, DRAWS, EXPORTS, names
from upswing.doctor.tracing.provenance import Call, Node, Role, ancestors, graph, lineage, weights_behind
from upswing.doctor.tracing.roles import NEGATIVE_LOG_LIKELIHOODS, factors

DROPOUTS = names("dropout dropout1d dropout2d dropout3d alpha_dropout")
COMPARISONS = names("eq ne lt le gt ge invert logical_not")
POLICY = (Role.PROBABILITIES, Role.LOG_PROBABILITIES)


class TrainMode(Rule):
    after_ops = DROPOUTS | CHOICES | EXPORTS | names("batch_norm RNN LSTM GRU")

    def start(self) -> None:
        self._acted_on: WeakSet[Node] = WeakSet()
        self._draws: dict[Site, Node] = {}
        self._acts_first = False

    def after(self, call: Call, node: Node, result: Any) -> None:
        if call.op == "batch_norm":
            if call.argument(5, "training"):
                node.noise = node
        elif call.op in ("RNN", "LSTM", "GRU"):
            layer = call.args[0]
            if layer.training and layer.dropout and layer.num_layers > 1:
                node.noise = node
        elif call.op in DROPOUTS:
            if call.argument(2, "training", call.kwargs.get("train")) and call.argument(1, "p"):
                node.noise = node
        elif node.derived and (node.role in POLICY if call.op in EXPORTS else not result.requires_grad):
            policy = call.inputs[0]
            if policy.noise is not None and policy.role is not Role.SCORE:
                self._acted_on.add(policy.noise)
            if call.op in CHOICES:
                node.noise = None
            if call.op in DRAWS or call.op == "numpy":
                self._draws[call.site] = policy
                self._acts_first |= not self.history.time

    def backward(self, backward: Backward) -> None:
        if not backward.examined or not self._draws or self.findings.has("train-mode"):
            return
        for node in backward.graph:
            pair = factors(node)
            if pair is None or pair[1] is None or _is_mask(pair[1]):
                continue
            score = next((found for found in graph(pair[0], lambda n: not n.is_source) if found.is_source), None)
            if score is not None and score.parents and self._scores_actions(score):
                if score.parents[0].noise not in self._acted_on:
                    self._compare(score.parents[0])
                return

    def _scores_actions(self, score: Node) -> bool:
        """Supervised models weight their log-likelihoods and draw samples too, but do not score those samples."""
        while score.op == "log" and score.parents:
            score = lineage(score.parents[0], COPIES | {"add", "clamp"})[-1]
        targets = score.parents[1:]
        if any(target.live for target in targets):
            return False
        if any(node.op in DRAWS and node.derived for node in ancestors(targets, lambda node: node.derived)):
            return True
        # Actions kept as Python numbers leave no trail. An agent, unlike a learner from data, acts first.
        return self._acts_first and score.op not in NEGATIVE_LOG_LIKELIHOODS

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
                    f"{site.seen_from(noise.site)} is not the one that scores them for the loss. The ratio "
                    "is not 1 even before any update, and the gradient is biased. Remove the layer (layer "
                    "norm is safe), or keep the model in eval() mode both to act and to learn.",
                )
                return


def _is_mask(factor: Node) -> bool:
    """A comparison that involves the action is a reward."""
    made = lineage(factor)[-1]
    return made.op in COMPARISONS and not made.derived


def _head(node: Node) -> object:
    return next(iter(weights_behind(node)), node)
