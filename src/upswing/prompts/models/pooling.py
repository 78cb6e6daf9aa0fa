"""How a sentence-transformers model makes one vector of its tokens' states, read from its files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from upswing.lm.loading import transformers
from upswing.prompts.models.protocol import ModelError

# In the order in which several are joined. Older configs have a flag for each, and newer ones name them.
FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}


@dataclass(frozen=True)
class Pooling:
    """Texts begin with `prompt` and are cut to `max_tokens`. `layers` follow the pooling."""

    modes: tuple[str, ...] = ("mean",)
    layers: tuple[Callable[[Tensor], Tensor], ...] = ()
    prompt: str = ""
    max_tokens: int | None = None

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        """Vectors [B, D] from `states` [B, T, H], where `mask` [B, T] is 0 on the padding at the end."""
        vectors = torch.cat([_pooled(mode, states, mask[..., None]) for mode in self.modes], dim=1)
        for layer in self.layers:
            vectors = layer(vectors)
        return vectors


def read_pooling(name: str) -> Pooling:
    """That of the model or folder `name`, and the mean for one that names none."""
    modes, layers = Pooling.modes, list[Callable[[Tensor], Tensor]]()
    try:
        for module in _json(name, "modules.json") or [{"type": "Pooling", "path": "1_Pooling"}]:
            kind, folder = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
            if kind == "Pooling":
                modes = _modes(_json(name, folder / "config.json") or {"pooling_mode": "mean"})
            elif kind == "Dense":
                layers.append(_dense(name, folder))
            elif kind == "Normalize":
                layers.append(nn.functional.normalize)
            elif kind != "Transformer":
                raise ValueError(f"it has a module of the kind {kind}")
        usage = _json(name, "config_sentence_transformers.json") or {}
        prompt = (usage.get("prompts") or {}).get(usage.get("default_prompt_name")) or ""
        limit = (_json(name, "sentence_bert_config.json") or {}).get("max_seq_length")
    except (OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"Cannot pool as {name!r} asks: {error}. From Python, pass its own SentenceTransformer(...).encode instead."
        ) from None
    return Pooling(modes, tuple(layers), prompt, limit)


def _pooled(mode: str, states: Tensor, real: Tensor) -> Tensor:
    count = real.sum(1).clamp(min=1)
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), count[:, 0] - 1]
    if mode == "max":
        return states.masked_fill(real == 0, -torch.inf).amax(1)
    if mode == "weightedmean":
        weights = real * real.cumsum(1)
        return (states * weights).sum(1) / weights.sum(1).clamp(min=1)
    return (states * real).sum(1) / (count if mode == "mean" else count.sqrt())


def _modes(config: dict[str, Any]) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [mode for mode, flag in FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = (named,) if isinstance(named, str) else tuple(named)
    if not modes or not set(modes) <= FLAGS.keys():
        raise ValueError(f"its pooling mode is {named!r}")
    return modes


def _dense(name: str, folder: PurePosixPath) -> nn.Module:
    config, file = _json(name, folder / "config.json"), _file(name, folder / "model.safetensors")
    if file is None:
        raise ValueError(f"{folder} has no safetensors weights")
    linear = nn.Linear(config["in_features"], config["out_features"], bias=config["bias"], device="meta")
    weights = {key.removeprefix("linear."): value.float() for key, value in safetensors.torch.load_file(file).items()}
    linear.load_state_dict(weights, assign=True)
    return nn.Sequential(linear, ACTIVATIONS[config["activation_function"].rpartition(".")[2]]())


def _json(name: str, path: str | PurePosixPath) -> Any:
    file = _file(name, path)
    return None if file is None else json.loads(Path(file).read_bytes())


def _file(name: str, path: str | PurePosixPath) -> str | None:
    # The flags are those that transformers sets for its own optional files, so that it works offline.
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return transformers("prompts").utils.cached_file(name, str(path), **optional)
