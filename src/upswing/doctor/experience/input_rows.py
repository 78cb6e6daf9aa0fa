"""Which observation each row of a tensor was computed from."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.experience.fingerprints import row_keys
from upswing.doctor.tracing import operations as ops
from upswing.doctor.tracing.provenance import Call, Node, Weight, ancestors, lineage

CONVOLUTIONS = {"conv1d": 2, "conv2d": 3, "conv3d": 4}  # the axes of one sample
FIRST_LAYERS = ops.RECURRENT | CONVOLUTIONS.keys() | ops.names("linear matmul mm embedding layer_norm batch_norm")
REORDERINGS = ops.names("getitem transpose permute swapaxes flip index_select")
JOINERS = ops.names("cat concat stack vstack")
MASKS = ops.names("mul where setitem copy masked_fill")
SCALINGS = ops.names("sub div mul")
REMEMBERED_KEYS = 200_000
REMEMBERED_STATES = 4096

Pick = tuple[int, Any]  # the length of a buffer, and the indices that were taken from it


@dataclass(eq=False)
class InputRows:
    """The rows that a network was shown: the key of each, and the env's clock when it was read."""

    keys: list[int]
    clocks: list[int]
    rank: tuple[int, ...]  # of two that meet, the higher passes on
    model: Node | None  # the first layer's weight
    site: Site
    picks: Sequence[Pick] = ()  # the latest, any of which may have drawn these rows from a buffer
    carried: list[bool] | None = None  # for each row, whether its state is one that an earlier step left
    state_site: Site | None = None
    is_rescaled: bool = False  # the keys are of the rows before that

    def rows(self, rows: int) -> tuple[list[int], list[int]] | None:
        """The keys and clocks of `rows` samples, each of which may be several rows, as a set's members are."""
        group, rest = divmod(len(self.keys), rows)
        if rest or not group:
            return None
        if group == 1:
            return self.keys, self.clocks
        starts = range(0, len(self.keys), group)
        return [hash(tuple(self.keys[start : start + group])) for start in starts], self.clocks[::group]


