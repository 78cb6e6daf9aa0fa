"""Where a model and its tokenizer come from: the Hugging Face Hub, a folder, or the caller's memory."""

import copy
import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from upswing.base.errors import ConfigError
from upswing.base.extras import require
from upswing.runs.storage import writing


def transformers() -> ModuleType:
    return require("transformers", extra="tune", purpose="Tuning a language model")


@contextmanager
def without_bars() -> Iterator[None]:
    logging = transformers().utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


def from_pretrained(loader: str, name: str, **options: Any) -> Any:
    """What the class `loader`, such as `AutoTokenizer`, finds under `name`. No code that is stored there runs."""
    if (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
        raise ConfigError(f"Cannot load {name!r}: there is no such folder.")
    try:
        with without_bars():
            return getattr(transformers(), loader).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"Cannot load {name!r}: {cause}. Give the name of a model on the Hugging Face Hub, or its folder."
        ) from None


def lasting_name(name: str | PathLike[str]) -> str:
    """A name that finds the same model from any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)


class ModelSource:
    """The model that tuning starts from. Its tokenizer and config are read at once, and its weights only on demand.

    `name` is None unless it finds both the model and the tokenizer again.
    """

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if isinstance(model, str | PathLike):
            self._model = lasting_name(model)
            if (Path(self._model) / "metrics.jsonl").exists():
                raise ConfigError(
                    f"{model} is a run folder. A tuned model is in its subfolder model/, and a small generator is "
                    "tuned by upswing text steer."
                )
            self.config = from_pretrained("AutoConfig", self._model)
        elif hasattr(model, "peft_config"):
            raise ConfigError("The model has adapters already. Give model.merge_and_unload(), and set lora_rank.")
        elif isinstance(model, transformers().PreTrainedModel) and model.get_output_embeddings() is not None:
            self._model, self.config = model, model.config
        else:
            raise ConfigError(
                "model must be a Hugging Face name, a folder or what AutoModelForCausalLM loaded, not a "
                f"{type(model).__name__}. A small generator is tuned by upswing.text.steer."
            )
        if self.config.is_encoder_decoder:
            raise ConfigError(f"{self.config.model_type} is an encoder-decoder. Give a causal model, such as GPT-2.")
        self.name = self._model if isinstance(self._model, str) and tokenizer is None else None
        tokenizer = (self.name or model.name_or_path) if tokenizer is None else tokenizer
        if tokenizer == "":
            raise ConfigError("The model does not say where it came from. Give its tokenizer too: tokenizer=...")
        is_name = isinstance(tokenizer, str | PathLike)
        self.tokenizer = from_pretrained("AutoTokenizer", str(tokenizer)) if is_name else tokenizer

    def load(self, dtype: torch.dtype) -> Any:
        """A model of the caller's own, which may be changed. One that is in memory keeps its precision."""
        if isinstance(self._model, str):
            return from_pretrained("AutoModelForCausalLM", self._model, dtype=dtype).eval()
        return copy.deepcopy(self._model).eval()

    def packed(self) -> dict[str, Any]:
        """The model's and the tokenizer's files as a checkpoint's tree, for a run that has no name to keep."""
        model = self.load(torch.float32) if isinstance(self._model, str) else self._model
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder, without_bars():
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            files = {path.name: np.fromfile(path, np.uint8) for path in Path(folder).iterdir() if path.is_file()}
        return {"files": files, "frozen": [name for name, w in model.named_parameters() if not w.requires_grad]}

    @classmethod
    def unpacked(cls, tree: Mapping[str, Any]) -> "ModelSource":
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for name, content in tree["files"].items():
                content.tofile(Path(folder, Path(name).name))
            saved = cls(folder)
            model = saved.load(torch.float32)
        for name in tree["frozen"]:
            model.get_parameter(name).requires_grad_(False)
        return cls(model, saved.tokenizer)


def fingerprint(model: nn.Module) -> str:
    """A digest of some of every weight, the same in either precision."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        some = weight.detach().flatten()[:: 1 + weight.numel() // 256]
        digest.update(some.cpu().bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]
