"""`wrong-scale` and `softmax-axis`: what is handed over as probabilities or as logits."""

from torch import Tensor

from upswing.doctor.rules.rule import Rule
from upswing.doctor.tracing.operations import COPIES, LAYERS, PICKS, SOFTMAXES, names
from upswing.doctor.tracing.provenance import Call, Node, Role, lineage

WANT_LOGITS = SOFTMAXES | names("cross_entropy gumbel_softmax")
WANT_LOG_PROBABILITIES = names("nll_loss kl_div")
WANT_PROBABILITIES = names("multinomial log")
# What is still the same distribution, give or take an epsilon, a temperature or a mask.
SAME = COPIES | names("clamp clip clamp_min masked_fill stack cat")
SCALED = names("add div mul")
TURNS = names("T mT t transpose permute view reshape flatten")


class Distributions(Rule):
    before_ops = (
        WANT_LOGITS
        | WANT_LOG_PROBABILITIES
        | WANT_PROBABILITIES
        | PICKS
        | names("Categorical Bernoulli binary_cross_entropy_with_logits sum")
    )
    after_ops = SOFTMAXES

    def before(self, call: Call) -> None:
        if not call.inputs or not call.inputs[0].derived:
            return
        given = call.inputs[0]
        if call.op in ("Bernoulli", "binary_cross_entropy_with_logits"):
            if _origin(given)[-1].op == "sigmoid" and _takes(call) != "probabilities":
                self._blame_scale(call, _origin(given)[-1], "probabilities")
        elif call.op == "sum":
            if given.op != "mul" or call.argument(1, "dim") not in (1, -1, None):
                return
            for factor in given.parents:
                if factor.role is not None and len(factor.shape) == 2:
                    self._check_axis(call, _origin(factor))
        elif call.op == "log" and given.role is Role.SCORE:
            made = _origin(given)[-1]
            if made.is_source and made.op in ("gather", "getitem", "log_prob") and (call.args[0] < 0).any():
                self._blame_scale(call, made, "log-probabilities")
        elif given.role in (Role.PROBABILITIES, Role.LOG_PROBABILITIES):
            line = _origin(given)
            self._check_scale(call, line)
            self._check_axis(call, line)

    def after(self, call: Call, node: Node, result: Tensor) -> None:
        rank = result.dim()
        axis = call.argument(1, "dim")
        if axis is None:  # PyTorch's own choice
            axis = 0 if rank in (0, 1, 3) else 1
        axis %= max(rank, 1)
        if axis < rank - 1 and result.shape[-1] > 1:
            node.odd_axis = axis

    def failed(self, call: Call, error: Exception) -> None:
        if call.op not in ("Categorical", "multinomial") or _takes(call) != "probabilities" or not call.inputs:
            return
        given = call.inputs[0]
        if given.derived and given.non_finite is None and (call.tensors()[0] < 0).any():
            self._blame_scale(call, _origin(given)[-1], given.role.value if given.role else "logits")
            self.findings.explain(error)

    def _check_scale(self, call: Call, line: list[Node]) -> None:
        made, wanted = line[-1], _takes(call)
        shifted = any(node.op == "mul" or (node.op == "add" and call.op == "log") for node in line)
        if made.op in ("softmax", "probs") and wanted in ("logits", "log-probabilities"):
            self._blame_scale(call, made, "probabilities")
        elif made.role is Role.LOG_PROBABILITIES and wanted == "probabilities" and not shifted:
            self._blame_scale(call, made, "log-probabilities")

    def _blame_scale(self, call: Call, made: Node, given: str) -> None:
        if given == "probabilities":
            effect = (
                "Values between 0 and 1 make a nearly flat distribution, so the model can never become sure of "
                "anything. Pass what they were made from, or their log; a distribution also takes `probs=`."
            )
        else:
            effect = (
                "Negative numbers are refused, turn to NaN, or are rescaled so that the least likely choice gets the "
                "most weight. Pass them as `logits=`, or turn them into probabilities with softmax."
            )
        self.report(
            "wrong-scale",
            call.site,
            f"`{call.op}` takes {_takes(call)}, but is given the {given} from "
            f"{made.site.seen_from(call.site)}. {effect}",
        )

    def _check_axis(self, call: Call, line: list[Node]) -> None:
        """Attention also normalises over other axes. It is a fault once the last axis is used as the choices."""
        made = line[-1]
        if made.op == "log" and made.parents:
            line = line + _origin(made.parents[0])
            made = line[-1]
        if made.op not in SOFTMAXES or made.odd_axis is None or not made.parents:
            return
        if any(node.shape[-1:] != made.shape[-1:] or node.op in TURNS for node in line):
            return
        if call.op in ("Categorical", "multinomial") or (_is_head(made.parents[0]) and _picks_last(call, line[0])):
            self.report(
                "softmax-axis",
                made.site,
                f"`{made.op}` normalises axis {made.odd_axis} of a tensor of shape {list(made.shape)}, "
                f"but {call.site.seen_from(made.site)} takes the last axis for the choices. The samples "
                "compete with each other and the choices do not, so rows do not sum to 1 and each depends "
                "on the rest of the batch. Use dim=-1.",
            )


def _takes(call: Call) -> str | None:
    if call.op in ("Categorical", "Bernoulli"):
        return "logits" if call.argument(1, "probs") is None else "probabilities"
    if call.op in WANT_PROBABILITIES:
        return "probabilities"
    if call.op in WANT_LOG_PROBABILITIES:
        return "log-probabilities"
    return "logits" if call.op in WANT_LOGITS or call.op.endswith("with_logits") else None


def _origin(node: Node) -> list[Node]:
    line = lineage(node, SAME)
    while line[-1].op in SCALED and len(line[-1].parents) == 1:
        line += lineage(line[-1].parents[0], SAME)
    return line


def _is_head(logits: Node) -> bool:
    """Whether the scores come from a layer, and not from comparing two sets of samples."""
    made = _origin(logits)[-1]
    if made.op in ("add", "tanh", "relu") and made.parents:
        made = _origin(made.parents[0])[-1]
    return made.op in LAYERS and any(lineage(parent)[-1].op == "weight" for parent in made.parents)


def _picks_last(call: Call, given: Node) -> bool:
    rank = len(given.shape)
    if call.op == "gather":
        return call.argument(1, "dim") in (-1, rank - 1)
    if call.op == "getitem":
        index = call.args[1]
        return isinstance(index, tuple) and len(index) == rank and not isinstance(index[-1], slice | None)
    return call.op in ("nll_loss", "sum") and rank == 2
