"""Ways to run a network over prompts and what follows them. Tensors have rows first, as in transformers."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from upswing.lm.loading import transformers

PAD = -1
PREFIX_BYTES = 2**30
PASS_TOKENS = 24  # One more pass costs about as much as this many more tokens in a pass, on a CPU.

Rows = Sequence[Sequence[int]]
Past = list[Tensor]
"""The keys and the values `[heads, T, width]` of one text, in turn for every layer; empty for no text."""


class Decoder(Protocol):
    """Rows of text that grow. Features are whatever the network gives for a position: hidden states or logits."""

    def start(self, prompts: Rows, shared: Sequence[int] | None = None) -> Tensor:
        """The features `[P, F]` after each prompt. So many of its first tokens are `shared` with other prompts."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. One may be named several times. It comes before any `extend`."""

    def extend(self, tokens: Tensor) -> Tensor:
        """The features `[N, T, F]` after each of `tokens [N, T]`."""


class PlainDecoder:
    """The plain twin of the others. It reads everything again each time, with no cache and no padding."""

    def __init__(self, network: Any) -> None:
        self._network = network

    def start(self, prompts: Rows, shared: Sequence[int] | None = None) -> Tensor:
        is_causal = not self._network.config.is_encoder_decoder
        opening = [] if is_causal else decoder_start(self._network)
        self._rows = [(list(prompt), opening) for prompt in prompts]
        return self._read(1)[:, 0]

    def select(self, rows: Tensor) -> None:
        self._rows = [self._rows[row] for row in rows.tolist()]

    def extend(self, tokens: Tensor) -> Tensor:
        pairs = zip(self._rows, tokens.tolist(), strict=True)
        self._rows = [(prompt, written + more) for (prompt, written), more in pairs]
        return self._read(tokens.shape[1])

    def _read(self, last: int) -> Tensor:
        network, by_length, features = self._network, defaultdict(list), dict[int, Tensor]()
        for row, (prompt, _) in enumerate(self._rows):
            by_length[len(prompt)].append(row)
        for rows in by_length.values():
            prompts, written = (
                torch.tensor([self._rows[row][part] for row in rows], dtype=torch.long, device=network.device)
                for part in (0, 1)
            )
            if network.config.is_encoder_decoder:
                inputs = {"input_ids": prompts, "decoder_input_ids": written}
            else:
                inputs = {"input_ids": torch.cat([prompts, written], dim=1), **_keeping(network, last)}
            mask = torch.ones_like(inputs["input_ids"])
            output = network(**inputs, attention_mask=mask, use_cache=False, return_dict=True)
            features.update(zip(rows, output[0][:, -last:].clone(), strict=True))
        return torch.stack([features[row] for row in range(len(self._rows))])


