"""The generator's network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.nn.recurrent import GRU, LSTM, Memory, State
from upswing.text.head import Head
from upswing.text.seqgan.corpus import Corpus, Sequences, after_start, lengths_of
from upswing.text.seqgan.options import SeqGAN

SCORED_AT_ONCE = 256


class StackedCells(Memory):
    """Cells on top of one another, with dropout between them. The state is theirs, one after another."""

    def __init__(self, cells: list[Memory], dropout: float) -> None:
        super().__init__()
        self.cells, self.dropout, self.output_size = nn.ModuleList(cells), nn.Dropout(dropout), cells[-1].output_size

    def initial_state(self) -> State:
        return tuple(part for cell in self.cells for part in cell.initial_state())  # type: ignore[operator]

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self._through(x, state, lambda cell: cell)

    def scan(self, x: Tensor, state: State, start: Tensor | None = None) -> tuple[Tensor, State]:
        return self._through(x, state, lambda cell: partial(cell.scan, start=start))

    def _through(self, x: Tensor, state: State, method: Callable[[Any], Any]) -> tuple[Tensor, State]:
        parts, after = len(state) // len(self.cells), []
        for layer, cell in enumerate(self.cells):
            x, own = method(cell)(self.dropout(x) if layer else x, state[layer * parts : (layer + 1) * parts])
            after.extend(own)
        return x, tuple(after)


class LanguageModel(nn.Module):
    """A distribution over sequences of `shortest` to `longest` tokens.

    The end token is barred before `shortest` tokens, and follows for free after `longest`. It takes tokens,
    and gives their log-probabilities, on the CPU, wherever its weights are. It is made with its dropout off.
    """

    def __init__(self, corpus: Corpus, config: SeqGAN) -> None:
        super().__init__()
        vocabulary = corpus.vocabulary
        self.shortest, self.longest = corpus.length_range
        self.embedding = nn.Embedding(vocabulary.inputs, config.embedding_size)
        size, layers, dropout = config.size or config.embedding_size, config.layers or 1, config.generator_dropout or 0
        self.shape = {"cell": config.cell, "embedding_size": config.embedding_size, "size": size, "layers": layers}
        kind = LSTM if config.cell == "lstm" else GRU
        cells: list[Memory] = [kind(config.embedding_size, size), *(kind(size, size) for _ in range(layers - 1))]
        self.cell = cells[0] if layers == 1 else StackedCells(cells, dropout)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(size, vocabulary.outputs)

        counts = 1 + np.bincount(corpus.train.ids, minlength=vocabulary.outputs)
        counts[0] += len(corpus.train)
        with torch.no_grad():
            # Starting at the tokens' frequencies, with quiet embeddings, saves the first epochs. Through several
            # cells, a quiet input would not be heard.
            self.output.bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))
            if layers == 1:
                self.embedding.weight.mul_(0.1)
        self.eval()

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens.to(self.embedding.weight.device))

    def initial_state(self, rows: int) -> State:
        return tuple(part.expand(rows, -1) for part in self.cell.initial_state())

    def chosen(self, tokens: Tensor) -> Tensor:
        """Which of `[T, N]` the model chooses: not padding, a forced end, or a token that it cannot write."""
        time = torch.arange(len(tokens))[:, None]
        return (time <= lengths_of(tokens)) & (time < self.longest) & (tokens < self.output.out_features)

    def log_probs(self, tokens: Tensor, *, temperature: float = 1.0) -> Tensor:
        """The log-probability of each token of `[T, N]`, and 0 where it is not chosen."""
        chosen = self.chosen(tokens)
        hidden, target, may_end = self._contexts(tokens, chosen)
        values = Head(self.output).log_prob(hidden, target, temperature, may_end).cpu()
        return values.new_zeros(tokens.shape).masked_scatter(chosen, values)

    def loss(self, tokens: Tensor) -> Tensor:
        """`-log_probs(tokens).sum()`, faster where its gradient is wanted."""
        hidden, target, may_end = self._contexts(tokens, self.chosen(tokens))
        return Head(self.output).nll(hidden, target, may_end).cpu()

    @torch.no_grad()
    def nll(self, sequences: Sequences, *, temperature: float = 1.0) -> float:
        """The mean negative log-likelihood of a chosen token, in nats."""
        order, total, count = sequences.lengths.argsort(kind="stable"), 0.0, 0
        for start in range(0, len(order), SCORED_AT_ONCE):
            tokens = sequences.batch(order[start : start + SCORED_AT_ONCE])
            total -= float(self.log_probs(tokens, temperature=temperature).sum())
            count += int(self.chosen(tokens).sum())
        return total / count if count else float("nan")

    def _contexts(self, tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each chosen token: the cell's output before it, its id, and whether the end was allowed."""
        time, row = chosen.nonzero(as_tuple=True)
        inputs = after_start(tokens)[: min(int(lengths_of(tokens).max()) + 1, len(tokens))]
        hidden, _ = self.cell.scan(self.embed(inputs), self.initial_state(tokens.shape[1]))
        target, may_end = (each.to(hidden.device) for each in (tokens[time, row], time >= self.shortest))
        return self.dropout(hidden[time, row]), target, may_end
