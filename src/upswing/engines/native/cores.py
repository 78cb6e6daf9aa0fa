"""What follows a trunk's dense layers: a memory, CommNet's hops, or both.

A core adds its forward pass to `program` when it is made. It has `output` and `d_output` as layers do, and
`backward`, which fills `d_x`. Its memory comes in through `first` and leaves through `last`, lists of `[N, H]`.
"""

import numpy as np

from upswing.engines.native.buffers import Weights, buffer, merged
from upswing.engines.native.layers import Cell, Stack, View
from upswing.kernels import elementwise, messages
from upswing.kernels.compile import Array
from upswing.kernels.program import PerStep, Program
from upswing.nn.communication import Communication, Hop
from upswing.nn.recurrent import GatedCell


class States:
    """A cell's state at each of T + 1 moments, and the gradient that is carried back through them."""

    def __init__(self, cell: GatedCell, steps: int, rows: int) -> None:
        shape = steps, rows, cell.output_size
        moments = [buffer(steps + 1, *shape[1:]) for _ in range(cell.parts)]
        self.before, self.after = [part[:-1] for part in moments], [part[1:] for part in moments]
        self.first, self.last = [part[0] for part in moments], [part[-1] for part in moments]
        self.gradient = [np.broadcast_to(buffer(*shape[1:]), shape) for _ in moments]

    def loop_backward(self, program: Program, d_output: Array, step_backward: Program) -> None:
        body = Program()
        body.add_per_step(elementwise.add, self.gradient[0], d_output, self.gradient[0])
        body.extend(step_backward)
        for part in self.gradient:
            program.add(elementwise.clear, part[0])
        program.repeat(body, range(len(d_output) - 1, -1, -1))


class Recurrence:
    """Only the product with the last output waits for the loop over time. The rest is done for all steps at once."""

    def __init__(
        self, program: Program, weights: Weights, cell: GatedCell, x: Array, d_x: Array | None, start: Array
    ) -> None:
        self._states = states = States(cell, *start.shape)
        self._cell, self._d_x = (
            Cell(weights, cell, x, start, states.before, states.after, states.gradient),
            d_x,
        )
        self.first, self.last = states.first, states.last
        self.output, self.d_output = states.after[0], buffer(*states.after[0].shape)
        self._cell.project(program, merged)
        self._cell.tick(body := Program())
        program.repeat(body, range(len(x)))

    def backward(self, program: Program) -> None:
        self._cell.tick_backward(body := Program())
        self._states.loop_backward(program, self.d_output, body)
        self._cell.project_backward(program, merged, self._d_x)
        self._cell.learn(program)


class Round:
    """One hop. Its dense layers read `[hidden, heard, own]`, side by side in one buffer."""

    def __init__(self, weights: Weights, comm: Communication, number: int, present: Array, agents: int) -> None:
        hop, size = comm.hops[number % len(comm.hops)], comm.output_size
        assert isinstance(hop, Hop)
        self._present, self._agents, self._muted = present, agents, comm.muted
        x, d_x = (buffer(*present.shape, size * (2 + comm.config.skip)) for _ in range(2))
        self.hidden, self._heard, self.own = np.split(x, [size, 2 * size], -1)
        self.d_hidden, self._d_heard, self.d_own = np.split(d_x, [size, 2 * size], -1)
        self.update = Stack(weights, hop.update, x, d_x)

    def forward(self, program: Program, view: View) -> None:
        if not self._muted:
            program.add(messages.hear, view(self.hidden), view(self._present), self._agents, view(self._heard))
        self.update.forward(program, view)

    def backward(self, program: Program, view: View) -> None:
        self.update.backward(program, view)
        if not self._muted:
            arrays = view(self._d_heard), view(self._present), self._agents, view(self.d_hidden)
            program.add(messages.hear_backward, *arrays)


class Conversation:
    """CommNet's hops, each followed by a tick of `cell` if there is one. The twin is `Communication.talk_through`."""

    def __init__(
        self,
        program: Program,
        weights: Weights,
        comm: Communication,
        cell: GatedCell | None,
        x: Array,
        d_x: Array | None,
        start: Array,
        present: Array,
        agents: int,
    ) -> None:
        self._entry, self._start = Stack(weights, comm.entry, x, d_x), start
        self._rounds = [Round(weights, comm, number, present, agents) for number in range(comm.config.hops)]
        self._entry.forward(program)
        for each in self._rounds:
            program.add(elementwise.copy_rows, merged(self._entry.output), merged(each.own))
        self._states = States(cell, *start.shape) if cell else None
        if cell and self._states:
            self._forward_through(program, weights, cell, self._states)
            return
        hidden = self._entry.output
        for each in self._rounds:
            program.add(elementwise.copy_rows, merged(hidden), merged(each.hidden))
            each.forward(program, merged)
            hidden = each.update.output
        self.first: list[Array] = []
        self.last: list[Array] = []
        self.output, self.d_output = hidden, self._rounds[-1].update.d_output

    def backward(self, program: Program) -> None:
        if self._states:
            self._backward_through(program, self._states)
        else:
            for number, each in reversed(list(enumerate(self._rounds))):
                each.backward(program, merged)
                if number and (d_earlier := self._rounds[number - 1].update.d_output) is not None:
                    program.add(elementwise.copy_rows, merged(each.d_hidden), merged(d_earlier))
        if self._entry.d_output is not None:
            d_own = merged(self._entry.d_output)
            program.add(elementwise.copy_rows, merged(self._rounds[0].d_hidden), d_own)
            for each in self._rounds:
                if each.d_own.size:
                    program.add(elementwise.add, d_own, merged(each.d_own), d_own)
        self._entry.backward(program)

    def _forward_through(self, program: Program, weights: Weights, cell: GatedCell, states: States) -> None:
        body, opening = Program(), self._rounds[0].hidden
        body.add_per_step(elementwise.copy_unless, self._start, states.before[0], opening)
        body.add_per_step(elementwise.add, opening, self._entry.output, opening)
        self._cells: list[Cell] = []
        before, start = states.before, self._start
        for each in self._rounds:
            if self._cells:
                body.add_per_step(elementwise.copy_rows, before[0], each.hidden)
            after = states.after if each is self._rounds[-1] else [buffer(*part.shape) for part in before]
            self._cells.append(Cell(weights, cell, each.update.output, start, before, after, states.gradient))
            each.forward(body, PerStep)
            self._cells[-1].project(body, PerStep)
            self._cells[-1].tick(body)
            before, start = after, np.zeros_like(start)
        program.repeat(body, range(len(opening)))
        # The last output, which leads the state, is also the first part of a stock cell's own.
        self.first, self.last = [states.first[0], *states.first], [states.last[0], *states.last]
        self.output, self.d_output = states.after[0], buffer(*states.after[0].shape)

    def _backward_through(self, program: Program, states: States) -> None:
        body, d_last = Program(), states.gradient[0]
        for each, cell in zip(self._rounds[::-1], self._cells[::-1], strict=True):
            cell.tick_backward(body)
            cell.project_backward(body, PerStep, each.update.d_output)
            each.backward(body, PerStep)
            body.add_per_step(elementwise.add, d_last, each.d_hidden, d_last)
        body.add_per_step(elementwise.copy_unless, self._start, d_last, d_last)
        assert self.d_output is not None
        states.loop_backward(program, self.d_output, body)
        for each, cell in zip(self._rounds, self._cells, strict=True):
            each.update.learn(program)
            cell.learn(program)
