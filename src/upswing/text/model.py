"""The generator's network."""

import numpy as np
import torch
from torch import Tensor, nn

from upswing.config.text import SeqGAN
from upswing.nn.recurrent import GRU, LSTM
from upswing.text.corpus import Corpus
from upswing.text.output import output_log_prob, output_nll
from upswing.text.sequences import Sequences, after_start, lengths_of

State = tuple[Tensor, ...]
SCORED_AT_ONCE = 256


class LanguageModel(nn.Module):
    """A distribution over sequences of `shortest` to `longest` tokens.

    The end token is barred before `shortest` tokens, and follows for free after `longest`.
    """

    def __init__(self, corpus: Corpus, config: SeqGAN) -> None:
        super().__init__()
        vocabulary = corpus.vocabulary
        self.shortest, self.longest = corpus.length_range
        self.embedding = nn.Embedding(vocabulary.inputs, config.embedding_size)
        self.cell = (LSTM if config.cell == "lstm" else GRU)(config.embedding_size, config.size)
        self.output = nn.Linear(config.size, vocabulary.outputs)

        counts = 1 + np.bincount(corpus.train.ids, minlength=vocabulary.outputs)
        counts[0] += len(corpus.train)
        with torch.no_grad():
            # Starting at the tokens' frequencies, with quiet embeddings, saves the first epochs.
            self.output.bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))
            self.embedding.weight.mul_(0.1)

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
        values = output_log_prob(
            hidden / temperature, self.output.weight, self.output.bias / temperature, target, may_end
        )
        return values.new_zeros(tokens.shape).masked_scatter(chosen, values)

    def loss(self, tokens: Tensor) -> Tensor:
        """`-log_probs(tokens).sum()`, faster where its gradient is wanted."""
        hidden, target, may_end = self._contexts(tokens, self.chosen(tokens))
        return output_nll(hidden, self.output.weight, self.output.bias, target, may_end)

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
        hidden, _ = self.cell.scan(self.embedding(inputs), self.initial_state(tokens.shape[1]))
        return hidden[time, row], tokens[time, row], time >= self.shortest