class CachedDecoder:
    """Reads each token once, through a causal model's own cache. Gradients flow through the cache to the prompt.

    Prompts are padded on the left. The padding is masked, and positions count real tokens only.
    """

    def __init__(self, network: Any) -> None:
        self._network = network
        self.cache: Any = None

    def start(self, prompts: Rows, shared: Sequence[int] | None = None) -> Tensor:
        tokens = padded(prompts, self._network.device)
        self._mask = tokens.new_empty(len(tokens), 0)
        return self._read(tokens, 1)[:, 0]

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def extend(self, tokens: Tensor) -> Tensor:
        return self._read(tokens, tokens.shape[1])

    def _read(self, tokens: Tensor, last: int) -> Tensor:
        network, name = self._network, _cache_name(self._network)
        self._mask = torch.cat([self._mask, (tokens != PAD).long()], dim=1)
        options = {name: self.cache, "attention_mask": self._mask, **_keeping(network, last)}
        if all(getattr(self.cache, "is_linear", [False])):  # With no attention, a model masks only what it reads.
            options["attention_mask"] = self._mask[:, -tokens.shape[1] :]
        if takes_positions(network):
            options["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = network(input_ids=tokens.clamp(min=0), use_cache=True, return_dict=True, **options)
        self.cache = output[name]
        return output[0][:, -last:]


class PrefixCache:
    """The pasts of the prefixes that a frozen network has read, least recently used out first."""

    def __init__(self, max_bytes: int = PREFIX_BYTES) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._pasts: OrderedDict[tuple[int, ...], Past] = OrderedDict()

    def get(self, prefix: tuple[int, ...]) -> Past | None:
        if prefix in self._pasts:
            self._pasts.move_to_end(prefix)
        return self._pasts.get(prefix)

    def put(self, prefix: tuple[int, ...], past: Past) -> None:
        self._pasts[prefix] = past
        self._bytes += sum(part.nbytes for part in past)
        while self._bytes > self._max_bytes:
            self._bytes -= sum(part.nbytes for part in self._pasts.popitem(last=False)[1])


class PrefixDecoder(CachedDecoder):
    """Reads only what follows a prompt's shared tokens, and takes their past from `prefixes`.

    That puts padding inside a row, which only full attention bears. So `extend` takes `PAD` too, on a row's left.
    """

    def __init__(self, network: Any, prefixes: PrefixCache) -> None:
        super().__init__(network)
        self._prefixes = prefixes
        self._unjoined: dict[int, tuple[Any, Tensor, int]] = {}

    def start(self, prompts: Rows, shared: Sequence[int] | None = None) -> Tensor:
        cuts = list(zip(prompts, shared or [0] * len(prompts), strict=True))
        pasts = self._recall([tuple(prompt[:cut]) for prompt, cut in cuts])
        rests, features = [prompt[cut:] for prompt, cut in cuts], dict[int, Tensor]()
        for group in _alike(rests):
            self._join([pasts[row] for row in group])
            read = self._read(padded([rests[row] for row in group], self._network.device), 1)
            for place, row in enumerate(group):
                features[row], self._unjoined[row] = read[place, 0], (self.cache, self._mask, place)
        return torch.stack([features[row] for row in range(len(prompts))])

    def select(self, rows: Tensor) -> None:
        if not self._unjoined:
            super().select(rows)
            return
        # A pass over a few tokens costs as much as fetching the weights, so from here all rows go on together.
        pasts = [_past(*self._unjoined[row]) for row in rows.tolist()]
        self._unjoined.clear()
        self._join(pasts)

    def _recall(self, prefixes: Sequence[tuple[int, ...]]) -> list[Past]:
        """Each prefix's past, which is read now if it is not kept."""
        kept = {prefix: self._prefixes.get(prefix) or [] for prefix in prefixes}
        new = [prefix for prefix, past in kept.items() if prefix and not past]
        for group in _alike(new):
            self._join([[] for _ in group])
            self._read(padded([new[row] for row in group], self._network.device), 1)
            for place, row in enumerate(group):
                kept[new[row]] = _past(self.cache, self._mask, place)
                self._prefixes.put(new[row], kept[new[row]])
        return [kept[prefix] for prefix in prefixes]

    def _join(self, pasts: Sequence[Past]) -> None:
        """Go on from a cache with one past in each row."""
        lengths = torch.tensor([past[0].shape[1] if past else 0 for past in pasts], device=self._network.device)
        longest = int(lengths.max())
        self._mask = (torch.arange(longest, 0, -1, device=lengths.device) <= lengths[:, None]).long()
        joined = [part.new_zeros(len(pasts), len(part), longest, part.shape[2]) for part in max(pasts, key=len)]
        for row, past in enumerate(pasts):
            for whole, part in zip(joined, past, strict=False):
                whole[row, :, -part.shape[1] :] = part
        self.cache = transformers().DynamicCache()
        for layer, (keys, values) in enumerate(zip(joined[0::2], joined[1::2], strict=True)):
            self.cache.update(keys, values, layer)


class Seq2SeqDecoder:
    """Encodes the prompts once, then decodes with a cache. An encoder reads both ways, so no prefix is shared."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self.cache: Any = None

    def start(self, prompts: Rows, shared: Sequence[int] | None = None) -> Tensor:
        network, states = self._network, dict[int, Tensor]()
        tokens = padded(prompts, network.device, side="right")
        self._mask = (tokens != PAD).long()
        for group in _alike(prompts):
            part = group, slice(len(prompts[group[-1]]))
            output = network.get_encoder()(input_ids=tokens[part].clamp(min=0), attention_mask=self._mask[part])
            states.update(zip(group, output.last_hidden_state, strict=True))
        self._output_type = type(output)
        self._encoded = pad_sequence([states[row] for row in range(len(prompts))], batch_first=True)
        return self.extend(tokens.new_tensor([decoder_start(network)] * len(prompts)))[:, -1]

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self._encoded, self._mask = self._encoded[rows], self._mask[rows]

    def extend(self, tokens: Tensor) -> Tensor:
        name = _cache_name(self._network)
        output = self._network(
            encoder_outputs=self._output_type(last_hidden_state=self._encoded),
            attention_mask=self._mask,
            decoder_input_ids=tokens,
            use_cache=True,
            return_dict=True,
            **{name: self.cache},
        )
        self.cache = output[name]
        return output.logits


def decoder_start(network: Any) -> list[int]:
    """The tokens with which `generate` begins an encoder-decoder's reply: the start, and any that is forced next."""
    settings = network.generation_config
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    return [] if start is None else [token for token in (start, settings.forced_bos_token_id) if token is not None]


def takes_positions(network: Any) -> bool:
    return "position_ids" in _parameters(type(network).forward)


def padded(rows: Rows, device: torch.device, *, side: str = "left") -> Tensor:
    tensors = [torch.tensor(ids, device="cpu") for ids in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=PAD, padding_side=side).to(device)


def _alike(pieces: Rows) -> Iterator[list[int]]:
    """Positions of `pieces` in groups of like length, because padding costs as much as text."""
    group: list[int] = []
    for place in sorted(range(len(pieces)), key=lambda place: len(pieces[place])):
        if group and sum(len(pieces[place]) - len(pieces[other]) for other in group) > PASS_TOKENS:
            yield group
            group = []
        group.append(place)
    if group:
        yield group


def _past(cache: Any, mask: Tensor, row: int) -> Past:
    """A copy of one row of `cache`, without its padding."""
    real = mask[row].nonzero()[:, 0]
    return [whole[row].index_select(1, real) for layer in cache.layers for whole in (layer.keys, layer.values)]


@cache
def _parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _cache_name(network: Any) -> str:
    """transformers has had three names for it."""
    taken = _parameters(type(network).forward)
    return next((name for name in ("cache", "cache_params") if name in taken), "past_key_values")


def _keeping(network: Any, last: int) -> dict[str, Any]:
    """The option that spares the logits of all but the `last` positions."""
    return {"logits_to_keep": last} if "logits_to_keep" in _parameters(type(network).forward) else {}