class InputTracker:
    """Gives each node its input rows, where the history's choice of the latest among its parents' will not do."""

    OPERATIONS = FIRST_LAYERS | REORDERINGS | JOINERS | SCALINGS

    def __init__(self) -> None:
        self.clock = self.time = 0
        self.known: set[int] = set()  # the keys of observations, and of what was acted on
        self.fed_back: Site | None = None  # where a cell that is written by hand has taken its old state
        self._serials = count()
        self._picks: deque[Pick] = deque(maxlen=8)
        self._states: dict[int, None] = {}

    def know(self, keys: Iterable[Any]) -> None:
        if len(self.known) > REMEMBERED_KEYS:
            self.known.clear()
        self.known.update(keys)

    def follow(self, call: Call, node: Node, result: Any) -> None:
        if call.op in FIRST_LAYERS:
            self._enter_layer(call, node, result)
        elif call.op == "getitem" and isinstance(call.inputs[0], Weight):
            self._enter_table(call, node)
        elif call.op in SCALINGS:
            self._rescale(call, node)
        elif call.op in JOINERS:
            self._join(call, node)
        elif node.input_rows is not None and self._is_current(node):
            self._reorder(call, node)
        elif call.op == "getitem" and not isinstance(index := call.args[1], int | tuple | None) and node.shape:
            self._picks.appendleft((len(call.args[0]), index if isinstance(index, slice) else _indices(index)))

    def _is_current(self, node: Node) -> bool:
        """Whether the node belongs to a forward pass that is under way, and not to what an earlier one left."""
        return node.live or (node.input_rows is not None and node.input_rows.rank[:2] == (self.clock, self.time))

    def _enter_layer(self, call: Call, node: Node, result: Tensor) -> None:
        is_recurrent = call.op in ops.RECURRENT
        data = call.argument(1 if is_recurrent else 0, "input")
        if not node.derived or not isinstance(data, Tensor) or not data.numel():
            return
        given = next(parent for parent in call.inputs if not (is_recurrent and isinstance(parent, Weight)))
        if isinstance(given, Weight):
            return
        if is_recurrent:
            self._enter_recurrent(call, node, result, data, given)
        elif given.input_rows is None or not self._is_current(given):
            node.input_rows = self._read(call, data, _sample_axes(call.op, data))
        elif given.input_rows.model is None:  # It was read where it was joined to a state.
            given.input_rows.model = next((parent for parent in call.inputs if isinstance(parent, Weight)), None)
        if call.op in ("linear", "matmul") and node.shape[-1:] != (1,) and self._is_state(given):
            self.fed_back = call.site

    def _rescale(self, call: Call, node: Node) -> None:
        """A normaliser's statistics may change before the loss, so its rows are known by what it was given."""
        data = call.args[0]
        is_batch = not (node.derived or call.in_place) and getattr(data, "shape", 0) == node.shape and data.dim() > 1
        if is_batch and data.numel() and row_keys(data[(0,) * (data.dim() - 1)], 1)[0] in self.known:
            node.raw_keys = row_keys(data, math.prod(data.shape[:-1]))

    def _enter_table(self, call: Call, node: Node) -> None:
        """A tabular policy or critic is a weight that is indexed by the state."""
        if isinstance(index := call.args[1], int | np.integer | Tensor) and (states := torch.as_tensor(index)).numel():
            input_rows = self._read(call, states, 0)
            if self.known.issuperset(input_rows.keys):
                node.input_rows = replace(input_rows, rank=(*input_rows.rank[:2], False, 0, input_rows.rank[-1]))

    def _enter_recurrent(self, call: Call, node: Node, result: Tensor, data: Tensor, given: Node) -> None:
        """This is called for the output and for each part of the new state."""
        if given.input_rows is None or not self._is_current(given):
            given.input_rows = self._read(call, data, 1)
        input_rows = node.input_rows = given.input_rows
        input_rows.state_site, rows = call.site, len(input_rows.keys)
        state = [part for part in ops.tensors_in([call.argument(2, "hx")]) if part.shape[-2:-1] in ((rows,), ())]
        if state and input_rows.carried is None:
            carried = [[key in self._states for key in _state_keys(part, rows)] for part in state]
            input_rows.carried = [any(parts) for parts in zip(*carried, strict=True)]
        if state and result.shape[-2:-1] in ((rows,), ()):
            self._states.update(dict.fromkeys(_state_keys(result, rows)))
            self._states.pop(_state_keys(torch.zeros(result.shape), rows)[0], None)
            while len(self._states) > REMEMBERED_STATES + 8 * rows:
                del self._states[next(iter(self._states))]

    def _is_state(self, node: Node) -> bool:
        """Whether a cell that is written by hand is given what it made at an earlier step, with no mask."""
        if node.input_rows is None or node.input_rows.rank[0] == self.clock:
            return False
        made = lineage(node)[-1]
        if made.op not in ("tanh", "relu", "add", "mul", "layer_norm") or math.prod(made.shape) < 3:
            return False
        nearby = list(islice(ancestors([made], lambda step: step.op not in ops.LAYERS), 24))
        if any(step.op in ops.DRAWS or step.op in ops.RANDOM or step.op == "rsample" for step in nearby):
            return False
        masks = (step for step in nearby if step.op in MASKS)
        return all(step.op == "mul" and step.number != 0 and all(p.derived for p in step.parents) for step in masks)

    def _read(self, call: Call, data: Tensor, axes: int) -> InputRows:
        rows = math.prod(data.shape[: data.dim() - axes])
        line = lineage(call.inputs[0], ops.COPIES - REORDERINGS | SCALINGS | ops.CLAMPS) if call.op == "linear" else []
        raw = next((node.raw_keys for node in line if len(node.raw_keys) == rows), None)
        keys = raw or row_keys(data, rows)
        rank = self.clock, self.time, keys[0] in self.known, data.numel() // rows, next(self._serials)
        model = next((parent for parent in call.inputs if isinstance(parent, Weight)), None)
        return InputRows(keys, [self.clock] * rows, rank, model, call.site, self._picks, is_rescaled=bool(raw))

    def _join(self, call: Call, node: Node) -> None:
        if not node.derived or not call.inputs or len(call.inputs) != len(call.args[0]):
            return
        axis = call.argument(1, "dim", 0) % len(node.shape)
        parts = [parent.input_rows if self._is_current(parent) else None for parent in call.inputs]
        if call.op in ("cat", "concat") and axis == len(node.shape) - 1 and (axis > 0 or None in parts):
            self._join_features(call, node)
        elif None not in parts and len(set(parts)) > 1 and axis < 2:
            node.input_rows = _joined(parts, node.shape[0] if axis else 1)

    def _join_features(self, call: Call, node: Node) -> None:
        """An observation may enter a network beside its state, or beside its last action."""
        pairs = list(zip(call.inputs, call.args[0], strict=True))
        candidates = [parent.input_rows for parent, _ in pairs if parent.input_rows and self._is_current(parent)]
        candidates += (self._read(call, data, 1) for parent, data in pairs if not parent.derived and data.numel())
        node.input_rows = max(candidates, key=lambda each: each.rank, default=node.input_rows)
        if any(map(self._is_state, call.inputs)):
            self.fed_back = call.site

    def _reorder(self, call: Call, node: Node) -> None:
        """Do to the rows' numbers what was done to the tensor."""
        source, input_rows = call.args[0], call.inputs[0].input_rows
        if input_rows is None or (rows := len(input_rows.keys)) == 1 or (len(source) == rows and _keeps_rows(call)):
            return
        leading = next((n for n in range(source.dim() + 1) if math.prod(source.shape[:n]) == rows), None)
        if leading is None:
            return
        places = torch.arange(rows, device=source.device).view(*source.shape[:leading], *[1] * (source.dim() - leading))
        reordered = call.function(places.expand(source.shape), *call.args[1:], **call.kwargs)
        order = reordered.flatten().unique_consecutive().tolist()
        if order == list(range(rows)):
            node.input_rows = input_rows
        elif order and len(order) <= rows:
            keys, clocks = [input_rows.keys[row] for row in order], [input_rows.clocks[row] for row in order]
            rank = (*input_rows.rank[:-1], next(self._serials))
            node.input_rows = replace(input_rows, keys=keys, clocks=clocks, rank=rank, picks=(), carried=None)


