"""Dense layers and recurrent cells. Each owns its buffers, `[T, N, width]`, and adds its calls to a program.

A `View` says how much of those buffers one call covers: `merged` for all steps at once, and `PerStep` inside a
loop over time. A layer's gradient comes in through its `d_output`, which the layer after it fills.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from upswing.engines.native.buffers import LINE, Weights, buffer, merged
from upswing.kernels import elementwise, embedding, recurrent
from upswing.kernels.compile import Array
from upswing.kernels.matmul import product_for, row_dots
from upswing.kernels.program import PerStep, Program
from upswing.nn.recurrent import GRU, LSTM, GatedCell

View = Callable[[Array], Array | PerStep]
ACTIVATIONS = {
    nn.Tanh: (elementwise.tanh, elementwise.tanh_backward),
    nn.ReLU: (elementwise.relu, elementwise.relu_backward),
}
NARROW = LINE // 4  # A product with this few columns would leave most of each vector idle.


class Features(NamedTuple):
    """A first layer's input, with the one-hot part left as the features that are on. The numbers follow those."""

    hot: Array
    numbers: Array


def _multiply(program: Program, a: Array | PerStep, b: Array, start: Array | PerStep, out: Array | PerStep) -> None:
    rows = (a.array if isinstance(a, PerStep) else a).shape[-2]
    program.add(product_for(rows, b.shape[1]), a, b, start, out)


class Affine:
    """`out = x @ weight.T + bias`, and its gradients."""

    def __init__(self, weights: Weights, weight: Tensor, bias: Tensor, x: Array | Features) -> None:
        self._weights, self._weight, self._bias = weights, weight, bias
        self._hot: Array | None = x.hot if isinstance(x, Features) else None
        self._x: Array = x.numbers if isinstance(x, Features) else x
        self._numbers = slice(weight.shape[1] - self._x.shape[-1], None)
        self.shape = *self._x.shape[:2], len(weight)

    def forward(self, program: Program, view: View, out: Array, start: Array | None = None) -> None:
        """`start` is added in place of the bias."""
        weights, x = self._weights, self._x
        start = np.broadcast_to(weights.value(self._bias), out.shape) if start is None else start
        if self._hot is not None:
            program.add(embedding.embed, view(self._hot), weights.transpose(self._weight), view(start), view(out))
            start = out
        if self._hot is None and out.shape[-1] <= NARROW:
            program.add(row_dots, view(x), weights.value(self._weight), view(start), view(out))
        elif x.size:
            _multiply(program, view(x), weights.transpose(self._weight)[self._numbers], view(start), view(out))

    def backward(self, program: Program, view: View, d_out: Array, d_x: Array, *, add: bool = False) -> None:
        start = d_x if add else np.broadcast_to(buffer(1, d_x.shape[-1]), d_x.shape)
        _multiply(program, view(d_out), self._weights.value(self._weight), view(start), view(d_x))

    def learn(self, program: Program, d_out: Array) -> None:
        """Add to the gradients of the weight and the bias."""
        weights, x, d_out = self._weights, merged(self._x), merged(d_out)
        program.add(elementwise.add_rows, d_out, weights.part(weights.gradient, self._bias)[None])
        if self._hot is None and x.shape[-1] >= min(LINE, d_out.shape[-1]):
            gradient = weights.part(weights.gradient, self._weight)
            _multiply(program, d_out.T, x, gradient, gradient)
            return
        transpose = weights.gradient_transpose(self._weight)
        if self._hot is not None:
            program.add(embedding.embed_backward, merged(self._hot), d_out, transpose)
        if x.size:
            _multiply(program, x.T, d_out, transpose[self._numbers], transpose[self._numbers])


class Dense:
    """An `nn.Linear` and the activation that follows it, if any."""

    def __init__(self, weights: Weights, linear: nn.Linear, activation: nn.Module | None, x: Array | Features) -> None:
        self._affine = Affine(weights, linear.weight, linear.bias, x)
        self._activation = ACTIVATIONS.get(type(activation))
        self.output, self.d_output = (buffer(*self._affine.shape) for _ in range(2))

    def forward(self, program: Program, view: View) -> None:
        self._affine.forward(program, view, self.output)
        if self._activation:
            program.add(self._activation[0], view(self.output))

    def backward(self, program: Program, view: View, d_x: Array | None, *, add: bool = False) -> None:
        if self._activation:
            program.add(self._activation[1], view(self.output), view(self.d_output))
        if d_x is not None:
            self._affine.backward(program, view, self.d_output, d_x, add=add)

    def learn(self, program: Program) -> None:
        self._affine.learn(program, self.d_output)


