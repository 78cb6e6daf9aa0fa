"""Ways to run a `transformers` network over a batch of prompts until every readout has its answer."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from upswing.prompts.models.pretrained import library
from upswing.prompts.models.readouts import Readout

PREFIX_BYTES = 2**30
# One more pass costs about as much as this many more tokens in a pass, on a CPU.
PASS_TOKENS = 24

Past = list[Tensor]
"""The keys and the values [heads, T, width] of one text, in turn for every layer; empty for no text."""


@dataclass
class Row:
    """One prompt's tokens: the `prefix` that it shares with others, and the `rest`, which is never empty."""

    prefix: tuple[int, ...]
    rest: list[int]
    readout: Readout


class PlainDecoder:
    """Rereads the whole text for each choice, one prompt at a time: the twin of the two fast decoders.

    It also serves the causal networks that `CausalDecoder` cannot.
    """

    def __init__(self, network: Any) -> None:
        self._network = network

    def run(self, rows: Sequence[Row]) -> None:
        network = self._network
        for row in rows:
            prompt, written = [*row.prefix, *row.rest], list[int]()
            while row.readout.answer is None:
                written += row.readout.unread
                if network.config.is_encoder_decoder:
                    start = network.generation_config.decoder_start_token_id
                    inputs = {"input_ids": prompt, "decoder_input_ids": [start, *written]}
                else:
                    inputs = {"input_ids": prompt + written}
                batch = {name: torch.tensor([ids], device=network.device) for name, ids in inputs.items()}
                row.readout.choose(network(**batch, use_cache=False).logits[0, -1])


