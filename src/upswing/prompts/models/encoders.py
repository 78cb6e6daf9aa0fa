"""Frozen text encoders: a Hugging Face model by name, or any callable."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from upswing.base.errors import ConfigError, ShapeError
from upswing.base.guards import require_finite
from upswing.base.imports import require
from upswing.lm.loading import context_length, transformers
from upswing.prompts.models.local import frozen_on, precision_on, pretrained
from upswing.prompts.models.protocol import ModelError

Encoder = Callable[[list[str]], Any]
Features = dict[str, Tensor]  # What the modules of sentence-transformers hand on to one another.
BATCH = 32
TORCH_LAYER = re.compile(r"torch\.nn\.(modules\.\w+\.)?[A-Z]\w*")


class PretrainedEncoder:
    """A Hugging Face model's last states, pooled as its sentence-transformers files say. It loads on first use.

    With no such files, or without `own_pooling`, that is their mean.
    """

    def __init__(self, name: str, device: str = "cpu", *, own_pooling: bool = True) -> None:
        self._name, self._device, self._own_pooling = name, device, own_pooling

    @cached_property
    def _parts(self) -> tuple[Any, Any, "_Pooling"]:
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
        return tokenizer, network, _read_pooling(self._name) if self._own_pooling else _Pooling([_average])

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
            features = {"token_embeddings": states.float().cpu(), "attention_mask": inputs["attention_mask"].cpu()}
            for module in pooling.modules:
                features = module(features)
            vectors.append(features["sentence_embedding"])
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


@dataclass(frozen=True)
class _Pooling:
    """Texts begin with `prompt` and are cut to `max_tokens`. `modules` make one vector of their tokens' states."""

    modules: list[Callable[[Features], Features]]
    prompt: str = ""
    max_tokens: int | None = None


def _read_pooling(name: str) -> _Pooling:
    """What follows the network in the sentence-transformers files of the model `name`.

    `SentenceTransformer(name)` would load the network too, and reads pickled weights. Importing the library also takes
    longer than all the rest of loading, so the mean and the norm, with which most models end, do without it.
    """
    modules: list[Callable[[Features], Features]] = [_average]
    try:
        for entry in _read_json(name, "modules.json") or [{"type": "Pooling", "path": "1_Pooling"}]:
            kind, folder = entry["type"].rpartition(".")[2], entry["path"]
            if kind == "Pooling":
                if not _is_average(_read_json(name, folder, "config.json")):
                    modules[0] = _library_modules().Pooling.load(name, subfolder=folder)
            elif kind == "Dense":
                modules.append(_load_dense(name, folder))
            elif kind == "Normalize":
                modules.append(_normalize)
            elif kind != "Transformer":
                raise ValueError(f"it has a module of the kind {kind}")
        usage = _read_json(name, "config_sentence_transformers.json")
        prompt = (usage.get("prompts") or {}).get(usage.get("default_prompt_name")) or ""
        return _Pooling(modules, prompt, _read_json(name, "sentence_bert_config.json").get("max_seq_length"))
    except (OSError, LookupError, TypeError, ValueError, AttributeError, ImportError, RuntimeError) as error:
        raise ModelError(
            f"Cannot pool as {name!r} asks: {error}. From Python, pass its own SentenceTransformer(...).encode instead."
        ) from None


def _is_average(config: dict[str, Any]) -> bool:
    """Newer configs name their pooling, and older ones have a flag for each kind."""
    if config.get("pooling_mode"):
        return bool(config["pooling_mode"] == "mean")
    return {key for key in config if key.startswith("pooling_mode_") and config[key]} <= {"pooling_mode_mean_tokens"}


def _average(features: Features) -> Features:
    mask = features["attention_mask"][..., None]
    return features | {"sentence_embedding": (features["token_embeddings"] * mask).sum(1) / mask.sum(1).clamp(min=1)}


def _normalize(features: Features) -> Features:
    return features | {"sentence_embedding": normalize(features["sentence_embedding"])}


def _load_dense(name: str, folder: str) -> Any:
    """The library would fall back on pickled weights, and on tanh for an activation that is code from elsewhere."""
    if _find(name, folder, "model.safetensors") is None:
        raise ValueError(f"{folder} has no safetensors weights")
    activation = _read_json(name, folder, "config.json")["activation_function"]
    if not TORCH_LAYER.fullmatch(activation):
        raise ValueError(f"the activation of {folder} is {activation}, which is no layer of torch.nn")
    return _library_modules().Dense.load(name, subfolder=folder).eval()


def _library_modules() -> Any:
    purpose = "An encoder with a pooling of its own"
    return require("sentence_transformers", extra="prompts", purpose=purpose).sentence_transformer.modules


def _read_json(name: str, *parts: str) -> Any:
    file = _find(name, *parts)
    return json.loads(Path(file).read_bytes()) if file else {}


def _find(name: str, *parts: str) -> str | None:
    try:
        return transformers("prompts").utils.cached_file(name, str(PurePosixPath(*parts)))
    except OSError:
        return None
