"""Networks as rewards: a Hugging Face sequence classifier, and SeqGAN's discriminator, which learns as it goes."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError
from upswing.engines.torch.optimizer import GuardedAdam
from upswing.lm.chat import ChatError
from upswing.lm.codec import Codec
from upswing.lm.loading import NO_LIMIT, Pretrained, context_length
from upswing.text.calling import as_rewards
from upswing.text.seqgan.corpus import Sequences
from upswing.text.seqgan.discriminators import CNNDiscriminator, discriminator_loss, log_odds
from upswing.text.seqgan.options import SeqGAN
from upswing.text.tuning.episodes import Episodes
from upswing.text.tuning.rewards import Classifier
from upswing.text.tuning.rows import as_messages
from upswing.text.tuning.source import Conventions

CLASSIFIED_AT_ONCE = 32
DISCRIMINATOR = SeqGAN(
    discriminator_embedding_size=64,
    discriminator_size=64,
    widths=(1, 2, 3),
    discriminator_lr=2e-3,
    discriminator_steps=4,
    batch_size=64,
)
REMEMBERED = 512  # The completions that the discriminator learns from: those of the last few steps.

Inputs = Mapping[str, list[int]]


class ClassifierScorer:
    """Scores each completion as the classifier would alone. `chat` says that plain prompts are a user's messages."""

    def __init__(self, reward: Classifier, device: torch.device, *, chat: bool, conventions: Conventions) -> None:
        source = Pretrained(reward.model, own_pickles=conventions.own_pickles)
        self._name, self._with_prompt = source.name, reward.with_prompt
        # What is too long to read loses the start of its prompt.
        self._tokenizer = source.tokenizer(truncation_side="left")
        self._model = source.network("AutoModelForSequenceClassification", torch.float32, role="classifier").to(device)
        config = self._model.config
        self._index = _label_index(source.name, reward.label, config.id2label)
        self._limit = _context(self._model, self._tokenizer)
        # A causal classifier takes no batch unless it knows its padding.
        self._at_once = 1 if config.get_text_config().pad_token_id is None else CLASSIFIED_AT_ONCE
        self._template = None if conventions.are_first else Codec(self._tokenizer).template
        # With one output it is a reward model, which has only ever read conversations.
        self._plain_is_chat = chat and config.num_labels == 1

    @torch.no_grad()
    def __call__(self, batch: Episodes) -> Tensor:
        rows, inputs, shares = [], [], []
        for row, (prompt, text) in enumerate(zip(batch.last_prompts(), batch.texts, strict=True)):
            for part in self._parts(text):
                rows.append(row)
                inputs.append(self._inputs(prompt if self._with_prompt else None, part))
                shares.append(len(part) / len(text) if text else 1.0)
        scores = self._logits(inputs)
        if scores.shape[1] > 1:
            are_independent = self._model.config.problem_type == "multi_label_classification"
            scores = scores.sigmoid() if are_independent else scores.softmax(-1)
        weighted = scores[:, self._index] * scores.new_tensor(shares)
        means = scores.new_zeros(len(batch.texts)).index_add_(0, torch.tensor(rows, device="cpu"), weighted)
        return as_rewards(means, batch.names())

    def _parts(self, text: str) -> list[str]:
        """A completion in parts that fit the classifier's context. What went unread could hold anything."""
        if len(text) < 2 or len(self._tokenizer(text, verbose=False)["input_ids"]) <= self._limit:
            return [text]
        middle = len(text) // 2
        cut = text.rfind(" ", middle // 2 + 1, middle + 1)
        cut = middle if cut < 0 else cut
        return self._parts(text[:cut]) + self._parts(text[cut:])

    def _inputs(self, prompt: Any, completion: str) -> Inputs:
        options: dict[str, Any] = {"truncation": True, "max_length": self._limit, "return_attention_mask": True}
        if prompt is None:
            text = completion
        elif self._template and (self._plain_is_chat or not isinstance(prompt, str)):
            text, options["add_special_tokens"] = self._conversation(prompt, completion), False
        elif isinstance(prompt, str):
            text = prompt + completion
        else:
            text = "".join(f"{message['content']}\n" for message in prompt) + completion
        inputs = self._tokenizer(text, **options)
        return inputs if inputs["input_ids"] else self._tokenizer(self._tokenizer.eos_token or ".", **options)

    def _conversation(self, prompt: Any, completion: str) -> str:
        assert self._template is not None
        messages = as_messages(prompt)
        begun = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        try:
            return self._template.render_finished([*messages, {"role": "assistant", "content": begun + completion}])
        except ChatError as error:
            raise ConfigError(f"The chat template of {self._name} does not take {prompt!r:.200}: {error}") from None

    def _logits(self, inputs: Sequence[Inputs]) -> Tensor:
        """`[N, labels]`. Only texts of one length share a batch: each model has its own idea of where padding goes."""
        alike, logits = defaultdict(list), dict[int, Tensor]()
        for row, each in enumerate(inputs):
            # BART also wants as many end tokens in every row.
            alike[len(each["input_ids"]), each["input_ids"].count(self._tokenizer.eos_token_id)].append(row)
        for group in alike.values():
            for rows in (group[start : start + self._at_once] for start in range(0, len(group), self._at_once)):
                batch = {name: [inputs[row][name] for row in rows] for name in inputs[rows[0]]}
                tensors = {name: torch.tensor(ids, device=self._model.device) for name, ids in batch.items()}
                logits.update(zip(rows, self._model(**tensors).logits.cpu(), strict=True))
        return torch.stack([logits[row] for row in range(len(inputs))])


class DiscriminatorScorer:
    """It reads both kinds of text through the model's tokenizer, cut to `length`, so that only their words differ."""

    def __init__(self, real: Sequence[str], tokenizer: Any, embedding: Tensor, length: int) -> None:
        self._real, self._tokenizer, self._length = real, tokenizer, length
        self._written: deque[str] = deque(maxlen=REMEMBERED)
        self._network = CNNDiscriminator(len(embedding) + 1, DISCRIMINATOR)
        # It sees a few thousand texts in all. The model's own embedding tells it which words are alike.
        rank = min(DISCRIMINATOR.discriminator_embedding_size, *embedding.shape)
        directions = torch.pca_lowrank(embedding.detach().cpu().float(), q=rank)[0]
        self._network.embedding.weight.data[1:, :rank] = 0.3 * directions / directions.std()
        self._optimizer = GuardedAdam(
            self._network, lr=DISCRIMINATOR.discriminator_lr, max_grad_norm=DISCRIMINATOR.max_grad_norm
        )

    def __call__(self, batch: Episodes) -> Tensor:
        return log_odds(self._network, self._tokens(batch.texts)).double()

    def learn(self, texts: Sequence[str], rng: np.random.Generator) -> dict[str, float]:
        """A few updates on real texts, against these completions and those of the last few steps."""
        self._written.extend(texts)
        results = []
        for _ in range(DISCRIMINATOR.discriminator_steps):
            real, fake = (
                [each[i] for i in rng.integers(len(each), size=DISCRIMINATOR.batch_size)]
                for each in (self._real, self._written)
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
        sequences = Sequences.of([[token + 1 for token in row[: self._length]] or [0] for row in rows])
        return sequences.batch(np.arange(len(rows)))


def _context(model: Any, tokenizer: Any) -> int:
    """The most tokens that `model` reads. RoBERTa and its kin count their positions from after the padding's."""
    limit = context_length(model.config, tokenizer) or NO_LIMIT
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(positions, torch.nn.Embedding) and positions.padding_idx is not None:
        return min(limit, positions.num_embeddings - positions.padding_idx - 1)
    return limit


def _label_index(name: str, label: str | None, labels: Mapping[int, str]) -> int:
    found = [index for index, each in labels.items() if each.casefold() == str(label).casefold()]
    if not found and len(labels) > 1:
        raise ConfigError(f"Name the label of {name} to reward, not {label!r}. It has: {', '.join(labels.values())}.")
    return found[0] if found else 0