def _sample_axes(op: str, data: Tensor) -> int:
    """How many of the last axes of a layer's input belong to one sample."""
    if op == "embedding":
        return 0
    return data.dim() - 1 if op == "batch_norm" else CONVOLUTIONS.get(op, 1)


def _keeps_rows(call: Call) -> bool:
    """Whether it is plainly `x[:, ...]`."""
    first = call.args[1][0] if call.op == "getitem" and type(call.args[1]) is tuple and call.args[1] else None
    return type(first) is slice and first == slice(None)


def _indices(index: Any) -> Tensor:
    index = torch.as_tensor(index)
    return index.flatten().nonzero() if index.dtype == torch.bool else index.clone()


def _joined(parts: list[Any], outer: int) -> InputRows | None:
    """The parts' rows one after another, within each of `outer` groups."""
    if any(len(part.keys) % outer for part in parts):
        return None
    keys, clocks = (
        np.hstack([np.reshape(getattr(part, name), (outer, -1)) for part in parts]).ravel().tolist()
        for name in ("keys", "clocks")
    )
    latest = max(parts, key=lambda part: part.rank)
    return replace(latest, keys=keys, clocks=clocks, rank=(*latest.rank, 1), picks=(), carried=None)


def _state_keys(state: Tensor, rows: int) -> list[int]:
    """Of a state `[layers, rows, width]` or `[rows, width]`, the first layer speaks for all."""
    return row_keys(state[0] if state.dim() == 3 else state, rows)
