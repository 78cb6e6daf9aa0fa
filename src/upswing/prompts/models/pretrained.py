"""Loads from the Hugging Face Hub or a folder, without running any code that is stored there."""

from types import ModuleType
from typing import Any

from upswing.base.extras import require
from upswing.prompts.models.protocol import ModelError

# Tokenizers without a limit report a huge number in its place.
NO_LIMIT = 10**9


def library() -> ModuleType:
    return require("transformers", extra="prompts", purpose="A Hugging Face model")


def load_part(loader: str, name: str, **options: Any) -> Any:
    """What the class `loader`, such as `AutoTokenizer`, finds under `name`."""
    try:
        return getattr(library(), loader).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"Cannot load {name!r}: {cause}. Give the name of a model on the Hugging Face Hub, or its folder."
        ) from None


def load_network(loader: str, name: str, device: str) -> Any:
    """The frozen network, with dropout off. Pickled weights are refused."""
    logging = library().utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        # Half precision is slow on most CPUs, and its answers depend on how a batch is padded.
        dtype = "float32" if device == "cpu" else "auto"
        network = load_part(loader, name, use_safetensors=True, dtype=dtype)
    finally:
        if had_bars:
            logging.enable_progress_bar()
    try:
        return network.to(device).eval().requires_grad_(False)
    except (RuntimeError, AssertionError) as error:
        raise ModelError(f"Cannot put {name!r} on the device {device!r}: {error}. Try cpu.") from None


def context_length(config: Any, tokenizer: Any) -> int | None:
    """The most tokens that the network reads, where it or its tokenizer says so."""
    limits = (getattr(config, "max_position_embeddings", None), tokenizer.model_max_length)
    return min((limit for limit in limits if limit and 0 < limit < NO_LIMIT), default=None)
