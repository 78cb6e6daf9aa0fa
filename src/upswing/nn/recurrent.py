"""Recurrent cells, and how any cell runs over a sequence with episode starts in it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from upswing.compiler.torch_frontend.scan import scan

State = tuple[Tensor, ...]
MAX_PADDING = 6  # Past this much padding for each real step, a plain loop is quicker than torch's fused cell.


class Packing(NamedTuple):
    """Where each step of a `[T, N]` sequence goes when each episode has a padded column of its own."""

    place: Any  # [T * N], into [longest * episodes].
    carried: Any  # [N]: the column of each row's first episode.
    longest: int
    episodes: int

    @classmethod
    def of(cls, start: np.ndarray) -> "Packing | None":
        """From the host's flags `[T, N]`, so that no device is waited for. None if it would be mostly padding."""
        steps, rows = start.shape
        begins = start.T.copy()
        begins[:, 0] = True
        column, first = begins.cumsum() - 1, np.flatnonzero(begins)
        age = np.arange(rows * steps) - first[column]
        longest, episodes = int(age.max()) + 1, len(first)
        if longest * episodes > MAX_PADDING * rows * steps:
            return None
        return cls((age * episodes + column).reshape(rows, steps).T.ravel(), column[::steps], longest, episodes)


class Memory(nn.Module, ABC):
    """A cell that takes one step at a time. A state is a tuple of tensors whose first axis is the N rows."""

    output_size: int

    @abstractmethod
    def initial_state(self) -> State:
        """The state of one row at an episode's start, without the axis of rows."""

    @abstractmethod
    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """One step: `x [N, input_size]` to `y [N, output_size]` and the next state."""

    def scan(self, x: Tensor, state: State, start: Tensor | None = None) -> tuple[Tensor, State]:
        """`x [T, N, input_size]` to `y [T, N, output_size]` and the last state.

        Row n forgets everything before step t where `start[t, n]` is true.
        """

        def step(now: State, state: State) -> tuple[State, State]:
            y, state = self(now[0], self.reset(state, *now[1:]) if now[1:] else state)
            return (y,), state

        (y,), state = scan(step, (x,) if start is None else (x, start), state)
        return y, state

    def outputs(self, x: Tensor, state: State, start: Tensor) -> Tensor:
        """`scan` without the last state, which some memories can do faster."""
        return self.scan(x, state, start)[0]

    def reset(self, state: State, start: Tensor) -> State:
        """`state`, with the initial state in the rows where `start [N]` is true."""
        return tuple(
            torch.where(start.view(-1, *[1] * fresh.ndim), fresh.to(part), part)
            for part, fresh in zip(state, self.initial_state(), strict=True)
        )


class GatedCell(Memory):
    """What torch's own cells share. The parameters have torch's names, shapes and order of gates."""

    gates: int
    parts: int

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.input_size, self.output_size = input_size, size
        bound = 1 / math.sqrt(size)
        self.weight_ih = nn.Parameter(torch.empty(self.gates * size, input_size).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(self.gates * size, size).uniform_(-bound, bound))
        self.bias_ih = nn.Parameter(torch.zeros(self.gates * size))
        self.bias_hh = nn.Parameter(torch.zeros(self.gates * size))

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}"

    def initial_state(self) -> State:
        return tuple(self.bias_hh.new_zeros(self.output_size) for _ in range(self.parts))

    def scan(self, x: Tensor, state: State, start: Tensor | None = None) -> tuple[Tensor, State]:
        if start is not None or len(x) == 1:
            return super().scan(x, state, start)
        y, *last = self._fused(x, [part[None].contiguous() for part in state])
        return y, tuple(part[0] for part in last)

    def packed(self, x: Tensor, state: State, start: Tensor, packing: Packing) -> Tensor:
        """`outputs` in one call of torch's fused cell."""
        (steps, rows), (place, carried, longest, episodes) = start.shape, packing
        padded = x.new_zeros(longest * episodes, x.shape[-1]).index_copy(0, place, x.flatten(0, 1))
        initial = [
            part.new_zeros(episodes, self.output_size).index_copy(0, carried, part)[None]
            for part in self.reset(state, start[0])
        ]
        y = self._fused(padded.view(longest, episodes, -1), initial)[0]
        return y.flatten(0, 1).index_select(0, place).view(steps, rows, -1)

    @property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh

    @property
    def _adjacent_weights(self) -> tuple[Tensor, ...]:
        """cuDNN reads them from one buffer, and warns at each call if it has to make that itself."""
        if not self.weight_ih.is_cuda:
            return self._weights
        parts = torch.cat([each.flatten() for each in self._weights]).split([each.numel() for each in self._weights])
        return tuple(part.view_as(each) for part, each in zip(parts, self._weights, strict=True))

    @abstractmethod
    def _fused(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs and last state of a sequence with no resets."""


# Biases, one layer, no dropout, keep what backward needs, one direction, time first.
FUSED = (True, 1, 0.0, True, False, False)


class LSTM(GatedCell):
    """Its state is `(output, cell)`."""

    gates, parts = 4, 2

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        output, cell = torch.lstm_cell(x, state, *self._weights)
        return output, (output, cell)

    def _fused(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return torch.lstm(x, tuple(state), self._adjacent_weights, *FUSED)


class GRU(GatedCell):
    gates, parts = 3, 1

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        output = torch.gru_cell(x, state[0], *self._weights)
        return output, (output,)

    def _fused(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return torch.gru(x, state[0], self._adjacent_weights, *FUSED)


class RNN(GatedCell):
    """The plain cell, `h' = tanh(W x + U h + b)`."""

    gates, parts = 1, 1

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        output = torch.rnn_tanh_cell(x, state[0], *self._weights)
        return output, (output,)

    def _fused(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return torch.rnn_tanh(x, state[0], self._adjacent_weights, *FUSED)


class MinGRU(Memory):
    """The minimal GRU of Feng et al. (2024): `h' = (1 - z) h + z (W x + b)`, with `z = sigmoid(U x + c)`.

    No product involves the state, so a sequence's products are all taken at once.
    """

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.output_size, self.project = size, nn.Linear(input_size, 2 * size)
        with torch.no_grad():  # Units start by remembering for between 1 and 20 steps.
            self.project.bias[:size] = torch.linspace(-3, 3, size)

    def initial_state(self) -> State:
        return (self.project.bias.new_zeros(self.output_size),)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, state = self.scan(x[None], state)
        return y[0], state

    def scan(self, x: Tensor, state: State, start: Tensor | None = None) -> tuple[Tensor, State]:
        def step(now: State, state: State) -> tuple[State, State]:
            previous = self.reset(state, now[2]) if now[2:] else state
            output = previous[0].lerp(now[1], now[0])
            return (output,), (output,)

        gate, candidate = self.project(x).to(state[0].dtype).chunk(2, -1)
        inputs = gate.sigmoid(), candidate
        (y,), state = scan(step, inputs if start is None else (*inputs, start), state)
        return y, state
