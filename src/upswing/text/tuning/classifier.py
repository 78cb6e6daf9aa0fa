"""A Hugging Face sequence classifier as a reward."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from upswing.base.errors import ConfigError
from upswing.lm.chat import ChatError
from upswing.lm.codec import Codec
from upswing.lm.loading import NO_LIMIT, Pretrained, context_length
from upswing.text.scores import call_on_all
from upswing.text.tuning.prompts import as_messages
from upswing.text.tuning.rewards import Classifier, Scored
from upswing.text.tuning.source import Conventions

AT_ONCE = 32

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
        self._at_once = 1 if config.get_text_config().pad_token_id is None else AT_ONCE
        self._template = None if conventions.are_first else Codec(self._tokenizer).template
        # With one output it is a reward model, which has only ever read conversations.
        self._plain_is_chat = chat and config.num_labels == 1

    @torch.no_grad()
    def __call__(self, scored: Scored) -> Tensor:
        rows, inputs, shares = [], [], []
        for row, (prompt, text) in enumerate(zip(scored.prompts, scored.texts, strict=True)):
            for part in self._parts(text):
                rows.append(row)
                inputs.append(self._inputs(prompt.content if self._with_prompt else None, part))
                shares.append(len(part) / len(text) if text else 1.0)
        scores = self._logits(inputs)
        if scores.shape[1] > 1:
            are_independent = self._model.config.problem_type == "multi_label_classification"
            scores = scores.sigmoid() if are_independent else scores.softmax(-1)
        weighted = scores[:, self._index] * scores.new_tensor(shares)
        means = scores.new_zeros(len(scored.texts)).index_add_(0, torch.tensor(rows, device="cpu"), weighted)
        return call_on_all(lambda: means, scored.names())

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
