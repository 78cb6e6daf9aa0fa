"""Finds a state that grows because it is fed back, before the huge gradients that it brings blur the picture."""

import math
from collections import deque
from dataclasses import dataclass, field

from torch import Tensor

from upswing.base.sites import Site
from upswing.doctor.calls import Call
from upswing.doctor.operations import COPIES, names
from upswing.doctor.provenance import Node, Weight
from upswing.doctor.rules.poisons import peak

LONGEST_SEARCH = 512
FIRST_USES = 4  # of each layer are measured, and after them those with a large result
MOST_USES = 256
LEAP = 4  # A state that will settle less than doubles from one pass to the next.
BOUNDS = names("tanh sigmoid softmax clamp clip layer_norm normalize LSTM GRU LSTMCell GRUCell")


@dataclass
class InputSizes:
    """The sizes of what one layer was given."""

    amplifies: bool  # at its first weights
    sizes: list[float] = field(default_factory=list)
    were_calm: bool = True  # the weights, at its last use


class Feedback:
    def __init__(self) -> None:
        self._inputs: dict[Node, InputSizes] = {}
        self._first_peaks: dict[Weight, float] = {}
        self._found: tuple[Site, InputSizes] | None = None

    def see_step(self, weights: list[tuple[Weight, Tensor]]) -> None:
        self._first_peaks |= {weight: peak(tensor) for weight, tensor in weights if weight.steps == 1}

    def see_layer(self, call: Call, node: Node, *, is_large: bool) -> None:
        weight = call.inputs[1] if len(call.inputs) > 1 else None
        if type(weight) is not Weight or not weight.is_parameter:
            return
        if (inputs := self._inputs.get(weight)) is None:
            inputs = self._inputs[weight] = InputSizes(call.op == "linear" and _gain(call.tensors()[1]) > LEAP)
        sizes = inputs.sizes
        if len(sizes) >= (MOST_USES if is_large else FIRST_USES):
            return
        if 0 < (size := peak(call.tensors()[0])) < math.inf:
            sizes.append(size)
        if self._found is None and sizes and len(sizes) <= 2 * FIRST_USES:
            grows = inputs.amplifies or (inputs.were_calm and sizes[-1] > LEAP * sizes[0])
            if grows and (site := _loop_through(node)):
                self._found = site, inputs
            inputs.were_calm = self._weights_are_calm()

    def runaway(self) -> tuple[Site, list[float]] | None:
        """In a run that trains, where the state is made and how it grew."""
        if self._found is None or not self._first_peaks:
            return None
        site, inputs = self._found
        return (site, inputs.sizes) if max(inputs.sizes) > 100 * inputs.sizes[0] else None

    def _weights_are_calm(self) -> bool:
        """Whether training has left the weights about as large as they began."""
        now = (weight.tensor() for weight in self._first_peaks)
        largest = max(self._first_peaks.values(), default=0)
        return all(peak(tensor) <= 2 * largest for tensor in now if tensor is not None)


def _gain(weight: Tensor) -> float:
    """By how much a dense layer scales an input that points nowhere in particular."""
    return float(weight.float().norm()) / math.sqrt(len(weight))


def _loop_through(node: Node) -> Site | None:
    """The last line on the shortest unbounded way by which the node comes from an earlier use of its layer."""
    children: dict[Node, Node] = {}
    queue = deque([node])
    while queue and len(children) < LONGEST_SEARCH:
        step = queue.popleft()
        for parent in step.parents:
            if parent in children or isinstance(parent, Weight) or parent.op in BOUNDS:
                continue
            children[parent] = step
            queue.append(parent)
            if parent.op == node.op and parent.parents[1:2] == node.parents[1:2]:
                loop = [parent]
                while loop[-1] is not node:
                    loop.append(children[loop[-1]])
                return max((each.site for each in loop if each.op not in COPIES), key=lambda site: site.line)
    return None
