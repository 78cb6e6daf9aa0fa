"""The policy: one or two trunks, each an encoder, dense layers, memory and communication, and the two heads."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.config.network import CommNet, Network
from upswing.nn.communication import NONLINEARITIES, Channel, Communication, Speech
from upswing.nn.gtrxl import GatedTransformer
from upswing.nn.heads import ActionHead, dense
from upswing.nn.inputs import Inputs, StockEncoder, UserEncoder
from upswing.nn.protocols import UserMemory
from upswing.nn.recurrent import GRU, LSTM, RNN, Memory, State
from upswing.spaces.actions import ActionLayout
from upswing.spaces.interface import Interface
from upswing.spaces.observations import ObservationLayout

CELLS = {"lstm": LSTM, "gru": GRU, "rnn": RNN}
EMBEDDING_STD = 0.2


class Steps(NamedTuple):
    """T steps of B envs with A agent slots each. Acting is the case T = 1."""

    obs: Tensor  # [T, B, A, width], as `ObservationLayout` lays it out.
    start: Tensor  # [T, B, A]: memory is reset before this step.
    legal: Tensor | None = None  # [T, B, A, logits]
    channel: Channel | None = None  # Only a team that talks needs it.


class Outputs(NamedTuple):
    """What was not asked for is None."""

    action: Tensor | None  # [T, B, A, logits + means], for `ActionHead.choose` and `.score`.
    value: Tensor | None  # [T, B, A], in units of `return_scale`.
    state: State
    speech: Speech | None


class Policy(nn.Module):
    """An ordinary module, whichever engine runs it. Its state is a flat tuple of tensors with rows `[B * A]`."""

    return_scale: Tensor

    def __init__(self, interface: Interface, network: Network) -> None:
        super().__init__()
        if network.comm and not interface.is_team:
            raise ConfigError(
                "CommNet needs a team, but this env has a single agent. Use a PettingZoo env, or drop it."
            )
        self.interface, self.network = interface, network
        actions = ActionLayout(interface.action_spaces)
        previous = actions if network.previous_action else None
        observations = ObservationLayout(interface.observation_spaces, previous, network.previous_reward)
        self.inputs = Inputs(observations, normalize=network.normalize_observations)
        self.actor = Trunk(self.inputs, network, network.comm, interface.slots)
        # Symbols are learnt from the policy gradient, which a critic of its own does not have.
        vectors = network.comm and dataclasses.replace(network.comm, symbols=0)
        self.critic = None if network.shared else Trunk(self.inputs, network, vectors, interface.slots)
        self.action_head = ActionHead(self.actor.output_size, actions)
        self.value_head = dense(self.actor.output_size, 1, gain=1.0)
        self.register_buffer("return_scale", torch.ones(()))
        self.size = sum(weight.numel() for weight in self.parameters())
        # In training mode, dropout and batch norm would make acting and learning disagree.
        self.float().eval()

    def initial_state(self, rows: int) -> State:
        parts = self.actor.initial_state() + (self.critic.initial_state() if self.critic else ())
        parts = tuple(part.float() if part.is_floating_point() else part for part in parts)
        return tuple(part.detach().expand(rows, *part.shape).clone() for part in parts)

    def forward(
        self, steps: Steps, state: State, *, act: bool = True, value: bool = True, carry: bool = True
    ) -> Outputs:
        """Run a sequence from `state`. `act`, `value` and `carry` ask for the three results."""
        # A slot that counts nowhere may hold NaN, which would reach the gradient as 0 * NaN.
        rows = steps.obs.flatten(0, 2).nan_to_num(0.0, 0.0, 0.0)
        features = self.inputs(rows)
        if self.critic is None:
            for_action, state, speech = self.actor(rows, features, steps, state, carry)
            for_value = for_action
        else:
            carry, half = carry and bool(state), len(state) // 2
            first, second, speech = state[:half], state[half:], None
            if act or carry:
                for_action, first, speech = self.actor(rows, features, steps, first, carry)
            if value or carry:
                for_value, second, _ = self.critic(rows, features, steps, second, carry)
            state = first + second
        return Outputs(
            self.action_head(for_action, steps.legal) if act else None,
            self.value_head(for_value)[..., 0] if value else None,
            state if carry else (),
            speech,
        )


class Trunk(nn.Module):
    def __init__(self, inputs: Inputs, network: Network, comm: CommNet | None, agents: int) -> None:
        super().__init__()
        self.encoder = UserEncoder(network.encoder, inputs) if network.encoder else StockEncoder(inputs)
        self.dense, size = nn.Sequential(), self.encoder.output_size
        for width in network.hidden:
            self.dense.extend([dense(size, width, gain=math.sqrt(2)), NONLINEARITIES[network.activation]()])
            size = width
        if self.dense and inputs.one_hot_size and not network.encoder:
            # Few of these inputs are on at once, so weights scaled for all of them would leave the layer near silent.
            nn.init.normal_(self.dense[0].get_parameter("weight")[:, : inputs.one_hot_size], std=EMBEDDING_STD)
        self.comm = Communication(size, network.memory_size, comm, agents=agents) if comm else None
        size = self.comm.output_size if self.comm else size
        self.memory = _memory(network, size)
        self.output_size = self.memory.output_size if self.memory else size
        if self.comm and self.output_size != size:
            raise ConfigError(
                f"With CommNet the memory's output is the next message, so its output_size, {self.output_size}, "
                f"must equal memory_size, {size}."
            )

    def initial_state(self) -> State:
        if self.memory is None:
            return ()
        return ((torch.zeros(self.output_size),) if self.comm else ()) + self.memory.initial_state()

    def forward(
        self, rows: Tensor, features: Tensor, steps: Steps, state: State, carry: bool
    ) -> tuple[Tensor, State, Speech | None]:
        x = self.dense(self.encoder(rows, features)).unflatten(0, steps.start.shape)
        if self.comm:
            channel = steps.channel or Channel(torch.ones_like(steps.start))
            if self.memory:
                return self.comm.talk_through(self.memory, x, state, steps.start, channel)
            y, speech = self.comm.talk(x, channel)
            return y, state, speech
        if self.memory is None:
            return x, state, None
        sequence = x.flatten(1, 2), state, steps.start.flatten(1, 2)
        y, state = self.memory.scan(*sequence) if carry else (self.memory.outputs(*sequence), ())
        return y.unflatten(1, steps.start.shape[1:]), state, None


def _memory(network: Network, input_size: int) -> Memory | None:
    if config := network.gtrxl:
        return GatedTransformer(input_size, network.memory_size, config)
    if isinstance(network.memory, str):
        return CELLS[network.memory](input_size, network.memory_size)  # type: ignore[abstract]
    if isinstance(network.memory, nn.Module):
        raise ConfigError(
            "Network.memory takes a factory, such as `lambda input_size: MyCell(input_size)`, not a module."
        )
    return UserMemory(network.memory(input_size), input_size) if callable(network.memory) else None
