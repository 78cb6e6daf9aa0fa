"""A trunk: an encoder, entities, dense layers, then memory and communication."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.nn.communication import NONLINEARITIES, Channel, Communication, Speech
from upswing.nn.entities import EntityEncoder, Rows
from upswing.nn.gtrxl import GatedTransformer
from upswing.nn.heads import dense
from upswing.nn.inputs import Inputs, StockEncoder, UserEncoder
from upswing.nn.lru import LRU
from upswing.nn.network import CommNet, Network
from upswing.nn.protocols import UserMemory
from upswing.nn.recurrent import GRU, LSTM, RNN, GatedCell, Memory, MinGRU, Packing, State

CELLS: dict[str, Callable[[int, int], Memory]] = {
    "auto": LRU,
    "lru": LRU,
    "lstm": LSTM,
    "gru": GRU,
    "mingru": MinGRU,
    "rnn": RNN,
}
EMBEDDING_STD = 0.2


class Steps(NamedTuple):
    """T steps of B envs with A agent slots each. Acting is the case T = 1."""

    obs: Tensor  # [T, B, A, width], as `ObservationLayout` lays it out.
    start: Tensor  # [T, B, A]: memory is reset before this step.
    legal: Tensor | None = None  # [T, B, A, logits]
    channel: Channel | None = None  # Only a team that talks needs it.
    pixels: Tensor | None = None  # [T, B, A, pixel_count], uint8 or float32, if there are images.
    packing: Packing | None = None  # Lets torch's own cells take the whole sequence in one call.
    entities: Rows | None = None  # Scaled. The policy takes them from `obs`.


class Features(NamedTuple):
    """What a trunk gives."""

    x: Tensor  # [T, B, A, size]
    state: State
    speech: Speech | None
    rows: Tensor | None = None  # [T * B * A, rows, size], for entities.


class Trunk(nn.Module):
    """It sees the first `feature_count` of the inputs' features."""

    def __init__(self, inputs: Inputs, feature_count: int, network: Network, comm: CommNet | None, agents: int) -> None:
        super().__init__()
        self.feature_count = feature_count
        self.encoder: UserEncoder | StockEncoder
        if network.encoder:
            normalize = network.normalize_observations and network.normalize_encoder
            self.encoder = UserEncoder(network.encoder, inputs, feature_count, normalize=normalize)
        else:
            self.encoder = StockEncoder(inputs, feature_count, network.image_form)
        self.entities, size = None, self.encoder.output_size
        if network.entities and inputs.layout.entities:
            self.entities = EntityEncoder(inputs.layout.entities.width, size, network.entities.size)
            size = self.entities.output_size
        self.dense = nn.Sequential()
        for width in network.hidden:
            self.dense.extend([dense(size, width, gain=math.sqrt(2)), NONLINEARITIES[network.activation]()])
            size = width
        if self.dense and inputs.one_hot_size and not network.encoder:
            # Few of these inputs are on at once, so weights scaled for all of them would leave the layer near silent.
            nn.init.normal_(self.dense[0].get_parameter("weight")[:, : inputs.one_hot_size], std=EMBEDDING_STD)
        self.comm = Communication(size, network.memory_size, comm, agents=agents) if comm else None
        self.bypass = size if comm and comm.bypass and not network.memory else 0
        size = self.comm.output_size if self.comm else size
        self.memory = _memory(network, size)
        self.output_size = self.memory.output_size if self.memory else size
        if self.comm and self.output_size != size:
            raise ConfigError(
                f"With CommNet the memory's output is the next message, so its output_size, {self.output_size}, "
                f"must equal memory_size, {size}."
            )
        self.output_size += self.bypass

    def initial_state(self) -> State:
        if self.memory is None:
            return ()
        return ((torch.zeros(self.output_size),) if self.comm else ()) + self.memory.initial_state()

    def forward(self, rows: Tensor, features: Tensor, steps: Steps, state: State, carry: bool) -> Features:
        pixels = None if steps.pixels is None else steps.pixels.flatten(0, 2)
        if self.feature_count < features.shape[1]:
            features = features[:, : self.feature_count]
        x, each = self.encoder(rows, pixels, features), None
        if self.entities:
            x, each = self.entities(steps.entities, x)
        return Features(*self._through_time(self.dense(x).unflatten(0, steps.start.shape), steps, state, carry), each)

    def _through_time(self, x: Tensor, steps: Steps, state: State, carry: bool) -> tuple[Tensor, State, Speech | None]:
        if self.comm:
            channel = steps.channel or Channel(torch.ones_like(steps.start))
            if self.memory:
                return self.comm.talk_through(self.memory, x, state, steps.start, channel)
            y, speech = self.comm.talk(x, channel)
            return torch.cat([x, y], -1) if self.bypass else y, state, speech
        if self.memory is None:
            return x, state, None
        sequence = x.flatten(1, 2), state, steps.start.flatten(1, 2)
        if steps.packing and isinstance(self.memory, GatedCell) and not carry:
            y, state = self.memory.packed(*sequence, steps.packing), ()
        else:
            y, state = self.memory.scan(*sequence) if carry else (self.memory.outputs(*sequence), ())
        return y.unflatten(1, steps.start.shape[1:]), state, None


def _memory(network: Network, input_size: int) -> Memory | None:
    if config := network.gtrxl:
        return GatedTransformer(input_size, network.memory_size, config)
    if isinstance(network.memory, str):
        return CELLS[network.memory](input_size, network.memory_size)
    if isinstance(network.memory, nn.Module):
        raise ConfigError(
            "Network.memory takes a factory, such as `lambda input_size: MyCell(input_size)`, not a module."
        )
    return UserMemory(network.memory(input_size), input_size) if callable(network.memory) else None