class Stack:
    """An `nn.Sequential` of dense layers and activations. An empty one passes `x` and `d_x` through."""

    def __init__(self, weights: Weights, layers: nn.Sequential, x: Any, d_x: Array | None) -> None:
        self._layers: list[tuple[Dense, Array | None]] = []
        self.output, self.d_output = x, d_x
        modules: list[Any] = list(layers)
        for linear, activation in zip(modules[::2], modules[1::2], strict=True):
            layer = Dense(weights, linear, activation, self.output)
            self._layers.append((layer, self.d_output))
            self.output, self.d_output = layer.output, layer.d_output

    def forward(self, program: Program, view: View = merged) -> None:
        for layer, _ in self._layers:
            layer.forward(program, view)

    def backward(self, program: Program, view: View = merged) -> None:
        """Outside a loop over time this also learns, while each layer's buffers are still in the cache."""
        for layer, d_x in reversed(self._layers):
            layer.backward(program, view, d_x)
            if view is merged:
                layer.learn(program)

    def learn(self, program: Program) -> None:
        for layer, _ in self._layers:
            layer.learn(program)


class Cell:
    """One use, at every step, of an LSTM, GRU or plain cell: from the state `before` to the state `after`.

    Those are lists of `[T, N, H]`. Going backward, `d_state` holds the gradient of `after` when a tick begins, and
    of `before` when it ends; each of its parts is one `[N, H]` buffer, seen at every step.
    """

    def __init__(
        self,
        weights: Weights,
        cell: GatedCell,
        x: Array,
        start: Array,
        before: Sequence[Array],
        after: Sequence[Array],
        d_state: Sequence[Array],
    ) -> None:
        self._cell, self._start = cell, start
        self._before, self._after, self._d_state = before, after, d_state
        self._held = buffer(*before[0].shape)  # The last output, or zeros where an episode starts.
        self._gates = buffer(*x.shape[:2], cell.gates * cell.output_size)
        # Only the GRU must keep the state's share of its gates apart from the input's.
        self._from_state = buffer(*self._gates.shape) if isinstance(cell, GRU) else self._gates
        self._bias = weights.value(cell.bias_hh)
        self._on_input = Affine(weights, cell.weight_ih, cell.bias_ih, x)
        self._on_state = Affine(weights, cell.weight_hh, cell.bias_hh, self._held)

    def project(self, program: Program, view: View) -> None:
        self._on_input.forward(program, view, self._gates)

    def tick(self, body: Program) -> None:
        start, before, after = self._start, self._before, self._after
        body.add_per_step(elementwise.copy_unless, start, before[0], self._held)
        if isinstance(self._cell, GRU):
            self._on_state.forward(body, PerStep, self._from_state)
            body.add_per_step(recurrent.gru, *self._split(self._gates, self._from_state), self._held, after[0])
            return
        self._on_state.forward(body, PerStep, self._gates, start=self._gates)
        bias = np.broadcast_to(self._bias, self._gates.shape)
        if isinstance(self._cell, LSTM):
            gates, bias = self._split(self._gates, bias)
            body.add_per_step(recurrent.lstm, gates, bias[:, 0], start, before[1], after[1], after[0])
        else:
            body.add_per_step(elementwise.add, self._gates, bias, after[0])
            body.add_per_step(elementwise.tanh, after[0])

    def tick_backward(self, body: Program) -> None:
        start, d_hidden = self._start, self._d_state[0]
        gates, from_state = self._split(self._gates, self._from_state)
        if isinstance(self._cell, GRU):
            body.add_per_step(recurrent.gru_backward, gates, from_state, self._held, d_hidden, d_hidden)
        elif isinstance(self._cell, LSTM):
            body.add_per_step(recurrent.lstm_backward, gates, start, self._before[1], self._after[1], *self._d_state)
        else:
            body.add_per_step(elementwise.copy, d_hidden, self._gates)
            body.add_per_step(elementwise.tanh_backward, self._after[0], self._gates)
        self._on_state.backward(body, PerStep, self._from_state, d_hidden, add=isinstance(self._cell, GRU))
        body.add_per_step(elementwise.copy_unless, start, d_hidden, d_hidden)

    def project_backward(self, program: Program, view: View, d_x: Array | None) -> None:
        if d_x is not None:
            self._on_input.backward(program, view, self._gates, d_x)

    def learn(self, program: Program) -> None:
        self._on_input.learn(program, self._gates)
        self._on_state.learn(program, self._from_state)

    def _split(self, *arrays: Array) -> list[Array]:
        return [array.reshape(*array.shape[:2], self._cell.gates, -1, copy=False) for array in arrays]
