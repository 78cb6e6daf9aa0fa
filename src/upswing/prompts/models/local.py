"""A `transformers` model on this machine, causal or encoder-decoder."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.base.settings import checked
from upswing.lm.chat import ChatError
from upswing.lm.codec import Codec
from upswing.lm.decoders import PlainDecoder, PrefixCache, decoder_start
from upswing.lm.loading import Pretrained, context_length, fingerprint, fuse_activations
from upswing.lm.packing import shared_length
from upswing.lm.trials import Decoders, looks_ahead
from upswing.prompts.models.decoding import FreeText, GenerationRules, LabelTree, OneLabel, Row, decode_answers
from upswing.prompts.models.protocol import Decoding, ModelError, Prompt, Reply

# Bounds on one batch: its key-value cache grows with rows times tokens.
BATCH_ROWS, BATCH_TOKENS = 64, 4096
SORTED_PROMPTS = 512  # So many are taken at a time, and batched by their lengths.


class LocalModel:
    """Greedy answers from the model `name` of the Hugging Face Hub, or from a folder.

    A model with a chat template gets the prompt's messages, and any other its text. `context` replaces the model's own
    limit on tokens. `fast=False` answers with no key-value cache and no padding.
    """

    def __init__(self, name: str, *, device: str = "cpu", context: int | None = None, fast: bool = True) -> None:
        context = checked("context", context, int | None, at_least=1)
        source = pretrained(name)
        self._name, self._causal = source.name, not source.config.is_encoder_decoder
        self._codec = Codec(source.tokenizer(), causal=self._causal)
        self._network = network = frozen_on(source.language_model(precision_on(device)), device)
        if self._causal and looks_ahead(network):
            raise ModelError(f"{name} looks ahead in its text, as a masked model does, so it cannot write.")
        if not self._causal and not decoder_start(network):
            raise ModelError(f"{name} does not say how a reply begins. Set decoder_start_token_id in its config.")
        if fast:
            fuse_activations(network)
        self._decoders = Decoders(network, prefixes=PrefixCache()) if fast else None
        self.context = context or context_length(source.config, self._codec.tokenizer)
        self._ends = self._codec.ends(network.generation_config)
        self._trees: dict[Decoding, LabelTree] = {}
        self.identity: Mapping[str, Any] = {
            "local": self._name,
            "weights": fingerprint(network),
            "dtype": str(network.dtype),
            **self._conventions(),
        }

    def count_tokens(self, text: str) -> int:
        return len(self._tokens([("user", text)]))

    def room(self, decoding: Decoding) -> int | None:
        if self.context is None or not self._causal:
            return self.context
        return self.context - (self._tree(decoding).depth if decoding.labels else decoding.max_tokens)

    def answers(self, prompts: Iterable[Prompt], decoding: Decoding) -> Iterator[tuple[int, Reply]]:
        left = iter(prompts)
        for number, taken in enumerate(iter(lambda: list(islice(left, SORTED_PROMPTS)), [])):
            yield from ((number * SORTED_PROMPTS + place, reply) for place, reply in self._answers(taken, decoding))

    def _answers(self, prompts: Sequence[Prompt], decoding: Decoding) -> Iterator[tuple[int, Reply]]:
        tree, rules = self._tree(decoding) if decoding.labels else None, self._rules(decoding)
        answer_tokens = tree.depth if tree else rules.max_tokens
        rows = [Row(*self._split(prompt), OneLabel(tree) if tree else FreeText(rules)) for prompt in prompts]
        longest, room = max((len(row.tokens) for row in rows), default=0), self.room(decoding)
        if room is not None and longest > room:
            raise ConfigError(
                f"A prompt has {longest:,} tokens, and {self._name} has room for {room:,}. "
                "Use fewer shots, shorter examples or a model with a longer context."
            )
        for batch in _batches(rows, answer_tokens):
            if unanswered := [rows[place] for place in batch if rows[place].search.answer is None]:
                self._decode(unanswered, answer_tokens, tree)
            for place in batch:
                row = rows[place]
                assert row.search.answer is not None
                row.search.answer.tokens = len(row.tokens), row.search.length
                yield place, row.search.answer

    @torch.inference_mode()
    def _decode(self, rows: Sequence[Row], answer_tokens: int, tree: LabelTree | None) -> None:
        if self._decoders is None:
            decode_answers(PlainDecoder(self._network), rows)
            return
        longest = max(len(row.tokens) for row in rows) + answer_tokens
        # Prefixes, what follows them, and a label's forced tokens are each padded to the longest.
        spread = max(row.shared for row in rows) + max(len(row.tokens) - row.shared for row in rows)
        decoder = self._decoders.make(longest, spread=spread + 2 * answer_tokens)
        with _logits_only_for(self._network, tree.tokens if tree else None):
            decode_answers(decoder, rows)

    def _conventions(self) -> dict[str, str]:
        """A digest of what decides an answer besides the weights and the words, where the model has any such thing."""
        codec, rules = self._codec, self._rules(Decoding(1))
        conventions = [
            codec.tokenizer.chat_template,
            sorted(codec.special.keys() - codec.unwritten),
            [] if self._causal else decoder_start(self._network)[1:],
            rules.barred,
            rules.barred_first,
        ]
        digest = hashlib.sha256(json.dumps([*conventions, sorted(self._ends)]).encode()).hexdigest()
        return {"conventions": digest} if any(conventions) else {}

    def _rules(self, decoding: Decoding) -> GenerationRules:
        network, settings, max_tokens = self._network, self._network.generation_config, decoding.max_tokens
        if not self._causal and (positions := context_length(getattr(network.config, "decoder", network.config))):
            max_tokens = min(max_tokens, positions - len(decoder_start(network)))
        words = [word[0] for word in settings.bad_words_ids or () if len(word) == 1 and word[0] not in self._ends]
        return GenerationRules(
            self._codec.decode,
            max_tokens,
            self._ends,
            self._stop(decoding),
            barred=[*(settings.suppress_tokens or ()), *words],
            barred_first=settings.begin_suppress_tokens or [],
        )

    def _stop(self, decoding: Decoding) -> str:
        """The text at which a reply has run on: into the next example, or in a chat into the user's turn."""
        if self._codec.template:
            return self._codec.template.next_turn.rstrip()
        return decoding.stop if self._causal else ""

    def _tokens(self, turns: Sequence[tuple[str, str]]) -> list[int]:
        if self._codec.template is None:
            if not (tokens := self._codec.encode(turns[0][1])):
                raise ModelError(f"A prompt is empty, and {self._name} has no token to start a text with.")
            return tokens
        roles = tuple(role for role, _ in turns)
        try:
            self._codec.template.require_all_shown(roles)
            return self._codec.encode_chat([{"role": role, "content": text} for role, text in turns])
        except ChatError as error:
            raise ModelError(
                f"The chat template of {self._name} does not take messages of {', '.join(dict.fromkeys(roles))}: "
                f"{error}. Put the system prompt into the instruction, or do without chat turns."
            ) from None

    def _split(self, prompt: Prompt) -> tuple[list[int], int]:
        """The prompt's tokens, and where they part from those of its shared text, so that reuse changes none."""
        if self._codec.template and prompt.turns:
            *earlier, (role, text) = prompt.turns
            start = "" if prompt.is_chat else text[: prompt.shared - len(prompt.text)]
        else:
            earlier, role, text, start = [], "user", prompt.text, prompt.text[: prompt.shared]
        tokens = self._tokens([*earlier, (role, text)])
        # The dot keeps a template from trimming the shared text, or refusing an empty one.
        shared = self._tokens([*earlier, (role, start + ".")]) if self._causal else []
        return tokens, shared_length(shared, tokens[:-1])

    def _tree(self, decoding: Decoding) -> LabelTree:
        if decoding not in self._trees:
            self._trees[decoding] = self._spell_labels(decoding)
        return self._trees[decoding]

    def _spell_labels(self, decoding: Decoding) -> LabelTree:
        """Each label as it is spelt after the end of a prompt, and the tokens that may follow a whole one."""
        spell, template = self._codec.spell, self._codec.template
        if not self._causal:
            return LabelTree({label: spell(label) for label in decoding.labels}, self._ends)
        cue, gap, stop = "a:", decoding.gap, decoding.stop
        if template:
            cue, gap, stop = f"a{template.cue}", template.gap, template.next_turn
        stops = {token for text in (stop, f"{stop}a") if stop for token in spell(text, after="a:", markup=True)[:1]}
        return LabelTree({label: spell(gap + label, after=cue) for label in decoding.labels}, self._ends | stops)


