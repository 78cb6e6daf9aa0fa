"""`missing-log`: a probability stands where its logarithm should, or the other way round."""

import torch

from upswing.doctor.operations import COPIES, DRAWS, SUMS
from upswing.doctor.provenance import Node, Role, ancestors
from upswing.doctor.rules.rule import Backward, Rule
from upswing.doctor.tape import Entry, PolicyTerm

KEEPERS = COPIES | {"cat", "stack", "setitem", "neg", "prod", "clamp"}


class MissingLogs(Rule):
    def backward(self, backward: Backward) -> None:
        term = backward.term if backward.examined and not self.ledger.has_rested else None
        if term is None or not term.scores or self.casebook.has("missing-log"):
            return
        kinds: dict[Entry, str] = {}  # "log" or "probability", for as long as an entry is just that
        for entry in term.entries:
            op, kind = entry.node.op, kinds.get(entry.inputs[0]) if entry.inputs else None
            if entry in term.scores:
                kinds[entry] = "probability" if entry.node.role is Role.CHOSEN else "log"
            elif op in KEEPERS | SUMS and kind:
                kinds[entry] = kind
            elif op in ("add", "radd") and len(entry.inputs) == len(entry.node.parents) and kind == "log":
                kinds[entry] = kinds.get(entry.inputs[-1], "")  # The parts of one action.
            elif (op, kind) in (("exp", "log"), ("log", "probability")):
                kinds[entry] = "probability" if op == "exp" else "log"
            elif kind and len(entry.node.parents) == 2 and (fault := self._fault(entry, kind, term)):
                self.report("missing-log", entry.node.site, fault)
                return

    def _fault(self, entry: Entry, kind: str, term: PolicyTerm) -> str | None:
        assert entry.call is not None
        op, new = entry.node.op, entry.inputs[0].value
        others = entry.call.tensors()
        if len(others) != 1 or others[0].shape != new.shape:
            return None
        is_log_ratio = any(ratio.comparison is entry for ratio in term.ratios)
        remedy = "The ratio is exp(new_log_prob - old_log_prob), or new_prob / old_prob."
        if is_log_ratio and op == "sub" and kind == "probability":
            return f"The exponential of this difference of probabilities is not their ratio. {remedy}"
        if is_log_ratio and op == "sub" and new.numel() > 1 and torch.allclose(new.exp(), others[0], atol=1e-5):
            return f"The old values are probabilities and the new ones logarithms, so the ratio is not 1. {remedy}"
        if op == "div" and kind == "log" and new.numel() > 1 and torch.allclose(new, others[0], atol=1e-5):
            return f"A quotient of log-probabilities falls as the action grows likelier: it is no ratio. {remedy}"
        if op == "mul" and kind == "probability" and not term.ratios and self._weighs_draws(entry, term):
            return (
                "The reward or advantage multiplies the action's probability here, and not its logarithm. Likely "
                "actions are drawn more often already, so they count twice, and a rare good action is hardly "
                "learnt. Use log_prob(action), or take the log."
            )
        return None

    def _weighs_draws(self, product: Entry, term: PolicyTerm) -> bool:
        """Whether drawn actions are weighted by something other than one over their old probability."""
        factor = next(parent for parent in product.node.parents if parent is not product.inputs[0].node)
        later = [entry.node for entry in term.entries if entry.serial > product.serial]
        if any(node.op == "log" or _divides(node) for node in later):
            return False
        nearby = list(ancestors([factor], lambda node: node.op in COPIES | {"mul", "div", "neg", "clamp"}))
        if any(node.role is not None or node.op in ("reciprocal", "exp") or _divides(node) for node in nearby):
            return False
        actions = ancestors(term.scores[0].node.parents[1:], lambda node: node.derived)
        return self.ledger.acted_at >= 0 or any(node.op in DRAWS for node in actions)


def _divides(node: Node) -> bool:
    """Whether it divides sample by sample."""
    return node.op == "div" and len(node.parents) == 2 and node.parents[1].shape == node.shape != ()
