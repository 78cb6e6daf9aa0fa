"""Classifiers of real against generated text: tokens `[T, N]` to logits `[N]`, whatever the padding.

Tokens and logits are on the CPU, wherever the weights are.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from upswing.nn.recurrent import GRU
from upswing.text.seqgan.corpus import after_start, lengths_of, resized
from upswing.text.seqgan.model import LanguageModel
from upswing.text.seqgan.options import SeqGAN

# Tokens scored at once: few enough for the features to stay in the processor's cache.
CHUNK_TOKENS = 4096


class CNNDiscriminator(nn.Module):
    """Filters of several widths, each one's maximum over time, and a highway layer (Yu et al. 2017).

    Filters see the end token on both sides of a sequence, so they can judge how it starts and stops.
    """

    def __init__(self, inputs: int, config: SeqGAN) -> None:
        super().__init__()
        embedding_size, size = config.discriminator_embedding_size, config.discriminator_size
        features = size * len(config.widths)
        self.widest = max(config.widths)
        self.embedding = _embedding(inputs, embedding_size)
        self.filters = nn.ModuleList(nn.Linear(width * embedding_size, size) for width in config.widths)
        self.highway = nn.Linear(features, 2 * features)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(features, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = lengths_of(tokens)
        steps = int(lengths.max()) + 1
        x = self.embedding(resized(after_start(tokens), steps + self.widest - 1).to(self.output.weight.device))
        windows = torch.cat([x[shift : shift + steps] for shift in range(self.widest)], dim=-1)
        responses = torch.cat([layer(windows[..., : layer.in_features]) for layer in self.filters], -1)
        inside = (torch.arange(steps)[:, None] <= lengths).to(x.device)
        features = (responses * inside[..., None]).amax(0).relu()
        transformed, gate = self.highway(features).chunk(2, dim=-1)
        features = torch.lerp(features, transformed.relu(), gate.sigmoid())
        return self.output(self.dropout(features)).squeeze(-1).cpu()


class GRUDiscriminator(nn.Module):
    """One GRU reads each sequence from its first token, and another from its last."""

    def __init__(self, inputs: int, config: SeqGAN) -> None:
        super().__init__()
        embedding_size, size = config.discriminator_embedding_size, config.discriminator_size
        self.embedding = _embedding(inputs, embedding_size)
        self.rightward, self.leftward = GRU(embedding_size, size), GRU(embedding_size, size)
        self.hidden = nn.Linear(2 * size, size)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(size, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        last = (lengths_of(tokens) - 1).clamp(min=0)
        tokens = tokens[: int(last.max()) + 1]
        mirrored = tokens.gather(0, (last - torch.arange(len(tokens))[:, None]).clamp(min=0))
        summaries = []
        for cell, reading in ((self.rightward, tokens), (self.leftward, mirrored)):
            state = tuple(part.expand(len(last), -1) for part in cell.initial_state())
            x = self.embedding(reading.to(self.output.weight.device))
            summaries.append(cell.scan(x, state)[0][last, torch.arange(len(last))])
        return self.output(self.dropout(self.hidden(torch.cat(summaries, dim=-1)).tanh())).squeeze(-1).cpu()


class DenseDiscriminator(nn.Module):
    """A copy of the generator's cells that adds up evidence token by token, so every prefix has its log-odds.

    A token's evidence is read from the states before and after it. It starts at zero, as a good generator deserves.
    """

    def __init__(self, generator: LanguageModel, config: SeqGAN) -> None:
        super().__init__()
        size, self.longest = generator.cell.output_size, generator.longest
        self.embedding, self.cell = copy.deepcopy(generator.embedding), copy.deepcopy(generator.cell)
        self.dropout = nn.Dropout(config.dropout)
        self.by_token = nn.Parameter(torch.zeros(generator.embedding.num_embeddings, size))
        self.shared = nn.Parameter(torch.zeros(size))

    def start_from(self, generator: LanguageModel) -> None:
        self.embedding.load_state_dict(generator.embedding.state_dict())
        self.cell.load_state_dict(generator.cell.state_dict())

    def forward(self, tokens: Tensor) -> Tensor:
        return self.evidence(resized(tokens, len(tokens) + 1)).sum(0)

    def counted(self, tokens: Tensor) -> Tensor:
        """Which of `[T, N]` count: each token, and the end unless it was forced."""
        time = torch.arange(len(tokens))[:, None]
        return (time <= lengths_of(tokens)) & (time < self.longest)

    def evidence(self, tokens: Tensor) -> Tensor:
        """What each of `[T, N]` adds to the log-odds of being real."""
        counted = self.counted(tokens)
        read = tokens[: int(counted.sum(0).max())].to(self.shared.device)
        state = tuple(part.expand(tokens.shape[1], -1) for part in self.cell.initial_state())
        hidden = self.dropout(self.cell.scan(self.embedding(after_start(read)), state)[0])
        evidence = (hidden[:-1] * functional.embedding(read, self.by_token)).sum(-1) + hidden[1:] @ self.shared
        return resized(evidence.cpu(), len(tokens)) * counted


def build_discriminator(generator: LanguageModel, config: SeqGAN) -> nn.Module:
    if config.discriminator == "generator":
        return DenseDiscriminator(generator, config)
    kind = CNNDiscriminator if config.discriminator == "cnn" else GRUDiscriminator
    return kind(generator.embedding.num_embeddings, config)


@torch.no_grad()
def log_odds(discriminator: nn.Module, tokens: Tensor) -> Tensor:
    """`[T, N] -> [N]`, without dropout. Sequences of like length go together, so little padding is read."""
    discriminator.eval()
    lengths, order = lengths_of(tokens).sort(descending=True, stable=True)
    logits, done = torch.empty(len(order)), 0
    while done < len(order):
        rows = order[done : done + max(1, CHUNK_TOKENS // (int(lengths[done]) + 1))]
        logits[rows] = discriminator(tokens[:, rows])
        done += len(rows)
    return logits


def discriminator_loss(discriminator: nn.Module, real: Tensor, fake: Tensor) -> tuple[Tensor, float]:
    """The cross-entropy and the accuracy on two batches `[T, N]`, with dropout."""
    discriminator.train()
    steps = max(len(real), len(fake))
    tokens = torch.cat([resized(real, steps), resized(fake, steps)], dim=1)
    is_real = torch.arange(tokens.shape[1]) < real.shape[1]
    if isinstance(discriminator, DenseDiscriminator):  # Every prefix is an example.
        logits, counted = discriminator.evidence(tokens).cumsum(0), discriminator.counted(tokens)
    else:
        logits, counted = discriminator(tokens)[None], torch.ones_like(is_real)[None]
    loss = functional.binary_cross_entropy_with_logits(logits[counted], is_real.expand_as(counted)[counted].float())
    return loss, float(((logits[-1] > 0) == is_real).float().mean())


def _embedding(inputs: int, size: int) -> nn.Embedding:
    # From torch's unit scale, a rare token's vector would still be mostly noise when training ends.
    return nn.Embedding.from_pretrained(0.1 * torch.randn(inputs, size), freeze=False)
