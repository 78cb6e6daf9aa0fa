"""Which decoder a network can bear. Models differ in their caches, masks and positions, so each is tried."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from upswing.lm.decoders import (
    CachedDecoder,
    Decoder,
    PlainDecoder,
    PrefixCache,
    PrefixDecoder,
    Seq2SeqDecoder,
    takes_positions,
)
from upswing.lm.loading import NO_LIMIT, context_length, text_config, transformers
from upswing.lm.packing import read_packed

SHORT_TRIAL, FOLLOWING = 16, 3  # The tokens of a trial's longest row, and how many of them follow its prompt.
# Settings that name a length past which a model attends in another way, or counts its positions so.
WINDOW = re.compile(r"window(?!_layers|_pattern)|chunk_size|index_topk|block_size|compress_r|floor_scale")
POSITIONS = re.compile("max_position")
FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Decoders:
    """Makes the fastest decoder that agrees with the plain one in a trial on `network`.

    A short trial says nothing of a text that outgrows a window, so there is another past each such length.
    With `prefixes`, a prompt's shared tokens are read once, and kept there while the weights do not change.
    """

    def __init__(self, network: Any, *, prefixes: PrefixCache | None = None) -> None:
        self._network, self._prefixes = network, prefixes
        settings = text_config(network.config).to_dict()
        self._windows = set(_lengths(settings, WINDOW))
        self._thresholds = self._windows | set(_lengths(settings, POSITIONS))
        self._chosen: dict[tuple[type[Any], int, bool], type[Any]] = {}

    def make(self, longest: int, *, spread: int = 0, gradients: bool = False) -> Decoder:
        """For rows of up to `longest` tokens, or `spread` with padding inside them.

        One that `gradients` flow through gets all of a row's new tokens at once.
        """
        if self._network.config.is_encoder_decoder:
            kinds: list[type[Any]] = [Seq2SeqDecoder]
        # Padding inside a row would use up a window, by more than any trial could foresee.
        elif self._prefixes is not None and all(max(longest, spread) <= length for length in self._windows):
            kinds = [PrefixDecoder, CachedDecoder]
        else:
            kinds = [CachedDecoder]
        passed = max((length for length in self._thresholds if length < longest), default=0)
        if (key := (kinds[0], passed, gradients)) not in self._chosen:
            with torch.no_grad():
                self._chosen[key] = self._choose(kinds, passed, longest, gradients)
        return self._new(self._chosen[key], self._prefixes)

    @cached_property
    def packing_limit(self) -> int:
        """The most tokens that `read_packed` may be given, which is 0 for a network that cannot read a tree."""
        limit = min(self._thresholds, default=NO_LIMIT)
        if limit < SHORT_TRIAL or isinstance(self.make(SHORT_TRIAL, gradients=True), PlainDecoder):
            return 0
        network, ids = self._network, self._trial_ids(2 * SHORT_TRIAL).tolist()
        branch = [*ids[:2], *ids[-FOLLOWING:]]
        siblings = [ids[:2] + ids[start : start + SHORT_TRIAL - len(branch)] for start in (2, SHORT_TRIAL)]
        try:
            with torch.no_grad():
                plain = PlainDecoder(network)
                plain.start([branch[:2]])
                expected = plain.extend(torch.tensor([branch[2:]]))[0]
                found, again = (read_packed(network, [sibling, branch])[0][-FOLLOWING:] for sibling in siblings)
        except FAILURES:
            return 0
        # In bf16 a small leak between branches could pass for rounding, but what is masked changes no bit.
        is_same = torch.equal(found, again) and agree(found, expected, rounding(network.dtype, network.device))
        return limit if is_same and takes_positions(network) else 0

    def _choose(self, kinds: list[type[Any]], passed: int, longest: int, gradients: bool) -> type[Any]:
        config = self._network.config
        context = context_length(config)
        length = max(min(passed + SHORT_TRIAL, max(context, longest)) if context else passed + SHORT_TRIAL, 6)
        try:
            expected = self._trial(PlainDecoder(self._network), length, at_once=True)
        except FAILURES:
            return PlainDecoder
        for kind in kinds:
            try:
                decoder = self._new(kind, PrefixCache())
                found = self._trial(decoder, length, at_once=gradients)
                is_same = agree(found, expected, rounding(self._network.dtype, self._network.device))
                if is_same and (not gradients or _is_only_attention(decoder.cache)):
                    return kind
            except FAILURES:
                continue  # It has no such cache, or one that cannot be reordered.
        return PlainDecoder

    def _new(self, kind: type[Any], prefixes: PrefixCache | None) -> Any:
        return kind(self._network, prefixes) if kind is PrefixDecoder else kind(self._network)

    def _trial(self, decoder: Decoder, length: int, *, at_once: bool) -> Tensor:
        """Features of a long row, and of a short one that is padded beside it and then repeated."""
        network, ids = self._network, self._trial_ids(length + 3 * FOLLOWING)
        prompts = [ids[: length - FOLLOWING].tolist(), ids[length - FOLLOWING : length - 1].tolist()]
        tokens, rows = ids[length:].view(3, FOLLOWING).to(network.device), torch.tensor([1, 0, 1]).to(network.device)
        first = decoder.start(prompts, [2, 1])[rows, None]
        decoder.select(rows)
        if at_once:
            return torch.cat([first, decoder.extend(tokens)], dim=1)
        return torch.cat([first, *map(decoder.extend, tokens.split(1, dim=1))], dim=1)

    def _trial_ids(self, count: int) -> Tensor:
        vocabulary = self._network.config.get_text_config(decoder=True).vocab_size
        # Low ids and high ones are often special.
        low, high = vocabulary // 8, vocabulary - vocabulary // 4
        return torch.randint(low, high, (count,), generator=torch.Generator().manual_seed(0), device="cpu")


def looks_ahead(model: Any) -> bool:
    """Whether what a model says of a position depends on later tokens, as in a masked model."""
    tokens = torch.tensor([[1, 2, 2, 2], [1, 2, 1, 1]], device=model.device)
    with torch.no_grad():
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)[0]
    # Experts round differently as their share of the tokens changes. No masked model has any, so none is excused.
    is_suspect = type(model.config) in transformers().MODEL_FOR_MASKED_LM_MAPPING
    return not agree(logits[0, :2], logits[1, :2], 1e-5 if is_suspect else rounding(model.dtype, model.device))


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """The relative difference that another order of sums may make. A GPU may multiply float32 in fewer bits."""
    if dtype.itemsize < 4:
        return 0.05
    return 1e-4 if device.type == "cpu" else 5e-3


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether two sets of features `[..., F]` differ only by rounding, and by a constant in each row."""
    found, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _is_only_attention(cache: Any) -> bool:
    """A recurrent state is overwritten in place, which no gradient survives."""
    return all(type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in cache.layers)


def _lengths(settings: Any, names: re.Pattern[str], *, is_named: bool = False) -> Iterator[int]:
    """The whole numbers under such `names`, at any depth of a config."""
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from _lengths(value, names, is_named=is_named or bool(names.search(str(name))))
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from _lengths(value, names, is_named=is_named)
    elif is_named and type(settings) is int and settings > 0:
        yield settings