def _batches(rows: Sequence[Row], answer_tokens: int) -> Iterator[list[int]]:
    """Positions of rows, shortest first, in batches that fit the bounds once they are padded."""
    batch: list[int] = []
    longest = 0
    for place in sorted(range(len(rows)), key=lambda place: len(rows[place].tokens) - rows[place].shared):
        length = len(rows[place].tokens) + answer_tokens
        if batch and (len(batch) == BATCH_ROWS or (len(batch) + 1) * max(longest, length) > BATCH_TOKENS):
            yield batch
            batch, longest = [], 0
        batch.append(place)
        longest = max(longest, length)
    if batch:
        yield batch


@contextmanager
def _logits_only_for(network: Any, tokens: list[int] | None) -> Iterator[None]:
    """Work out the logits of `tokens` alone. In a small model, the output layer costs as much as all the others.

    The rest are 0, so that whatever the model then does to its logits, such as adding a bias, still fits.
    """
    layer: Any = network.get_output_embeddings()
    if tokens is None or type(layer) is not nn.Linear:
        yield
        return
    columns = torch.tensor(tokens, device=layer.weight.device)
    weight, bias = layer.weight[columns], None if layer.bias is None else layer.bias[columns]

    def forward(hidden: Tensor) -> Tensor:
        logits = hidden.new_zeros(*hidden.shape[:-1], layer.out_features)
        return logits.index_copy_(-1, columns, nn.functional.linear(hidden, weight, bias))

    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del layer.forward


def pretrained(name: str) -> Pretrained:
    return Pretrained(name, extra="prompts", error=ModelError)


def precision_on(device: str) -> str:
    """Half precision is slow on most CPUs, and its answers depend on how a batch is padded."""
    return "float32" if device == "cpu" else "auto"


def frozen_on(network: Any, device: str) -> Any:
    try:
        return network.to(device).requires_grad_(False)
    except (RuntimeError, AssertionError) as error:
        raise ModelError(f"Cannot put {network.name_or_path!r} on the device {device!r}: {error}. Try cpu.") from None
