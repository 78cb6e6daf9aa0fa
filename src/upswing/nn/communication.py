"""CommNet (Sukhbaatar et al. 2016): agents exchange messages several times within one env step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError, ShapeError
from upswing.base.tensors import require_shape
from upswing.compiler.torch_frontend.scan import scan
from upswing.nn import heads
from upswing.nn.network import CommNet
from upswing.nn.recurrent import Memory, State

SHARPNESS = 1.5
LARGEST_KEY = 1e15  # Its square is finite, so a cell that diverges overflows first, and is the one that is named.
NONLINEARITIES = {"tanh": nn.Tanh, "relu": nn.ReLU, "none": nn.Identity}


class Channel(NamedTuple):
    """Who can be heard, and what decides the symbols. Any leading axes come before those shown."""

    present: Tensor  # [A]: absent agents send nothing.
    neighbours: Tensor | None = None  # [A, A]: whether the agent of a row hears the agent of a column.
    symbols: Tensor | None = None  # [A, hops]: what was said when acting, or -1 to choose now.
    noise: Tensor | None = None  # [A, hops], uniform: draws the symbols. Without it the likeliest is said.


class Speech(NamedTuple):
    """The symbols said `[..., A, hops]`, with their log-probability and entropy `[..., A]` summed over hops."""

    symbols: Tensor
    log_prob: Tensor
    entropy: Tensor


class Communication(nn.Module):
    """Each hop is `h = f([h, c, h0])`, where `c` is what the agent hears of the others and `h0` is its input.

    `agents` is needed only for weights per agent. Set `muted` to make every agent hear zeros.
    """

    def __init__(
        self,
        input_size: int,
        size: int | None = None,
        config: CommNet | None = None,
        *,
        agents: int | None = None,
    ) -> None:
        super().__init__()
        size, config = size or input_size, config or CommNet()
        self.input_size, self.output_size, self.config, self.muted = input_size, size, config, False
        if agents is None and (config.fully_connected or not config.share_agents):
            raise ConfigError("Weights per agent need the number of agents: Communication(..., agents=N).")
        self.agents = agents if config.fully_connected or not config.share_agents else None
        self.entry = _layers([] if input_size == size else [input_size], size, config, self.agents)
        self.hops = nn.ModuleList(
            Hop(size, config, self.agents) for _ in range(1 if config.share_hops else config.hops)
        )

    def forward(self, x: Tensor, present: Tensor | None = None, neighbours: Tensor | None = None) -> Tensor:
        """`x [..., A, input_size]` to `[..., A, size]`, with masks as in `Channel`."""
        if x.ndim < 2 or self.agents not in (None, x.shape[-2]) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"x has shape {list(x.shape)}, but must be [..., {self.agents or 'agents'}, {self.input_size}]."
            )
        require_shape(x.shape[:-1], "one flag for each agent", present=present)
        if neighbours is not None and neighbours.ndim != 2:
            require_shape((*x.shape[:-1], x.shape[-2]), "one flag for each pair", neighbours=neighbours)
        present = x.new_ones(x.shape[:-1], dtype=torch.bool) if present is None else present != 0
        return self.talk(x.where(present[..., None], 0), Channel(present, neighbours))[0]

    def talk(self, x: Tensor, channel: Channel) -> tuple[Tensor, Speech | None]:
        """`forward`, also giving the symbols said, if there are symbols."""
        hidden = own = self.entry(x)
        said = []
        for hop in range(self.config.hops):
            hidden, speech = self._hop(hop, hidden, own, channel)
            said.append(speech)
        return hidden, _summed(said)

    def talk_through(
        self, memory: Memory, x: Tensor, state: State, start: Tensor, channel: Channel
    ) -> tuple[Tensor, State, Speech | None]:
        """`talk` over `x [T, B, A, _]`, where every hop also steps `memory`, whose output is what is sent on.

        `state` is the last output and then the memory's own, with rows `[B * A]`. The first hop speaks from that
        output plus the input, so a single hop carries both what an agent remembers and what it sees.
        """
        given = {name: part for name, part in channel._asdict().items() if part is not None}

        def step(now: State, state: State) -> tuple[State, State]:
            own, starts, heard = now[0], now[1].flatten(), Channel(**dict(zip(given, now[2:], strict=True)))
            inner = memory.reset(state[1:], starts)
            hidden, said = own + state[0].masked_fill(starts[:, None], 0).reshape(own.shape), []
            for hop in range(self.config.hops):
                mixed, speech = self._hop(hop, hidden.reshape(own.shape), own, heard)
                hidden, inner = memory(mixed.flatten(0, 1), inner)
                said.append(speech)
            return (hidden.reshape(own.shape), *(_summed(said) or ())), (hidden, *inner)

        (outputs, *spoken), state = scan(step, (self.entry(x), start, *given.values()), state)
        return outputs, state, Speech(*spoken) if spoken else None

    def _hop(self, number: int, hidden: Tensor, own: Tensor, channel: Channel) -> tuple[Tensor, Speech | None]:
        hop = self.hops[number % len(self.hops)]
        assert isinstance(hop, Hop)
        message, speech = hop.encoder(hidden), None
        if self.config.symbols:
            speech = _speak(message, channel, number)
            message = nn.functional.one_hot(speech.symbols.long(), self.config.symbols).to(hidden.dtype)
        heard = _hear(message, channel, hop.links, hop.scores(hidden))
        heard = hop.decoder(torch.zeros_like(heard) if self.muted else heard)
        return hop.update(torch.cat([hidden, heard, own] if self.config.skip else [hidden, heard], -1)), speech


class Hop(nn.Module):
    """The weights of one round of messages."""

    def __init__(self, size: int, config: CommNet, agents: int | None) -> None:
        super().__init__()
        message = config.symbols or size
        encodes, decodes = config.symbols or config.encoder == "linear", config.decoder != "identity"
        self.encoder = _dense(size, message, agents) if encodes else nn.Identity()
        self.decoder = nn.Sequential(_dense(message, size, agents)) if decodes else nn.Sequential()
        if config.decoder == "nonlinear":
            self.decoder.append(nn.Tanh() if config.nonlinearity == "none" else NONLINEARITIES[config.nonlinearity]())
        first = size + (size if decodes else message) + (size if config.skip else 0)
        self.update = _layers([first] + [size] * (config.layers - 1), size, config, agents)
        self.key = _dense(size, size, agents) if config.attention else None
        self.links = None
        if config.fully_connected and agents:
            self.links = nn.Parameter(torch.randn(agents, agents, size, size) / math.sqrt(size))

    def scores(self, hidden: Tensor) -> Tensor | None:
        """`[..., A, A]`: how much each agent wants to hear each other, as in TarMAC (Das et al. 2019).

        An agent's query is its own key, normalised. So it begins by hearing those whose situation is like its own,
        where separate queries would begin with noise, and in a large team would stay there.
        """
        if self.key is None:
            return None
        key = nn.functional.layer_norm(self.key(hidden).clamp(-LARGEST_KEY, LARGEST_KEY), hidden.shape[-1:])
        return key @ key.transpose(-1, -2) * (SHARPNESS / math.sqrt(key.shape[-1]))


class AgentLinear(nn.Module):
    """A dense layer with its own weights for each agent: `[..., A, input_size]` to `[..., A, output_size]`."""

    def __init__(self, input_size: int, output_size: int, agents: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(agents, output_size, input_size) / math.sqrt(input_size))
        self.bias = nn.Parameter(torch.zeros(agents, output_size))

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("...ai,aoi->...ao", x, self.weight) + self.bias


def in_hearing(config: CommNet, neighbours: Tensor | None, position: Tensor | None) -> Tensor | None:
    """`[..., A, A]`: those of the `neighbours` whose `position [..., A, 3]` is within range. None means everyone."""
    if config.range is None or position is None:
        return neighbours
    within = (position[..., None, :] - position[..., None, :, :]).norm(dim=-1) <= config.range
    return within if neighbours is None else neighbours & within


def _dense(input_size: int, output_size: int, agents: int | None) -> nn.Module:
    return AgentLinear(input_size, output_size, agents) if agents else heads.dense(input_size, output_size, gain=1.0)


def _layers(input_sizes: list[int], size: int, config: CommNet, agents: int | None) -> nn.Sequential:
    pairs = ((_dense(width, size, agents), NONLINEARITIES[config.nonlinearity]()) for width in input_sizes)
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def _hear(message: Tensor, channel: Channel, links: Tensor | None, scores: Tensor | None) -> Tensor:
    """The mean over the other agents that each one hears, weighed by any `scores`, and zero if there are none."""
    present = channel.present[..., None]
    message = message.where(present, 0)
    if channel.neighbours is None and links is None and scores is None:
        # Everyone's sum, less one's own, costs O(A).
        others = present.sum(-2, keepdim=True) - present.long()
        return (message.sum(-2, keepdim=True) - message) / others.clamp(min=1)
    own = torch.eye(present.shape[-2], dtype=torch.bool, device=present.device)
    hears = present.transpose(-1, -2) & ~own
    hears = hears if channel.neighbours is None else hears & (channel.neighbours != 0)
    if scores is not None:  # An agent's own place in the softmax stands for hearing no one.
        return scores.masked_fill(~hears, -torch.inf).masked_fill(own, 0).softmax(-1).masked_fill(own, 0) @ message
    share = hears.to(message.dtype) / hears.sum(-1, keepdim=True).clamp(min=1)
    if links is None:
        return share @ message
    return (share[..., None] * torch.einsum("...si,srio->...rso", message, links)).sum(-2)


def _speak(logits: Tensor, channel: Channel, hop: int) -> Speech:
    symbol = heads.choose(logits, None if channel.noise is None else channel.noise[..., hop]).to(logits.dtype)
    if channel.symbols is not None:
        symbol = symbol.where(channel.symbols[..., hop] < 0, channel.symbols[..., hop])
    return Speech(symbol, *heads.score(logits, symbol))


def _summed(hops: list[Speech | None]) -> Speech | None:
    if hops[0] is None:
        return None
    symbols, log_prob, entropy = (torch.stack(parts, -1) for parts in zip(*filter(None, hops), strict=True))
    return Speech(symbols, log_prob.sum(-1), entropy.sum(-1))


def mute(policy: nn.Module) -> None:
    """From here on, its agents hear nothing."""
    for module in policy.modules():
        if isinstance(module, Communication):
            module.muted = True
