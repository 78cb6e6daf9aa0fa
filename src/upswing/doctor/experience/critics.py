"""What each head with one output predicts, and what it is trained towards."""

from collections import deque
from typing import Any

from torch import Tensor

from upswing.doctor.experience.env_steps import EnvStep
from upswing.doctor.experience.fingerprints import numbers
from upswing.doctor.experience.iterations import Critic, Iteration
from upswing.doctor.tracing import operations as ops
from upswing.doctor.tracing.provenance import Call, Node, Weight, graph, lineage

HEADS = ops.names("linear matmul")
SQUARES = ops.names("pow square mul abs")
RESHAPES = ops.COPIES | ops.names("cat concat stack vstack hstack")


class Critics:
    OPERATIONS = HEADS | SQUARES | ops.DISTANCES | {"sub", "getitem"}

    def __init__(self) -> None:
        self._latest: deque[tuple[Weight, int, int, list[int], list[float]]] = deque(maxlen=64)
        self._differences: dict[Node, tuple[Call, int, Weight]] = {}

    def see(self, call: Call, node: Node, result: Any, iteration: Iteration) -> None:
        if call.op == "getitem" and _takes_a_column(call):
            node.is_column = True
        if call.op in HEADS or call.op == "getitem":
            if (head := _head(node)) and (rows := node.input_rows.rows(result.numel())):
                values = result.detach().flatten().tolist()
                self._latest.append((head, head.steps, node.input_rows.rank[0], rows[0], values))
                iteration.add_values(head, head.steps, rows[0], values)
        elif not (node.live and node.role is None):
            return
        elif call.op in SQUARES:
            is_square = self._differences and (call.op != "mul" or len(set(call.inputs)) < len(call.inputs))
            if is_square and (found := self._differences.pop(lineage(call.inputs[0], RESHAPES)[-1], None)):
                self._regress(*found, iteration)
        elif len(call.inputs) == 2 and len(call.args) >= 2:
            for side, given in enumerate(call.inputs):
                if given.live and given.input_rows is not None and (head := _head_behind(given)):
                    if call.op != "sub":
                        self._regress(call, side, head, iteration)
                    else:
                        # It is a regression only if it is squared. Python numbers and in-place forms have no target.
                        self._keep(node, call, side, head)
                    return

    def name_states(self, steps: list[EnvStep], known: set[int]) -> None:
        """A team's critic may see more than any agent does. What it read as they acted stands for their steps."""
        for _, _, clock, keys, _ in self._latest:
            if clock == steps[0].clock and len(keys) in (1, len(steps)) and keys[0] not in known:
                for step, key in zip(steps, keys * len(steps), strict=False):
                    if key != step.key and key not in step.other_keys:
                        step.other_keys += (key,)

    def carry_over(self, iteration: Iteration) -> None:
        """An iteration's end shows only at the next one's first step, whose values have been computed by then."""
        for head, version, _, keys, values in self._latest:
            if version == head.steps:
                iteration.add_values(head, version, keys, values)
        self._differences.clear()

    def _keep(self, node: Node, call: Call, side: int, head: Weight) -> None:
        if not call.in_place:
            args = tuple(value.detach() if isinstance(value, Tensor) else value for value in call.args[:2])
            self._differences[node] = Call("sub", False, call.function, args, {}, call.site, call.inputs), side, head
            if len(self._differences) > 4096:
                del self._differences[next(iter(self._differences))]

    def _regress(self, call: Call, side: int, head: Weight, iteration: Iteration) -> None:
        values, targets = numbers(call.args[side]).ravel(), numbers(call.args[1 - side]).ravel()
        if not iteration.steps or len(values) != len(targets) or not len(values):
            return
        if head not in iteration.critics:
            iteration.critics[head] = Critic(target := call.inputs[1 - side], call.site, head in graph(target))
        critic = iteration.critics[head]
        critic.is_alone &= critic.loss_site == call.site
        if critic.loss_site == call.site and len(critic.targets) < len(iteration.steps):
            is_buffer = lineage(call.inputs[side], RESHAPES)[-1].op == "setitem"
            input_rows = call.inputs[side].input_rows
            steps = iteration.valued(head, values) if is_buffer else iteration.tie(input_rows, len(values))
            for step, target, value in zip(steps, targets.tolist(), values.tolist(), strict=True):
                if step is not None:
                    critic.targets.setdefault(step, (target, value))


def _head_behind(node: Node) -> Weight | None:
    """The head whose values these are, reshaped, joined or written into a buffer."""
    line = lineage(node, RESHAPES)
    if line[-1].op == "setitem" and line[-1].parents:
        line = lineage(line[-1].parents[-1], RESHAPES)
    return next(filter(None, map(_head, line)), None)


def _takes_a_column(call: Call) -> bool:
    """Whether it is the last output of a wider layer, where some models keep the value beside the logits."""
    layer, index = call.inputs[0], call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    if (
        layer.op not in HEADS
        or (width := layer.shape[-1]) < 3
        or not (len(index) == len(layer.shape) or index[0] is ...)
    ):
        return False
    return type(index[-1]) in (int, slice) and range(width)[index[-1]] in (width - 1, range(width - 1, width))


def _head(node: Node) -> Weight | None:
    if node.op == "getitem" and node.parents and isinstance(table := node.parents[0], Weight):
        return table if len(table.shape) == 1 and node.input_rows is not None else None
    if node.is_column and node.parents:
        node = node.parents[0]
    elif node.op not in HEADS or node.shape[-1:] != (1,):
        return None
    return next((parent for parent in node.parents if isinstance(parent, Weight)), None)
