"""Loads from the Hugging Face Hub or a folder. What is stored there is data: no code runs, and nothing is unpickled."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from upswing.base.errors import ConfigError, UpswingError
from upswing.base.imports import require

NO_LIMIT = 10**9  # Tokenizers without a limit report a huge number in its place.
OTHER_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice|MaskedLM)$")


def transformers(extra: str = "tune") -> ModuleType:
    return require("transformers", extra=extra, purpose="A Hugging Face model")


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


class Pretrained:
    """The parts of the model `name`, each read when it is asked for. What cannot be read raises `error`.

    `extra` is the one that installs transformers. `own_pickles` admits pickled weights that are on this machine
    already, of which torch reads only the tensors.
    """

    def __init__(
        self,
        name: str | PathLike[str],
        *,
        extra: str = "tune",
        error: type[UpswingError] = ConfigError,
        own_pickles: bool = False,
    ) -> None:
        self.name, self._error, self._own_pickles = str(name), error, own_pickles
        self._library = transformers(extra)
        if (self.name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
            raise self._refusal("there is no such folder.")

    @cached_property
    def config(self) -> Any:
        config = self._load("AutoConfig")
        if kernel := _hub_kernel(config):
            raise self._refusal(f"its config.json asks for the code of {kernel!r}. Remove that setting.")
        return config

    def tokenizer(self, **options: Any) -> Any:
        # Mistral's own tokenizer, which is preferred once it is installed, tells neither its tokens nor a template.
        tokenizer = self._load("AutoTokenizer", mistral_format=False, **options)
        # Without its files, transformers makes one that knows only the special tokens.
        if len(tokenizer) < len(tokenizer.all_special_ids) + 2:
            raise self._refusal("it has no tokenizer. Save one beside the model, with tokenizer.save_pretrained.")
        return tokenizer

    def network(self, loader: str, dtype: torch.dtype | str, *, role: str | None = None) -> Any:
        """What the class `loader`, such as `AutoModel`, finds, with dropout off.

        transformers draws at random any weight that it lacks, which is refused where the network has a `role`.
        """
        if file := self._named_pickle():
            raise self._refusal(f"its weights are in {file}, which is a pickle. Save them as safetensors.")
        options = {"dtype": dtype, "output_loading_info": True}
        try:
            network, report = self._load(loader, use_safetensors=True, **options)
        except self._error:
            if not self._own_pickles:
                raise
            network, report = self._load(loader, local_files_only=True, weights_only=True, **options)
        if role and report["missing_keys"]:
            raise self._error(f"{self.name} is not a trained {role}: it has no {min(report['missing_keys'])}.")
        return network.eval()

    def language_model(self, dtype: torch.dtype | str) -> Any:
        """A causal model or an encoder-decoder, with the output layer that it was trained with."""
        library, config = self._library, self.config
        loader, known = "AutoModelForCausalLM", library.MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder:
            loader, known = "AutoModelForSeq2SeqLM", library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        saved_as = next(iter(config.architectures or ()), config.model_type)
        if type(config) not in known or OTHER_HEAD.search(saved_as):
            kind = "a masked language model" if saved_as.endswith("MaskedLM") else "no model with a head for text"
            raise self._error(f"{self.name} is {kind} ({saved_as}), so it cannot write. Give a causal model.")
        return self.network(loader, dtype, role="language model with a head")

    def file(self, name: str) -> Path | None:
        """Where one of its files lies, or None if it has none of that name."""
        try:
            found = self._library.utils.cached_file(self.name, name)
        except OSError:
            return None
        return Path(found) if found else None

    def _load(self, loader: str, **options: Any) -> Any:
        try:
            with without_bars():
                return getattr(self._library, loader).from_pretrained(self.name, trust_remote_code=False, **options)
        except (OSError, ValueError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            advice = "Give the name of a model on the Hugging Face Hub, or its folder."
            if "safetensors" in cause:
                advice = "Pickled weights are not read. If you trust them, load them yourself and save_pretrained."
            raise self._refusal(f"{cause}. {advice}") from None

    def _named_pickle(self) -> str | None:
        """transformers reads a file that a config, an index or an adapter names, whatever `use_safetensors` says."""
        entry = getattr(self.config, "transformers_weights", None)
        files = [entry] if entry else []
        if index := self.file(entry if entry and entry.endswith(".json") else "model.safetensors.index.json"):
            try:
                files = list(json.loads(index.read_bytes())["weight_map"].values())
            except (ValueError, LookupError, TypeError, AttributeError):
                raise self._refusal(f"its {index.name} is damaged.") from None
            files += [entry] if entry and not entry.endswith(".json") else []
        if self.file("adapter_config.json") and not self.file("adapter_model.safetensors"):
            files.append("adapter_model.bin")
        return next((file for file in files if not str(file).endswith(".safetensors")), None)

    def _refusal(self, cause: str) -> UpswingError:
        return self._error(f"Cannot load {self.name!r}: {cause}")


def _hub_kernel(config: Any) -> str | None:
    """The repository from which a config, or one inside it, would have transformers fetch and run a kernel."""
    named = [str(value) for key, value in vars(config).items() if "_implementation" in key and "/" in str(value)]
    inner = [_hub_kernel(value) for value in vars(config).values() if hasattr(value, "sub_configs")]
    return next(filter(None, named + inner), None)


def save_pretrained(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write both for `from_pretrained`. A failure is an `OSError`."""
    # transformers loads generation configs that it refuses to save, such as a temperature without do_sample.
    settings, model.generation_config = model.generation_config, transformers().GenerationConfig()
    try:
        with without_bars():
            model.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    tokenizer.save_pretrained(folder)


def text_config(config: Any) -> Any:
    """The part of a config that is about text, where the model also sees or hears."""
    return config if config.is_encoder_decoder else config.get_text_config()


def context_length(config: Any, tokenizer: Any = None) -> int | None:
    """The most tokens that the network reads, where its config or the `tokenizer` says so."""
    config = text_config(getattr(config, "encoder", config))
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    if tokenizer is not None:
        limits.append(tokenizer.model_max_length)
    return min((limit for limit in limits if limit and 0 < limit < NO_LIMIT), default=None)


def fuse_activations(model: nn.Module) -> None:
    """GPT-2 and T5 spell GELU as eight operations, which take a sixth of their time on a CPU."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "NewGELUActivation":
            model.set_submodule(name, nn.GELU("tanh"))


def fingerprint(model: nn.Module, rounded_to: torch.dtype = torch.float32) -> str:
    """A digest of a spread of values from every weight."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        some = weight.detach().flatten()[:: 1 + weight.numel() // 256]
        digest.update(some.cpu().to(rounded_to).float().numpy().tobytes())
    return digest.hexdigest()
