"""Frozen text encoders: a Hugging Face model by name, or any callable."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from upswing.base.errors import ConfigError, ShapeError
from upswing.base.guards import require_finite
from upswing.prompts.models.pretrained import context_length, load_network, load_part

Encoder = Callable[[list[str]], Any]
BATCH = 32


class PretrainedEncoder:
    """The mean of a Hugging Face encoder's last states over a text's tokens. It loads on first use."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        self._name, self._device = name, device

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        return load_part("AutoTokenizer", self._name), load_network("AutoModel", self._name, self._device)

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Tensor:
        tokenizer, network = self._parts
        limit = context_length(network.config, tokenizer)
        order = torch.tensor([len(text) for text in texts]).argsort(stable=True)
        means = []
        for batch in order.split(BATCH):
            inputs = tokenizer(
                [texts[place] for place in batch],
                padding=True,
                truncation=limit is not None,
                max_length=limit,
                split_special_tokens=True,
                return_tensors="pt",
            ).to(network.device)
            real = inputs["attention_mask"].unsqueeze(-1)
            means.append((network(**inputs).last_hidden_state * real).sum(1) / real.sum(1).clamp(min=1))
        return torch.cat(means).cpu()[order.argsort()]


def as_encoder(encoder: str | Encoder, device: str = "cpu") -> Encoder:
    if isinstance(encoder, str):
        return PretrainedEncoder(encoder, device)
    if not callable(encoder):
        raise ConfigError(f"encoder must be a model's name or a callable, not {encoder!r}.")
    return encoder


def embed(encoder: Encoder, texts: Sequence[str]) -> Tensor:
    """Unit vectors [len(texts), D]. The encoder sees each distinct text once."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    distinct = list(places)
    with torch.no_grad():
        result = encoder(distinct)
    try:
        vectors = result if isinstance(result, Tensor) else torch.from_numpy(np.array(result, dtype=np.float32))
    except (TypeError, ValueError):
        raise ShapeError("The encoder must return numbers: one vector for each text, all of one length.") from None
    if vectors.ndim != 2 or len(vectors) != len(distinct) or not vectors.shape[1]:
        raise ShapeError(
            f"The encoder returned shape {list(vectors.shape)} for a list of {len(distinct):,} texts. "
            f"It must return one vector for each: [{len(distinct)}, D]."
        )
    vectors = vectors.detach().to("cpu", torch.float32)
    require_finite(
        vectors.numpy(),
        lambda value, at: f"The encoder gave {value} for {distinct[at[0]]!r}. Check the encoder.",
    )
    return normalize(vectors, dim=1)[[places[text] for text in texts]]
