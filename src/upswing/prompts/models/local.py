"""A `transformers` model on this machine, causal or encoder-decoder."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn

from upswing.base.errors import ConfigError
from upswing.config.fields import checked
from upswing.prompts.models.decoders import CausalDecoder, EncoderDecoder, PlainDecoder, Row
from upswing.prompts.models.pretrained import context_length, load_network, load_part
from upswing.prompts.models.protocol import Decoding, ModelError, Prompt, Reply
from upswing.prompts.models.readouts import FreeText, LabelTree, OneLabel

# Bounds on one batch: its key-value cache grows with rows times tokens.
BATCH_ROWS, BATCH_TOKENS = 64, 4096
SORTED_PROMPTS = 512  # So many are taken at a time, and batched by their lengths.
MARKER = "\ue000"


class LocalModel:
    """Greedy answers from the model `name` of the Hugging Face Hub, or from a folder.

    A model with a chat template gets the prompt's messages, and any other its text. `context` replaces the model's own
    limit on tokens. `fast=False` answers one prompt at a time with no key-value cache.
    """

    def __init__(self, name: str, *, device: str = "cpu", context: int | None = None, fast: bool = True) -> None:
        context = checked("context", context, int | None, at_least=1)
        config = load_part("AutoConfig", name)
        self._name, self._fast, self._causal = name, fast, not config.is_encoder_decoder
        self._tokenizer = load_part("AutoTokenizer", name)
        loader = "AutoModelForCausalLM" if self._causal else "AutoModelForSeq2SeqLM"
        self._network = load_network(loader, name, device)
        if fast:
            _fuse_activations(self._network)
        self._context = context or context_length(config, self._tokenizer)
        self._chat = self._causal and bool(self._tokenizer.chat_template)
        self._frames: dict[tuple[str, ...], list[list[int]]] = {}
        self._decoder = CausalDecoder(self._network) if self._causal else EncoderDecoder(self._network)
        ends = self._network.generation_config.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        self._trees: dict[Decoding, LabelTree] = {}
        self.identity: Mapping[str, Any] = {
            "local": name,
            "weights": _fingerprint(self._network),
            "dtype": str(self._network.dtype),
        }

    def count_tokens(self, text: str) -> int:
        return len(self._tokens([("user", text)]))

    def room(self, decoding: Decoding) -> int | None:
        if self._context is None or not self._causal:
            return self._context
        return self._context - (self._tree(decoding).depth if decoding.labels else decoding.max_tokens)

    def answers(self, prompts: Iterable[Prompt], decoding: Decoding) -> Iterator[tuple[int, Reply]]:
        left = iter(prompts)
        for number, taken in enumerate(iter(lambda: list(islice(left, SORTED_PROMPTS)), [])):
            yield from ((number * SORTED_PROMPTS + place, reply) for place, reply in self._answers(taken, decoding))

    def _answers(self, prompts: Sequence[Prompt], decoding: Decoding) -> Iterator[tuple[int, Reply]]:
        stop = "" if self._chat or not self._causal else decoding.stop
        tree = self._tree(decoding) if decoding.labels else None
        answer_tokens = tree.depth if tree else decoding.max_tokens
        rows = [
            Row(
                *self._split(prompt),
                OneLabel(tree) if tree else FreeText(self._decode, self._ends, stop, decoding.max_tokens),
            )
            for prompt in prompts
        ]
        longest, room = max((len(row.prefix) + len(row.rest) for row in rows), default=0), self.room(decoding)
        if room is not None and longest > room:
            raise ConfigError(
                f"A prompt has {longest:,} tokens, and {self._name} has room for {room:,}. "
                "Use fewer shots, shorter examples or a model with a longer context."
            )
        for batch in _batches(rows, answer_tokens):
            if unanswered := [rows[place] for place in batch if rows[place].readout.answer is None]:
                with torch.inference_mode(), _logits_only_for(self._network, tree.tokens if tree else None):
                    self._decoder_for(unanswered, answer_tokens).run(unanswered)
            for place, row in ((place, rows[place]) for place in batch):
                assert row.readout.answer is not None
                row.readout.answer.tokens = len(row.prefix) + len(row.rest), row.readout.length
                yield place, row.readout.answer

    def _decoder_for(self, rows: list[Row], answer_tokens: int) -> CausalDecoder | EncoderDecoder | PlainDecoder:
        padded = max(len(row.prefix) for row in rows) + max(len(row.rest) for row in rows) + 2 * answer_tokens
        if self._fast and (not self._causal or CausalDecoder.serves(self._network, padded)):
            return self._decoder
        return PlainDecoder(self._network)

    def _spell(self, text: str, *, markup: bool = False) -> list[int]:
        """Tokens of `text`. Unless it is `markup`, the name of a special token in it is ordinary text."""
        options = {"add_special_tokens": False, "split_special_tokens": not markup, "verbose": False}
        return list(self._tokenizer(text, **options)["input_ids"])

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _tokens(self, turns: Sequence[tuple[str, str]]) -> list[int]:
        roles = tuple(role for role, _ in turns)
        if roles not in self._frames:
            self._frames[roles] = self._chat_frame(roles) if self._chat else self._plain_frame()
        opening, *closings = self._frames[roles]
        spelt = (self._spell(text) + closing for (_, text), closing in zip(turns, closings, strict=True))
        return opening + [token for tokens in spelt for token in tokens]

    def _chat_frame(self, roles: Sequence[str]) -> list[list[int]]:
        """The tokens before, between and after messages with these roles."""
        messages = [{"role": role, "content": MARKER} for role in roles]
        try:
            parts = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            if parts.count(MARKER) != len(roles):
                raise ValueError("it drops or repeats one")
        except Exception as error:  # A template raises what it likes.
            raise ModelError(
                f"The chat template of {self._name} does not take messages of {', '.join(dict.fromkeys(roles))}: "
                f"{error}. Put the system prompt into the instruction, or do without chat turns."
            ) from None
        return [self._spell(part, markup=True) for part in parts.split(MARKER)]

    def _plain_frame(self) -> list[list[int]]:
        """The tokens before and after a text."""
        bare, framed = self._spell("a"), self._tokenizer("a")["input_ids"]
        start = framed.index(bare[0])
        # An end token after a causal model's prompt would tell it that the text is over.
        return [framed[:start], [] if self._causal else framed[start + len(bare) :]]

    def _split(self, prompt: Prompt) -> tuple[tuple[int, ...], list[int]]:
        """The prompt's tokens, cut where they part from those of its shared text, so reuse changes none."""
        if self._chat and prompt.turns:
            *earlier, (role, text) = prompt.turns
            start = "" if prompt.is_chat else text[: prompt.shared - len(prompt.text)]
        else:
            earlier, role, text, start = [], "user", prompt.text, prompt.text[: prompt.shared]
        tokens = self._tokens([*earlier, (role, text)])
        shared = self._tokens([*earlier, (role, start)]) if self._causal else []
        cut = 0
        while cut < min(len(shared), len(tokens) - 1) and shared[cut] == tokens[cut]:
            cut += 1
        return tuple(tokens[:cut]), tokens[cut:]

    def _tree(self, decoding: Decoding) -> LabelTree:
        if decoding not in self._trees:
            self._trees[decoding] = self._spell_labels(decoding)
        return self._trees[decoding]

    def _spell_labels(self, decoding: Decoding) -> LabelTree:
        if self._chat or not self._causal:
            return LabelTree({label: self._spell(label) for label in decoding.labels}, self._ends)
        # A word's tokens depend on what precedes it, so labels are spelt as they follow a cue.
        cue = len(self._spell("a:"))
        spellings = {label: self._spell(f"a:{decoding.gap}{label}")[cue:] for label in decoding.labels}
        stops = {*self._spell(f"a:{decoding.stop}")[cue:][:1], *self._spell(f"a:{decoding.stop}a")[cue:][:1]}
        return LabelTree(spellings, self._ends | (stops if decoding.stop else set()))


