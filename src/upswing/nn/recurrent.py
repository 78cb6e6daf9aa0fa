"""Recurrent cells, and how any cell runs over a sequence with episode starts in it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

State = tuple[Tensor, ...]
MAX_PADDING = 6  # Past this much padding for each real step, a plain loop is quicker than torch's fused cell.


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
        outputs = []
        for t, step in enumerate(x):
            y, state = self(step, state if start is None else self.reset(state, start[t]))
            outputs.append(y)
        return torch.stack(outputs), state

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
        y, *last = self._fused(x, [part[None] for part in state])
        return y, tuple(part[0] for part in last)

    def outputs(self, x: Tensor, state: State, start: Tensor) -> Tensor:
        """Gives each episode a padded column of its own, so that one call of torch's fused cell does it all."""
        steps, rows = start.shape
        begins = start.T.clone()
        begins[:, 0] = True
        column = begins.flatten().cumsum(0) - 1
        first = begins.flatten().nonzero()[:, 0]
        age = torch.arange(rows * steps, device=x.device) - first[column]
        longest, episodes = int(age.max()) + 1, len(first)
        if longest * episodes > MAX_PADDING * rows * steps:
            return self.scan(x, state, start)[0]

        place = (age * episodes + column).view(rows, steps).T.flatten()
        padded = x.new_zeros(longest * episodes, x.shape[-1]).index_copy(0, place, x.flatten(0, 1))
        carried = column[::steps]
        initial = [
            part.new_zeros(episodes, self.output_size).index_copy(0, carried, part)[None]
            for part in self.reset(state, start[0])
        ]
        y = self._fused(padded.view(longest, episodes, -1), initial)[0]
        return y.flatten(0, 1).index_select(0, place).view(steps, rows, -1)

    @property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh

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
        return torch.lstm(x, tuple(state), self._weights, *FUSED)


class GRU(GatedCell):
    gates, parts = 3, 1

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        output = torch.gru_cell(x, state[0], *self._weights)
        return output, (output,)

    def _fused(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return torch.gru(x, state[0], self._weights, *FUSED)


class RNN(GatedCell):
    """The plain cell, `h' = tanh(W x + U h + b)`."""

    gates, parts = 1, 1

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        output = torch.rnn_tanh_cell(x, state[0], *self._weights)
        return output, (output,)

    def _fused(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return torch.rnn_tanh(x, state[0], self._weights, *FUSED)