class CausalDecoder:
    """Reads each prefix once and keeps its keys and values, least recently used out first.

    Rows of a batch may have different prefixes. Each piece is padded on its left, the padding is masked, and
    positions count real tokens only.
    """

    def __init__(self, network: Any, *, max_bytes: int = PREFIX_BYTES) -> None:
        self._network, self._max_bytes = network, max_bytes
        self._prefixes: OrderedDict[tuple[int, ...], Past] = OrderedDict()
        self._bytes = 0

    @staticmethod
    def serves(network: Any, longest: int) -> bool:
        """Whether padding inside a text of `longest` tokens leaves the network's answer as it is.

        It does not under a recurrent layer, or under an attention window that the padding would use up.
        """
        arguments = inspect.signature(network.forward).parameters
        config = network.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        windows = (getattr(config, name, None) for name in ("sliding_window", "window_size"))
        return (
            {"position_ids", "logits_to_keep", _cache_name(network)} <= arguments.keys()
            and not getattr(network, "_is_stateful", False)
            and kinds <= {"full_attention", "sliding_attention"}
            and all(not window or longest <= window for window in windows)
        )

    def run(self, rows: Sequence[Row]) -> None:
        prefixes = self._recall([row.prefix for row in rows])
        pieces = [row.rest + row.readout.unread for row in rows]
        readouts, pasts = [], []
        for group in _alike(pieces):
            cache, mask = self._join([prefixes[row] for row in group])
            logits, mask = self._read([pieces[row] for row in group], cache, mask)
            for place, readout in enumerate(rows[row].readout for row in group):
                readout.choose(logits[place])
                if readout.answer is None:
                    readouts.append(readout)
                    pasts.append(_past(cache, mask, place))
        # A pass over a few tokens costs as much as fetching the weights, so all rows go on together.
        cache, mask = self._join(pasts)
        del pasts
        while readouts:
            logits, mask = self._read([readout.unread for readout in readouts], cache, mask)
            readouts, going = _choose(readouts, logits, cache)
            mask = mask[going]

    def _read(self, pieces: Sequence[Sequence[int]], cache: Any, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Add a piece to each row of `cache`. Returns the last logits [B, V] and the longer mask [B, T]."""
        tokens, real = _padded(pieces, self._network.device, left=True)
        mask = torch.cat([mask, real], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._network(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{_cache_name(self._network): cache},
        )
        return output.logits[:, -1], mask

    def _recall(self, prefixes: Sequence[tuple[int, ...]]) -> list[Past]:
        """Each prefix's past, which is read now if it is not kept."""
        new = [prefix for prefix in dict.fromkeys(prefixes) if prefix and prefix not in self._prefixes]
        for group in _alike(new):
            cache, mask = self._join([[] for _ in group])
            _, mask = self._read([new[row] for row in group], cache, mask)
            for place, row in enumerate(group):
                self._prefixes[new[row]] = _past(cache, mask, place)
                self._bytes += sum(part.nbytes for part in self._prefixes[new[row]])
        for prefix in filter(None, prefixes):
            self._prefixes.move_to_end(prefix)
        pasts = [self._prefixes[prefix] if prefix else [] for prefix in prefixes]
        while self._bytes > self._max_bytes:
            self._bytes -= sum(part.nbytes for part in self._prefixes.popitem(last=False)[1])
        return pasts

    def _join(self, pasts: Sequence[Past]) -> tuple[Any, Tensor]:
        """A cache with one past in each row, and its mask [B, T]."""
        lengths = torch.tensor([past[0].shape[1] if past else 0 for past in pasts], dtype=torch.long)
        longest = max(lengths.tolist(), default=0)
        mask = torch.arange(longest, 0, -1) <= lengths[:, None]
        parts = max(pasts, key=len, default=[])
        joined = [part.new_zeros(len(pasts), len(part), longest, part.shape[2]) for part in parts]
        for row, past in enumerate(pasts):
            for whole, part in zip(joined, past, strict=False):
                whole[row, :, -part.shape[1] :] = part
        cache = library().DynamicCache()
        for layer, (keys, values) in enumerate(zip(joined[0::2], joined[1::2], strict=True)):
            cache.update(keys, values, layer)
        return cache, mask.to(self._network.device, torch.long)


class EncoderDecoder:
    """Encodes a batch once, then decodes with a cache. An encoder reads both ways: no prefix is reused."""

    def __init__(self, network: Any) -> None:
        self._network = network

    def run(self, rows: Sequence[Row]) -> None:
        network, cache = self._network, None
        encoded, mask = self._encode([[*row.prefix, *row.rest] for row in rows])
        readouts = [row.readout for row in rows]
        for readout in readouts:
            readout.unread.insert(0, network.generation_config.decoder_start_token_id)
        while readouts:
            # These decoders take no positions, so rows stay in step: each reads one token a pass.
            tokens = torch.tensor([[readout.unread.pop(0)] for readout in readouts], device=network.device)
            output = network(
                encoder_outputs=(encoded,),
                attention_mask=mask,
                decoder_input_ids=tokens,
                use_cache=True,
                **{_cache_name(network): cache},
            )
            cache = getattr(output, _cache_name(network))
            ready = [not readout.unread for readout in readouts]
            readouts, going = _choose(readouts, output.logits[:, -1], cache, ready)
            encoded, mask = encoded[going], mask[going]

    def _encode(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """States [B, T, H] and their mask [B, T]."""
        tokens, mask = _padded(prompts, self._network.device, left=False)
        states: dict[int, Tensor] = {}
        for group in _alike(prompts):
            part = group, slice(len(prompts[group[-1]]))
            output = self._network.get_encoder()(input_ids=tokens[part], attention_mask=mask[part])
            states.update(zip(group, output.last_hidden_state, strict=True))
        return pad_sequence([states[row] for row in range(len(prompts))], batch_first=True), mask


def _alike(pieces: Sequence[Sequence[int]]) -> Iterator[list[int]]:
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


def _cache_name(network: Any) -> str:
    """Releases of `transformers` 5 differ in what they call the key-value cache."""
    return "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"


def _choose(
    readouts: list[Readout], logits: Tensor, cache: Any, ready: Sequence[bool] | None = None
) -> tuple[list[Readout], list[int]]:
    """Let the ready readouts choose, and drop finished rows from `cache`. Returns the rest and their rows."""
    for row, readout in enumerate(readouts):
        if ready is None or ready[row]:
            readout.choose(logits[row])
    going = [row for row, readout in enumerate(readouts) if readout.answer is None]
    if 0 < len(going) < len(readouts):
        cache.batch_select_indices(torch.tensor(going, device=logits.device))
    return [readouts[row] for row in going], going


def _padded(pieces: Sequence[Sequence[int]], device: torch.device, *, left: bool) -> tuple[Tensor, Tensor]:
    """Tokens [B, T], and a mask [B, T] that is 1 on the real ones."""
    tokens = torch.zeros(len(pieces), max(map(len, pieces)), dtype=torch.long)
    mask = torch.zeros_like(tokens)
    for row, piece in enumerate(pieces):
        place = slice(tokens.shape[1] - len(piece), None) if left else slice(len(piece))
        tokens[row, place], mask[row, place] = torch.tensor(piece, dtype=torch.long), 1
    return tokens.to(device), mask.to(device)