def _batches(rows: Sequence[Row], answer_tokens: int) -> Iterator[list[int]]:
    """Positions of rows, shortest first, in batches that fit the bounds once they are padded."""
    batch: list[int] = []
    longest = 0
    for place in sorted(range(len(rows)), key=lambda place: len(rows[place].rest)):
        length = len(rows[place].prefix) + len(rows[place].rest) + answer_tokens
        if batch and (len(batch) == BATCH_ROWS or (len(batch) + 1) * max(longest, length) > BATCH_TOKENS):
            yield batch
            batch, longest = [], 0
        batch.append(place)
        longest = max(longest, length)
    if batch:
        yield batch


@contextmanager
def _logits_only_for(network: Any, tokens: list[int] | None) -> Iterator[None]:
    """Narrow the output layer to `tokens`. In a small model, it costs as much as all other layers."""
    if tokens is None:
        yield
        return
    whole = network.get_output_embeddings()
    narrow = nn.Linear(whole.in_features, len(tokens), bias=whole.bias is not None, device="meta")
    narrow.load_state_dict({name: value[tokens] for name, value in whole.state_dict().items()}, assign=True)
    # BART and its kin add a bias of their own after the layer.
    late_bias = getattr(network, "final_logits_bias", None)
    network.set_output_embeddings(narrow)
    if late_bias is not None:
        network.final_logits_bias = late_bias[:, tokens]
    try:
        yield
    finally:
        network.set_output_embeddings(whole)
        if late_bias is not None:
            network.final_logits_bias = late_bias


def _fuse_activations(network: nn.Module) -> None:
    """GPT-2 and T5 spell GELU as eight operations, which take a sixth of their time on a CPU."""
    for module in list(network.modules()):
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, nn.GELU(approximate="tanh"))


def _fingerprint(network: nn.Module) -> str:
    """A hash of a spread of values from every weight, so that a retrained model does not get old answers."""
    digest = hashlib.sha256()
    for weight in network.parameters():
        digest.update(weight.flatten()[:: weight.numel() // 256 + 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()
