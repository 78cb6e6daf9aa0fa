"""SeqGAN's discriminator beside a pretrained model: it learns to tell real texts from the model's completions."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.engines.torch.optimizer import GuardedAdam
from upswing.text.discriminators import Convolutional, discriminator_loss, log_odds
from upswing.text.options import SeqGAN
from upswing.text.sequences import Sequences
from upswing.text.tuning.rewards import Scored

NETWORK = SeqGAN(discriminator_embedding_size=64, discriminator_size=64, widths=(1, 2, 3))
LR, UPDATES, BATCH_SIZE, REMEMBERED = 2e-3, 4, 64, 512


class Adversary:
    """It reads both kinds of text through the model's tokenizer, cut to `length`, so that only their words differ."""

    def __init__(self, real: Sequence[str], tokenizer: Any, embedding: Tensor, length: int) -> None:
        self._real, self._tokenizer, self._length = real, tokenizer, length
        self._written: deque[str] = deque(maxlen=REMEMBERED)
        self._network = Convolutional(len(embedding) + 1, NETWORK)
        # It sees a few thousand texts in all. The model's own embedding tells it which words are alike.
        rank = min(NETWORK.discriminator_embedding_size, *embedding.shape)
        directions = torch.pca_lowrank(embedding.detach().cpu().float(), q=rank)[0]
        self._network.embedding.weight.data[1:, :rank] = 0.3 * directions / directions.std()
        self._optimizer = GuardedAdam(self._network, lr=LR, max_grad_norm=NETWORK.max_grad_norm)

    def __call__(self, scored: Scored) -> Tensor:
        return log_odds(self._network, self._tokens(scored.texts)).double()

    def learn(self, texts: Sequence[str], rng: np.random.Generator) -> dict[str, float]:
        """A few updates on real texts, against these completions and those of the last few steps."""
        self._written.extend(texts)
        results = []
        for _ in range(UPDATES):
            real, fake = (
                [each[i] for i in rng.integers(len(each), size=BATCH_SIZE)] for each in (self._real, self._written)
            )
            loss, accuracy = discriminator_loss(self._network, self._tokens(real), self._tokens(fake))
            self._optimizer.step(loss)
            results.append((loss.item(), accuracy))
        return dict(zip(("discriminator_loss", "accuracy"), np.mean(results, axis=0).tolist(), strict=True))

    def state(self) -> dict[str, Any]:
        return {"network": self._network.state_dict(), "adam": self._optimizer.state(), "written": list(self._written)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._network.load_state_dict(state["network"])
        self._optimizer.load_state(state["adam"])
        self._written.extend(state["written"])

    def _tokens(self, texts: Sequence[str]) -> Tensor:
        """`[T, N]`. Ids move up by one, since 0 is the discriminator's end token."""
        tidy = [" ".join(text.split()) for text in texts]
        rows = self._tokenizer(tidy, add_special_tokens=False, verbose=False)["input_ids"]
        return Sequences.of([[token + 1 for token in row[: self._length]] or [0] for row in rows]).batch(
            np.arange(len(rows))
        )
