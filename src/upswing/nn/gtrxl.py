"""The gated Transformer-XL of Parisotto et al. (2020), as a memory."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from upswing.nn.network import GTrXL
from upswing.nn.recurrent import Memory, State

RECENCY = 2.0
CHUNK = 64  # Longer sequences go through in pieces, so that attention's cost stays linear in T.


class GatedTransformer(Memory):
    """Its state is which of the last `window` steps belong to this episode, then each block's keys and values.

    Those are cached after their projections, so a step projects only itself.
    """

    def __init__(self, input_size: int, size: int, config: GTrXL) -> None:
        super().__init__()
        self.output_size, self.config = size, config
        self.embed = nn.Linear(input_size, size)
        self.blocks = nn.ModuleList(Block(size, config) for _ in range(config.layers))

    def initial_state(self) -> State:
        window, heads = self.config.window, self.config.heads
        cache = self.embed.bias.new_zeros(heads, window, self.output_size // heads)
        return cache.new_zeros(window), *(cache for _ in range(2 * len(self.blocks)))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        y, state = self.scan(x[None], state)
        return y[0], state

    def scan(self, x: Tensor, state: State, start: Tensor | None = None) -> tuple[Tensor, State]:
        start = x.new_zeros(x.shape[:2], dtype=torch.bool) if start is None else start
        outputs = []
        for piece, starts in zip(self.embed(x).split(CHUNK), start.split(CHUNK), strict=True):
            y, state = self._attend(piece.transpose(0, 1), state, starts.T)
            outputs.append(y.transpose(0, 1))
        return torch.cat(outputs), state

    def _attend(self, x: Tensor, state: State, start: Tensor) -> tuple[Tensor, State]:
        """`x [N, T, size]` and `start [N, T]`. Keys are the cached window followed by these T steps."""
        steps = x.shape[1]
        # Episodes are numbered from the one in the cache. An empty place in the cache is in episode -1.
        episode = start.long().cumsum(1)
        key_episode = torch.cat([state[0].long() - 1, episode], 1)
        barred = (episode[:, :, None] != key_episode[:, None])[:, None]

        caches = []
        for i, block in enumerate(self.blocks):
            x, keys, values = block(x, state[1 + 2 * i], state[2 + 2 * i], barred)
            caches += [keys[:, :, steps:], values[:, :, steps:]]
        return x, ((key_episode[:, steps:] == episode[:, -1:]).to(x.dtype), *caches)


class Block(nn.Module):
    """Attention, then a feed-forward layer. Each sees a normalised input and joins the stream through a gate."""

    def __init__(self, size: int, config: GTrXL) -> None:
        super().__init__()
        self.heads, self.qk_norm, head_size = config.heads, config.qk_norm, size // config.heads
        self.norm, self.project, self.merge = (
            nn.LayerNorm(size),
            nn.Linear(size, 3 * size),
            nn.Linear(size, size),
        )
        # Transformer-XL's key and bias for each distance are learnt directly. They are then as free as its
        # projected sinusoids, which would cost the window's work at every step. The first head starts by favouring
        # recent steps and the last with no preference, so neither must first be found among the whole window.
        self.distance_keys = nn.Parameter(torch.randn(self.heads, head_size, config.window + 1))
        slopes = torch.linspace(-RECENCY, 0, self.heads)[:, None, None]
        self.distance_bias = nn.Parameter(slopes * torch.arange(config.window + 1).log1p())
        self.content_bias = nn.Parameter(torch.zeros(self.heads, 1, head_size))
        self.feedforward = nn.Sequential(
            nn.LayerNorm(size),
            nn.Linear(size, config.feedforward),
            nn.ReLU(),
            nn.Linear(config.feedforward, size),
        )
        self.attention_gate, self.feedforward_gate = (
            Gate(size, config.gate_bias),
            Gate(size, config.gate_bias),
        )

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, barred: Tensor) -> State:
        """`x [N, T, size]` and caches `[N, heads, window, _]` to the output and the caches with T steps added."""
        query, key, value = self.project(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.qk_norm:
            query, key = (functional.rms_norm(each, each.shape[-1:], eps=1e-6) for each in (query, key))
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        scale = query.shape[-1] ** -0.5
        by_distance = (query * scale) @ self.distance_keys.flip(2) + self.distance_bias.flip(2)
        by_content = ((query + self.content_bias) * scale) @ keys.transpose(2, 3)
        scores = (by_content + _by_key(by_distance)).masked_fill(barred, -torch.inf)
        heard = self.merge((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))
        x = self.attention_gate(x, functional.relu(heard))
        return self.feedforward_gate(x, functional.relu(self.feedforward(x))), keys, values


def _by_key(scores: Tensor) -> Tensor:
    """`[..., T, window + 1]` to `[..., T, window + T]`: row t moves t places on, and the rest is out of its sight."""
    steps, width = scores.shape[-2:]
    if steps == 1:
        return scores
    padded = functional.pad(scores, (0, steps), value=-torch.inf)
    return padded.flatten(-2)[..., :-steps].unflatten(-1, (steps, width + steps - 1))


class Gate(nn.Module):
    """`(1 - z) x + z tanh(Wg y + Ug (r x))`, with `r = sigmoid(Wr y + Ur x)` and `z = sigmoid(Wz y + Uz x - bias)`."""

    def __init__(self, size: int, bias: float) -> None:
        super().__init__()
        self.from_output = nn.Linear(size, 3 * size, bias=False)
        self.from_stream = nn.Linear(size, 2 * size, bias=False)
        self.from_reset = nn.Linear(size, size, bias=False)
        self.bias = nn.Parameter(torch.full((size,), bias))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        reset_y, update_y, candidate_y = self.from_output(y).chunk(3, -1)
        reset_x, update_x = self.from_stream(x).chunk(2, -1)
        candidate = torch.tanh(candidate_y + self.from_reset(torch.sigmoid(reset_y + reset_x) * x))
        update = torch.sigmoid(update_y + update_x - self.bias)
        return torch.lerp(x.to(update.dtype), candidate.to(update.dtype), update)  # Autocast leaves lerp's types alone.
