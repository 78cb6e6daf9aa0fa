"""Hugging Face models as this package uses them: frozen, and with its own error."""

from typing import Any

from upswing.lm.loading import Pretrained
from upswing.prompts.models.protocol import ModelError


def pretrained(name: str) -> Pretrained:
    return Pretrained(name, extra="prompts", error=ModelError)


def precision_on(device: str) -> str:
    """Half precision is slow on most CPUs, and its answers depend on how a batch is padded."""
    return "float32" if device == "cpu" else "auto"


def frozen_on(network: Any, device: str) -> Any:
    try:
        return network.to(device).requires_grad_(False)
    except (RuntimeError, AssertionError) as error:
        raise ModelError(f"Cannot put {network.name_or_path!r} on the device {device!r}: {error}. Try cpu.") from None
