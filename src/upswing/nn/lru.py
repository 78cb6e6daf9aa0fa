"""A linear recurrent unit (Orvieto et al. 2023) whose input decides which way it turns."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from upswing.compiler.torch_frontend.scan import scan
from upswing.nn.recurrent import Memory, State

CODE, GROUPS = 32, 8  # The width of what is remembered of an input, and the groups of units that turn together.
STILL = 0.2  # The share of units that never turn.
LIFETIMES = 10, 1000  # In steps, at first.
STEERING, FORWARDS = 3.0, 0.5  # A gain, and a first bias: enough to hold a long delay, and not so much that it sticks.
SCALE = 0.2


class LRU(Memory):
    """Each unit is a complex number, `h' = r (cos a + i d sin a) h + W x`, and nothing normalises that sum.

    Units whose angle `a` is 0 count. The others hold a Fourier transform of the past, from which any delay can be read.
    The input sets each group's direction `d` between -1 and 1, so it can also play back what it has taken in. That is
    a mix of the two directions and not an angle between them, which would leave the gradient no way across.
    An episode's first input has weights of its own, since a linear sum could not tell it from those that follow.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.output_size, self.units = size, GROUPS * math.ceil(size / GROUPS)
        self.encode, self.write = nn.Linear(input_size, CODE), nn.Linear(CODE, 2 * self.units, bias=False)
        self.write_first = nn.Linear(CODE, self.units, bias=False)
        self.steer, self.gate = nn.Linear(CODE, GROUPS), nn.Linear(CODE, self.units)
        self.read, self.skip = nn.Linear(2 * self.units, size), nn.Linear(input_size, size)
        self.log_lifetime = nn.Parameter(torch.empty(self.units).uniform_(*map(math.log, LIFETIMES)))
        angle = math.pi * (torch.arange(self.units) / self.units - STILL).clamp(min=0) / (1 - STILL)
        self.register_buffer("cos", angle.cos())
        self.register_buffer("sin", angle.sin().view(-1, GROUPS))
        nn.init.zeros_(self.steer.weight)
        nn.init.constant_(self.steer.bias, FORWARDS)

    def initial_state(self) -> State:
        """The real and the imaginary parts, and whether the episode has yet to begin."""
        return torch.zeros_like(self.cos), torch.zeros_like(self.cos), self.cos.new_ones(1)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, state = self.scan(x[None], state)
        return y[0], state

    def scan(self, x: Tensor, state: State, start: Tensor | None = None) -> tuple[Tensor, State]:
        def step(now: State, state: State) -> tuple[State, State]:
            (cos, sin), (real, imaginary, is_first) = now[:2], self.reset(state, now[5]) if now[5:] else state
            parts = cos * real - sin * imaginary + now[2] + is_first * now[4], sin * real + cos * imaginary + now[3]
            return parts, (*parts, torch.zeros_like(is_first))

        code, kept = functional.layer_norm(self.encode(x), (CODE,)) / 2, self.log_lifetime.sigmoid()
        sin = kept * (self.sin * (STEERING * self.steer(code)).tanh()[..., None, :]).flatten(-2)
        written = *self.write(code).chunk(2, -1), self.write_first(code)
        inputs = (kept * self.cos).expand_as(sin), sin, *(part.to(sin.dtype) for part in written)
        parts, state = scan(step, inputs if start is None else (*inputs, start), state)
        gate = SCALE * (1 + self.gate(code))
        held = functional.rms_norm(torch.cat([part * gate for part in parts], -1), (2 * self.units,), eps=1.0)
        return functional.relu(self.read(held) + self.skip(x)), state
