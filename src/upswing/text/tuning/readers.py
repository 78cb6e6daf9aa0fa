"""Two ways to run a causal model over prompts and what follows them. Tensors have rows first, as in transformers."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


class Reader(Protocol):
    """Rows of text that grow. Features are whatever `network` gives for a position: hidden states or logits."""

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """The features `[P, F]` after each prompt."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. One may be named several times."""

    def extend(self, tokens: Tensor) -> Tensor:
        """The features `[N, T, F]` after each of `tokens [N, T]`."""


class CachedReader:
    """Reads each token once, through the model's own cache. Gradients flow through the cache to the prompt."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._network, self._device = network, device
        accepted = inspect.signature(network.forward).parameters
        # transformers has had three names for it.
        self._name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self._takes_positions = "position_ids" in accepted
        self.cache: Any = None

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        padded = _padded(prompts, self._device, side="left")
        self._mask = padded >= 0
        return self._read(padded.clamp(min=0))[:, -1]

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def extend(self, tokens: Tensor) -> Tensor:
        self._mask = nn.functional.pad(self._mask, (0, tokens.shape[1]), value=True)
        return self._read(tokens)

    def _read(self, tokens: Tensor) -> Tensor:
        options = {self._name: self.cache, "attention_mask": self._mask.long()}
        if self._takes_positions:
            options["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._network(input_ids=tokens, use_cache=True, return_dict=True, **options)
        self.cache = output[self._name]
        return output[0]


class PlainReader:
    """The plain twin: it reads everything again each time, padded on the right, which any causal model can."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._network, self._device = network, device

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        padded = _padded(prompts, self._device, side="right")
        self._tokens, self._lengths = padded.clamp(min=0), (padded >= 0).sum(1, keepdim=True)
        return self._read(self._lengths - 1)[:, 0]

    def select(self, rows: Tensor) -> None:
        self._tokens, self._lengths = self._tokens[rows], self._lengths[rows]

    def extend(self, tokens: Tensor) -> Tensor:
        places = self._lengths + torch.arange(tokens.shape[1], device=self._device)
        self._tokens = nn.functional.pad(self._tokens, (0, tokens.shape[1])).scatter(1, places, tokens)
        self._lengths = self._lengths + tokens.shape[1]
        return self._read(places)

    def _read(self, places: Tensor) -> Tensor:
        options = {"attention_mask": torch.ones_like(self._tokens), "use_cache": False, "return_dict": True}
        return self._network(input_ids=self._tokens, **options)[0].take_along_dim(places[..., None], dim=1)


def _padded(prompts: Sequence[Sequence[int]], device: torch.device, *, side: str) -> Tensor:
    rows = [torch.tensor(ids, device="cpu") for ids in prompts]
    return pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side).to(device)
