"""Writing sequences: from nothing, from a prefix, or from many prefixes of different lengths at once.

Tokens are on the CPU, and states on the model's device.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from upswing.text.head import GREEDY_BELOW, Head, draw
from upswing.text.seqgan.corpus import END, after_start, lengths_of
from upswing.text.seqgan.model import LanguageModel, State

# Sequences written at once. It bounds the memory, whatever number is asked for.
CHUNK_ROWS = 2048


def sample(model: LanguageModel, count: int, rng: np.random.Generator) -> Tensor:
    """`count` sequences from the model's own distribution, as `[T, count]`."""
    tokens = torch.cat(list(sample_chunks(model, count, rng)), dim=1)
    return tokens[: int(lengths_of(tokens).max()) + 1]


def sample_chunks(
    model: LanguageModel,
    count: int,
    rng: np.random.Generator,
    *,
    prefix: Sequence[int] = (),
    temperature: float = 1.0,
    top_k: int | None = None,
) -> Iterator[Tensor]:
    """`count` sequences that begin with `prefix`, in batches `[model.longest, N]`."""
    start = torch.tensor([*prefix, *[END] * (model.longest - len(prefix))])[:, None]
    states = prefix_states(model, start[: len(prefix)])
    for done in range(0, count, CHUNK_ROWS):
        rows = min(CHUNK_ROWS, count - done)
        state = tuple(part[-1].expand(rows, -1) for part in states)
        kept = torch.full((rows,), len(prefix))
        yield complete(model, start.expand(-1, rows), kept, state, rng, temperature=temperature, top_k=top_k)


@torch.no_grad()
def prefix_states(model: LanguageModel, tokens: Tensor) -> State:
    """For tokens `[T, N]`, the state `[T + 1, N, H]` from which `complete` goes on after 0 to T of them."""
    states = [model.initial_state(tokens.shape[1])]
    for x in model.embed(after_start(tokens)[:-1]):
        states.append(model.cell(x, states[-1])[1])
    return tuple(torch.stack(parts) for parts in zip(*states, strict=True))


@torch.no_grad()
def complete(
    model: LanguageModel,
    tokens: Tensor,
    kept: Tensor,
    state: State,
    rng: np.random.Generator,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
) -> Tensor:
    """Keep the first `kept [N]` of `tokens [model.longest, N]`, and write the rest anew.

    `state` is from `prefix_states`. A sequence leaves the batch when it ends, and costs nothing from then on.
    """
    if temperature < GREEDY_BELOW:
        temperature, top_k = 1.0, 1
    written = after_start(tokens.where(torch.arange(model.longest)[:, None] < kept, END))
    row, time, live = torch.arange(len(kept)), kept, kept < model.longest
    while live.any():
        if not live.all():
            row, time, state = row[live], time[live], tuple(part[live] for part in state)
        hidden, state = model.cell(model.embed(written[time, row]), state)
        token = _next_tokens(model, hidden, time >= model.shortest, rng, temperature, top_k)
        time = time + 1
        written[time, row] = token
        live = (token != END) & (time < model.longest)
    return written[1:]


def _next_tokens(
    model: LanguageModel,
    hidden: Tensor,
    may_end: Tensor,
    rng: np.random.Generator,
    temperature: float,
    top_k: int | None,
) -> Tensor:
    uniform, may_end, chunks = rng.random(len(hidden)), may_end.to(hidden.device), []
    for rows, logits in Head(model.output).chunks(hidden):
        if top_k is None or top_k >= logits.shape[1]:
            chunks.append(draw(logits, uniform[rows], temperature, may_end[rows]))
            continue
        logits[~may_end[rows], END] = -math.inf
        best, ids = logits.topk(top_k)
        chunks.append(ids.gather(1, draw(best, uniform[rows], temperature)[:, None])[:, 0])
    return torch.cat(chunks).cpu()
