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
from upswing.lm.loading import context_length
from upswing.prompts.models.pooling import Pooling, read_pooling
from upswing.prompts.models.pretrained import frozen_on, precision_on, pretrained
from upswing.prompts.models.protocol import ModelError

Encoder = Callable[[list[str]], Any]
BATCH = 32


class PretrainedEncoder:
    """A Hugging Face model's last states, pooled as its sentence-transformers files say. It loads on first use.

    With no such files, or without `own_pooling`, that is their mean.
    """

    def __init__(self, name: str, device: str = "cpu", *, own_pooling: bool = True) -> None:
        self._name, self._device, self._own_pooling = name, device, own_pooling

    @cached_property
    def _parts(self) -> tuple[Any, Any, Pooling]:
        source = pretrained(self._name)
        tokenizer, is_t5 = source.tokenizer(), "T5" in type(source.config).__name__
        loader = "AutoModelForTextEncoding" if is_t5 else "AutoModel"
        network = frozen_on(source.network(loader, precision_on(self._device)), self._device)
        if source.config.is_encoder_decoder and not is_t5:
            network = network.get_encoder()
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if self._own_pooling:
            tokenizer.padding_side = "right"
        return tokenizer, network, read_pooling(self._name) if self._own_pooling else Pooling()

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Tensor:
        tokenizer, network, pooling = self._parts
        limit = pooling.max_tokens or context_length(network.config, tokenizer)
        order = torch.tensor([len(text) for text in texts]).argsort(stable=True)
        vectors = []
        for batch in order.split(BATCH):
            try:
                inputs = tokenizer(
                    [pooling.prompt + texts[place] or " " for place in batch],
                    padding=True,
                    truncation=limit is not None,
                    max_length=limit,
                    split_special_tokens=True,
                    return_tensors="pt",
                ).to(network.device)
                states = network(**inputs).last_hidden_state
            except (AttributeError, TypeError, ValueError) as error:
                cause = str(error).partition("\n")[0].rstrip(".")
                raise ModelError(f"{self._name!r} cannot embed text: {cause}. Choose a text encoder.") from None
            vectors.append(pooling(states.float().cpu(), inputs["attention_mask"].cpu()))
        return torch.cat(vectors)[order.argsort()]


def as_encoder(encoder: str | Encoder, device: str = "cpu", *, own_pooling: bool = True) -> Encoder:
    if isinstance(encoder, str):
        return PretrainedEncoder(encoder, device, own_pooling=own_pooling)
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
