"""A causal language model that writes completions and scores them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.text import softmax
from upswing.text.tuning.head import CHUNK_LOGITS, Head
from upswing.text.tuning.readers import CachedReader, PlainReader, Reader

TRIAL_PROMPTS, TRIAL_ROWS, TRIAL_TOKENS = [[2, 0, 2, 1], [2]], [1, 0, 1], [[1, 2], [2, 2], [0, 1]]


class Completions(NamedTuple):
    """N completions, on the CPU. Row n follows `prompts[owner[n]]`, and the rows of a prompt are adjacent.

    `tokens`, `valid` and `log_prob` are `[T, N]`. An end token is the last valid one. A row that is `truncated [N]`
    has none: it was cut off, and the model never chose to stop.
    """

    prompts: Sequence[Sequence[int]]
    owner: Tensor
    tokens: Tensor
    valid: Tensor
    log_prob: Tensor
    truncated: Tensor

    def ids(self) -> list[list[int]]:
        """Each row's tokens, without the end."""
        lengths = self.valid.sum(0) - (~self.truncated).long()
        return [row[:length] for row, length in zip(self.tokens.T.tolist(), lengths.tolist(), strict=True)]


class Writer:
    """Models differ in their output layers and caches, so each shortcut is taken only if a small trial agrees."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self._device = model, tokenizer, model.device
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list | tuple) else [ends]), tokenizer.eos_token_id]
        self._ends = torch.tensor([end for end in ends if end is not None], dtype=torch.int64, device="cpu")
        with torch.no_grad():
            self._network, self._head = self._split()
            self._sampling_reader, self._scoring_reader = self._choose_readers()

    def texts(self, completions: Completions) -> list[str]:
        """A tokenizer may drop the space before a first word, so the prompt's last token is decoded with each."""
        texts = []
        for owner, ids in zip(completions.owner.tolist(), completions.ids(), strict=True):
            last = list(completions.prompts[owner][-1:])
            before, after = (self.tokenizer.decode(each, skip_special_tokens=True) for each in (last, last + ids))
            fits = after.startswith(before)
            texts.append(after[len(before) :] if fits else self.tokenizer.decode(ids, skip_special_tokens=True))
        return texts

    @torch.no_grad()
    def write(
        self, prompts: Sequence[Sequence[int]], count: int, length: int, temperature: float, rng: np.random.Generator
    ) -> Completions:
        """`count` completions of each prompt, of up to `length` tokens. A row that ends leaves the batch."""
        owner = torch.arange(len(prompts), device="cpu").repeat_interleave(count)
        tokens, live = owner.new_zeros(length, len(owner)), torch.arange(len(owner), device="cpu")
        valid, log_prob = torch.zeros_like(tokens, dtype=torch.bool), torch.zeros_like(tokens, dtype=torch.float32)
        reader = self._sampling_reader(self._network, self._device)
        logits = self._head.logits(reader.start(prompts))[owner.to(self._device)]
        reader.select(owner.to(self._device))
        for time in range(length):
            token, log_prob[time, live] = _next_tokens(logits, temperature, rng)
            tokens[time, live], valid[time, live] = token, True
            going = (~torch.isin(token, self._ends)).nonzero()[:, 0]
            live = live[going]
            if time + 1 == length or not len(live):
                break
            if len(going) < len(token):
                reader.select(going.to(self._device))
            logits = self._head.logits(reader.extend(token[going, None].to(self._device))[:, 0])
        truncated = torch.zeros_like(valid[0]).index_fill_(0, live, True)
        return Completions(prompts, owner, tokens[: time + 1], valid[: time + 1], log_prob[: time + 1], truncated)

    @torch.no_grad()
    def log_prob(self, completions: Completions, temperature: float, *, at_once: int) -> Tensor:
        """`[T, N]`, and 0 where a token is not valid."""
        log_prob = torch.zeros_like(completions.log_prob)
        for features, places in self._features(completions, completions.valid[0], at_once):
            target = completions.tokens[places].to(self._device)
            log_prob[places] = self._head.log_prob(features, target, temperature).cpu()
        return log_prob

    def backward(
        self,
        completions: Completions,
        wanted: Tensor,
        loss: Callable[[tuple[Tensor, Tensor], Tensor], Tensor],
        temperature: float,
        *,
        at_once: int,
    ) -> None:
        """Add to the weights the gradient of `loss((time, row), log_prob)` over the tokens of the rows `wanted [N]`."""
        for features, (time, row) in self._features(completions, wanted, at_once):
            self._head.backward(
                features,
                completions.tokens[time, row].to(self._device),
                temperature,
                lambda part, log_prob, time=time, row=row: loss((time[part], row[part]), log_prob.cpu()),  # type: ignore[misc]
            )

    def _features(
        self, completions: Completions, wanted: Tensor, at_once: int
    ) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor]]]:
        """A few rows at a time: the features `[M, F]` before each valid token, and its time and row."""
        vocabulary = self.model.config.get_text_config().vocab_size
        if self._network is self.model:  # Its features are whole logits.
            at_once = min(at_once, 2 * CHUNK_LOGITS // vocabulary)
        for rows in _portions(completions, wanted, at_once, shared=self._scoring_reader is CachedReader):
            used, owner = completions.owner[rows].unique(return_inverse=True)
            steps = int(completions.valid[:, rows].sum(0).max())
            prompts = [completions.prompts[index] for index in used.tolist()]
            reader = self._scoring_reader(self._network, self._device)
            features = self._read(reader, prompts, owner, [completions.tokens[: steps - 1, rows].T])
            row, time = completions.valid[:steps, rows].T.nonzero(as_tuple=True)
            yield features[row.to(self._device), time.to(self._device)], (time, rows[row])

    def _read(self, reader: Reader, prompts: Sequence[Sequence[int]], owner: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """The features `[N, 1 + T, F]` after each row's prompt, and after each token of the `parts [N, ...]`."""
        first = reader.start(prompts)[owner.to(self._device), None]
        reader.select(owner.to(self._device))
        return torch.cat([first, *(reader.extend(part.to(self._device)) for part in parts if part.numel())], dim=1)

    def _trial(self, reader: Reader, *, stepwise: bool = False) -> Tensor:
        tokens, owner = (torch.tensor(each, device="cpu") for each in (TRIAL_TOKENS, TRIAL_ROWS))
        return self._read(reader, TRIAL_PROMPTS, owner, tokens.split(1, dim=1) if stepwise else [tokens])

    def _split(self) -> tuple[nn.Module, Head]:
        """The body and the output layer apart, unless the model does more to its logits, such as capping them."""
        body, layer = self.model.base_model, self.model.get_output_embeddings()
        tokens = torch.tensor([[1, 2, 2], [1, 2, 1]], device=self._device)
        options = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        logits = self.model(**options)[0]
        if not _agree(logits[0, :2], logits[1, :2], tolerance=1e-4):
            raise ConfigError(
                f"{self.model.config.model_type} looks ahead in its text, so it cannot write. Give a causal model."
            )
        is_capped = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        if type(layer) is nn.Linear and body is not self.model and not is_capped:
            hidden = body(**options)[0]
            fits = hidden.shape[-1] == layer.in_features and hidden.dtype == layer.weight.dtype
            if fits and torch.equal(layer(hidden).float(), logits.float()):
                return body, Head(layer)
        return self.model, Head(None)

    def _choose_readers(self) -> tuple[type[Any], type[Any]]:
        """One to write with, and one to score with."""
        expected, reader = (
            self._trial(PlainReader(self._network, self._device)),
            CachedReader(self._network, self._device),
        )
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.05
        try:
            if not _agree(self._trial(reader, stepwise=True), expected, tolerance):
                return PlainReader, PlainReader
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            return PlainReader, PlainReader  # It has no cache, or one that cannot be reordered.
        # A recurrent state is overwritten in place, which no gradient survives.
        is_attention = all(type(layer).__name__.startswith("Dynamic") for layer in getattr(reader.cache, "layers", [0]))
        return CachedReader, CachedReader if is_attention else PlainReader


def _next_tokens(logits: Tensor, temperature: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A token for each row and its log-probability, on the CPU."""
    if temperature < softmax.GREEDY_BELOW:
        return logits.argmax(-1).cpu(), logits.new_zeros(len(logits)).cpu()
    token = softmax.draw(logits, rng.random(len(logits)), temperature)
    return token.cpu(), (logits.gather(1, token[:, None])[:, 0] / logits.sum(1)).log().cpu()


def _portions(completions: Completions, wanted: Tensor, at_once: int, *, shared: bool) -> Iterator[Tensor]:
    """The wanted rows, in runs that have about `at_once` tokens with their padding, or else one row."""
    lengths, owners = completions.valid.sum(0).tolist(), completions.owner.tolist()
    rows: list[int] = []
    for row in wanted.nonzero()[:, 0].tolist():
        more = [*rows, row]
        read = {owners[each] for each in more} if shared else [owners[each] for each in more]
        size = len(more) * max(lengths[each] for each in more)
        if rows and size + len(read) * max(len(completions.prompts[owner]) for owner in read) > at_once:
            yield torch.tensor(rows, device="cpu")
            more = [row]
        rows = more
    if rows:
        yield torch.tensor(rows, device="cpu")


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    found, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())
