"""Where a model and its tokenizer come from: the Hugging Face Hub, a folder, or the caller's memory."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from upswing.base.errors import ConfigError
from upswing.lm.chat import Messages, Tools
from upswing.lm.codec import Codec
from upswing.lm.loading import Pretrained, fingerprint, save_pretrained, transformers
from upswing.runs.storage import writing
from upswing.text.tuning import adapters
from upswing.text.tuning.adapters import Adapter, with_new_adapters, without_adapters


class Conventions(NamedTuple):
    """How a run reads and writes text, and gives its model back. A config that names no `version` has the first."""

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

    def encode_chat(self, messages: Messages, tools: Tools = None) -> list[int]:
        goes_on = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
        assert self.template is not None
        return self.spell(self.template.apply(messages, **options), markup=True)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    @property
    def lead(self) -> str:
        return ""

    @cached_property
    def _turn_ends(self) -> set[int]:
        return set()


def absolute_name(name: str | PathLike[str]) -> str:
    """A name that finds the same model from any working folder."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)


class ModelSource:
    """The model that tuning starts from. Its tokenizer and config are read at once, and its weights only on demand.

    A model that comes with an `adapter` is held as that adapter and the plain model under it.
    """

    def __init__(
        self, model: Any, tokenizer: Any = None, conventions: Conventions = LATEST, adapter: Adapter | None = None
    ) -> None:
        self.conventions, self.adapter, self._has_own_tokenizer = conventions, adapter, tokenizer is not None
        self._model: Any
        if isinstance(model, str | PathLike):
            if Path(model, "metrics.jsonl").exists():
                raise ConfigError(
                    f"{model} is a run folder. A tuned model is in its subfolder model/, and a small generator is "
                    "tuned by upswing text steer."
                )
            self._model = Pretrained(absolute_name(model), own_pickles=conventions.own_pickles)
            if not conventions.are_first and (found := Adapter.in_folder(self._model)):
                tokenizer = self._open_adapter(found, tokenizer)
        elif hasattr(model, "peft_config"):
            self.adapter, self._model = Adapter.of(model), without_adapters(model)
        elif isinstance(model, transformers().PreTrainedModel):
            self._model = model
        else:
            raise ConfigError(
                "model must be a Hugging Face name, a folder or what AutoModelForCausalLM loaded, not a "
                f"{type(model).__name__}. A small generator is tuned by upswing.text.steer."
            )
        self.config, self.is_named = self._model.config, isinstance(self._model, Pretrained)
        if not self.is_named and self._model.get_output_embeddings() is None:
            raise ConfigError(
                f"A {type(self._model).__name__} has no head for text. Load it with AutoModelForCausalLM."
            )
        if self.config.is_encoder_decoder:
            raise ConfigError(f"{self.config.model_type} is an encoder-decoder. Give a causal model, such as GPT-2.")
        if tokenizer is None:
            tokenizer = self._model.name if self.is_named else self._model.name_or_path
        if tokenizer == "":
            raise ConfigError("The model does not say where it came from. Give its tokenizer too: tokenizer=...")
        is_name = isinstance(tokenizer, str | PathLike)
        codec = FirstVersionCodec if conventions.are_first else Codec
        self.codec = codec(Pretrained(tokenizer).tokenizer() if is_name else tokenizer)

    @cached_property
    def name(self) -> str | None:
        """A name that finds the model again. One that is in memory has it only while it is as it was loaded."""
        if self.is_named:
            return str(self._model.name)
        name = absolute_name(self._model.name_or_path)
        try:
            source = Pretrained(name) if self._model.name_or_path else None
            if source is None or source.file(adapters.CONFIG):
                return None
            return name if _are_equal(source.language_model(torch.float32), self._model) else None
        except ConfigError:
            return None

    def load(self, dtype: torch.dtype, rank: int | None = None) -> tuple[Any, Any, str]:
        """A model of the caller's own, the peft model around it if `rank`, and what a run knows the plain model by.

        One that is in memory keeps its precision. The fingerprint is the same in any.
        """
        model = self._model.language_model(dtype) if self.is_named else copy.deepcopy(self._model).eval()
        known_by = fingerprint(model, torch.bfloat16)[:16]
        with torch.random.fork_rng(devices=[], enabled=self.adapter is not None):
            adapted = self.adapter.attached_to(model) if self.adapter else rank and with_new_adapters(model, rank)
        return model, adapted or None, known_by

    def with_adapter(self, adapter: Adapter) -> "ModelSource":
        source = copy.copy(self)
        source.adapter = adapter
        return source

    def packed(self, *, by_name: bool) -> dict[str, Any]:
        """What a run must keep to start from here again, as a checkpoint's tree. It may know the model `by_name`."""
        tree: dict[str, Any] = {"model": None, "tokenizer": None, "adapter": self.adapter and self.adapter._asdict()}
        if not by_name:
            frozen = [name for name, weight in self._model.named_parameters() if not weight.requires_grad]
            files = _files_of(partial(save_pretrained, self._model, self.codec.tokenizer))
            tree["model"] = {"files": files, "frozen": frozen}
        elif self._has_own_tokenizer or not self.is_named:
            tree["tokenizer"] = _files_of(self.codec.tokenizer.save_pretrained)
        return tree

    @classmethod
    def unpacked(cls, name: str | None, tree: Mapping[str, Any], conventions: Conventions) -> "ModelSource":
        model, tokenizer = name, None
        if name is None:
            with _folder_of(tree["model"]["files"]) as folder:
                saved = cls(folder)
                model, tokenizer = saved.load(torch.float32)[0], saved.codec.tokenizer
                for frozen in tree["model"]["frozen"]:
                    model.get_parameter(frozen).requires_grad_(False)
                model.name_or_path = model.config.name_or_path = ""
        elif tree.get("tokenizer"):
            with _folder_of(tree["tokenizer"]) as folder:
                tokenizer = Pretrained(folder).tokenizer()
        adapter = Adapter(**tree["adapter"]).checked("The run") if tree.get("adapter") else None
        return cls(model, tokenizer, conventions, adapter)

    def _open_adapter(self, adapter: Adapter, tokenizer: Any) -> Any:
        """Go on to the model under it. Returns the tokenizer to use, which may lie beside the adapter."""
        folder, base = self._model, adapter.config.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ConfigError(
                f"The adapter in {folder.name} does not name its model. Load that yourself, and give "
                "PeftModel.from_pretrained(model, folder)."
            )
        self.adapter, self._model = adapter, Pretrained(absolute_name(base))
        if self._model.file(adapters.CONFIG):
            raise ConfigError(f"The adapter in {folder.name} names {base} as its model, and that is an adapter too.")
        if tokenizer is None and folder.file("tokenizer_config.json"):
            self._has_own_tokenizer = True
            return folder.name
        return tokenizer


def _are_equal(saved: Any, model: Any) -> bool:
    """Whether `model` is the `saved` one, with not one weight rounded."""
    theirs, ours = saved.state_dict(), model.state_dict()
    incidental = {"dtype": None, "_name_or_path": None, "use_cache": None}
    configs = [each.config.to_dict() | incidental for each in (saved, model)]
    if configs[0] != configs[1] or saved.generation_config != model.generation_config or theirs.keys() != ours.keys():
        return False
    return all(torch.equal(theirs[name], weight.to(theirs[name])) for name, weight in ours.items())


def _files_of(write: Callable[[Path], Any]) -> dict[str, np.ndarray]:
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        return {path.name: np.fromfile(path, np.uint8) for path in Path(folder).iterdir() if path.is_file()}


@contextmanager
def _folder_of(files: Mapping[str, np.ndarray]) -> Iterator[str]:
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in files.items():
            content.tofile(Path(folder, Path(name).name))
        yield folder
