"""`state-shape`: a recurrent layer is given a state that does not fit."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from upswing.doctor.rules.rule import Rule
from upswing.doctor.tracing.operations import RECURRENT
from upswing.doctor.tracing.provenance import Call


class StateShapes(Rule):
    def failed(self, call: Call, error: Exception) -> None:
        if call.op not in RECURRENT or (state := call.argument(2, "hx")) is None:
            return
        layer, inputs = call.args[0], call.argument(1, "input")
        expected = _expected(layer, inputs)
        parts = list(state) if isinstance(state, tuple | list) else [state]
        given = [tuple(part.shape) if isinstance(part, Tensor) else () for part in parts]
        paired = isinstance(state, tuple | list)
        if expected is None or (given == [tuple(axes.values()) for axes in expected] and paired == (len(given) > 1)):
            return
        wanted = " and ".join(str(list(axes.values())) for axes in expected)
        made = self.history.find(parts[0]) if parts else None
        source = f" (from {made.site.seen_from(call.site)})" if made and made.site != call.site else ""
        self.report(
            "state-shape",
            call.site,
            f"This {call.op} needs a state of shape {wanted}, that is [{', '.join(expected[0])}], but is "
            f"given {' and '.join(str(list(shape)) for shape in given)}{source}, so it cannot run. "
            f"{_hint(layer, inputs, expected, given)} To start from zeros, pass None.",
            explains=error,
        )


def _expected(layer: Any, inputs: Any) -> list[dict[str, int]] | None:
    """The named axes of each part of the state, or None if it is the input that is wrong."""
    is_cell = isinstance(layer, nn.RNNCellBase)
    axes = {} if is_cell else {"layers": layer.num_layers * (2 if layer.bidirectional else 1)}
    batched_rank = 2 if is_cell else 3
    if isinstance(inputs, PackedSequence):
        axes["batch"] = int(inputs.batch_sizes[0])
    elif inputs.dim() == batched_rank:
        axes["batch"] = inputs.shape[0 if is_cell or layer.batch_first else 1]
    elif inputs.dim() != batched_rank - 1:
        return None
    hidden = {**axes, "width": getattr(layer, "proj_size", 0) or layer.hidden_size}
    return [hidden, {**axes, "width": layer.hidden_size}] if isinstance(layer, nn.LSTM | nn.LSTMCell) else [hidden]


def _hint(layer: Any, inputs: Any, expected: list[dict[str, int]], given: list[tuple[int, ...]]) -> str:
    if len(given) != len(expected):
        return "An LSTM's state is the pair (h, c); a GRU's is one tensor."
    axes, shape = next(((a, s) for a, s in zip(expected, given, strict=True) if tuple(a.values()) != s), ({}, ()))
    if not axes:
        return "Pass the tensor itself, not a tuple that holds it."
    if len(shape) != len(axes):
        return "The state has a batch axis exactly when the input has one, and a cell's has no axis for layers."
    wrong = [name for name, size in zip(axes, shape, strict=True) if axes[name] != size]
    if wrong == ["layers", "batch"] and shape[:2] == (axes["batch"], axes["layers"]):
        return "Its first two axes are swapped: batch_first applies to the input, never to the state."
    if wrong == ["batch"] and isinstance(inputs, Tensor) and "layers" in axes and shape[1] in inputs.shape[:2]:
        return (
            f"With batch_first={layer.batch_first}, the input of shape {list(inputs.shape)} is a batch of "
            f"{axes['batch']}. If it is a batch of {shape[1]}, set batch_first={not layer.batch_first}."
        )
    doubled = " A bidirectional layer counts twice." if "layers" in wrong and layer.bidirectional else ""
    return f"Mend its {' and '.join(wrong)}.{doubled}"
