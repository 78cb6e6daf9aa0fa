"""Where a model and its tokenizer come from: the Hugging Face Hub, a folder, or the caller's memory."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from upswing.base.errors import ConfigError
from upswing.lm.chat import Messages
from upswing.lm.codec import Codec
from upswing.lm.loading import Pretrained, fingerprint, save_pretrained, transformers
from upswing.runs.storage import writing


class Conventions(NamedTuple):
    """How a run reads and writes text. Runs whose config names no `version` have the first."""

    version: int = 2
    own_pickles: bool = False

    @property
    def are_first(self) -> bool:
        return self.version == 1


LATEST = Conventions()


class FirstVersionCodec(Codec):
    """The tokens and texts of the first conventions. A model that was tuned on them goes on with them."""

    def encode(self, text: str, *, markup: bool = False) -> list[int]:
        return list(self.tokenizer(text, verbose=False)["input_ids"]) or super().encode("")

    def encode_chat(self, messages: Messages) -> list[int]:
        goes_on = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
        assert self.template is not None
        return self.spell(self.template.apply(messages, **options), markup=True)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def _turn_ends(self) -> set[int]:
        return set()


def absolute_name(name: str | PathLike[str]) -> str:
    """A name that finds the same model from any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)


class ModelSource:
    """The model that tuning starts from. Its tokenizer and config are read at once, and its weights only on demand.

    `name` is None unless it finds both the model and the tokenizer again.
    """

    def __init__(self, model: Any, tokenizer: Any = None, conventions: Conventions = LATEST) -> None:
        self.conventions = conventions
        self._model: Any
        if isinstance(model, str | PathLike):
            if Path(model, "metrics.jsonl").exists():
                raise ConfigError(
                    f"{model} is a run folder. A tuned model is in its subfolder model/, and a small generator is "
                    "tuned by upswing text steer."
                )
            self._model = Pretrained(absolute_name(model), own_pickles=conventions.own_pickles)
            self.config = self._model.config
        elif hasattr(model, "peft_config"):
            raise ConfigError("The model has adapters already. Give model.merge_and_unload(), and set lora_rank.")
        elif isinstance(model, transformers().PreTrainedModel) and model.get_output_embeddings() is None:
            raise ConfigError(f"A {type(model).__name__} has no head for text. Load it with AutoModelForCausalLM.")
        elif isinstance(model, transformers().PreTrainedModel):
            self._model, self.config = model, model.config
        else:
            raise ConfigError(
                "model must be a Hugging Face name, a folder or what AutoModelForCausalLM loaded, not a "
                f"{type(model).__name__}. A small generator is tuned by upswing.text.steer."
            )
        if self.config.is_encoder_decoder:
            raise ConfigError(f"{self.config.model_type} is an encoder-decoder. Give a causal model, such as GPT-2.")
        self.name = self._model.name if isinstance(self._model, Pretrained) and tokenizer is None else None
        tokenizer = (self.name or model.name_or_path) if tokenizer is None else tokenizer
        if tokenizer == "":
            raise ConfigError("The model does not say where it came from. Give its tokenizer too: tokenizer=...")
        is_name = isinstance(tokenizer, str | PathLike)
        codec = FirstVersionCodec if conventions.are_first else Codec
        self.codec = codec(Pretrained(tokenizer).tokenizer() if is_name else tokenizer)

    def load(self, dtype: torch.dtype) -> Any:
        """A model of the caller's own, which may be changed. One that is in memory keeps its precision."""
        if isinstance(self._model, Pretrained):
            return self._model.language_model(dtype)
        return copy.deepcopy(self._model).eval()

    def packed(self) -> dict[str, Any]:
        """The model's and the tokenizer's files as a checkpoint's tree, for a run that has no name to keep."""
        model = self.load(torch.float32) if isinstance(self._model, Pretrained) else self._model
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
            save_pretrained(model, self.codec.tokenizer, Path(folder))
            files = {path.name: np.fromfile(path, np.uint8) for path in Path(folder).iterdir() if path.is_file()}
        return {"files": files, "frozen": [name for name, w in model.named_parameters() if not w.requires_grad]}

    @classmethod
    def unpacked(cls, tree: Mapping[str, Any], conventions: Conventions) -> "ModelSource":
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for name, content in tree["files"].items():
                content.tofile(Path(folder, Path(name).name))
            saved = cls(folder)
            model = saved.load(torch.float32)
        for name in tree["frozen"]:
            model.get_parameter(name).requires_grad_(False)
        return cls(model, saved.codec.tokenizer, conventions)


def start_fingerprint(model: nn.Module) -> str:
    """What a run knows its starting model by. It is the same in either precision."""
    return fingerprint(model, torch.bfloat16)[:16]
