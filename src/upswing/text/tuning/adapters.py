"""LoRA adapters apart from their model: new ones, those of a folder or a loaded model, and saving them for peft."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from upswing.base.errors import ConfigError
from upswing.base.imports import require
from upswing.lm.loading import Pretrained

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."


def peft() -> ModuleType:
    return require("peft", extra="tune", purpose="LoRA")


class Adapter(NamedTuple):
    """`config` is what peft keeps in its JSON file, and `weights` are named as in the file beside that."""

    config: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def in_folder(cls, source: Pretrained) -> "Adapter | None":
        """None if `source` is a whole model."""
        if (config := source.file(CONFIG)) is None:
            return None
        if (weights := source.file(WEIGHTS)) is None:
            raise ConfigError(f"{source.name} has no {WEIGHTS}. Pickled weights are not read: save it as safetensors.")
        try:
            return cls(dict(json.loads(config.read_bytes())), load_file(weights)).checked(source.name)
        except (OSError, TypeError, ValueError, SafetensorError) as error:
            raise ConfigError(f"The adapter in {source.name} is damaged: {error}") from None

    @classmethod
    def of(cls, model: Any) -> "Adapter":
        """A copy of the one that is active in a `PeftModel`, or in a model to which transformers added it."""
        names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
        if len(names) != 1:
            raise ConfigError(f"The model has {len(names)} active adapters. Choose one with set_adapter.")
        config = json.loads(json.dumps(model.peft_config[names[0]].to_dict(), default=sorted))
        # Some ways of starting an adapter change the model's own weights, and that must not happen twice.
        adapter = cls(config | {"init_lora_weights": True}, {}).checked("The model")
        state = peft().get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=False)
        copies = {PREFIX + name.removeprefix(PREFIX): weight.detach().cpu().clone() for name, weight in state.items()}
        return adapter._replace(weights=copies)

    def checked(self, owner: str) -> "Adapter":
        if self.config.get("peft_type") != "LORA" or "r" not in self.config:
            raise ConfigError(f"{owner} has an adapter of the kind {self.config.get('peft_type')}. Only LoRA is tuned.")
        if self.config.get("megatron_config"):
            raise ConfigError(f"{owner} has an adapter whose megatron_config would import code. Remove that setting.")
        return self

    def attached_to(self, model: Any) -> Any:
        """A peft model around `model`, whose own layers gain these adapters."""
        settings = self.config | {"inference_mode": False, "base_model_name_or_path": None}
        try:
            adapted = peft().get_peft_model(model, peft().LoraConfig.from_peft_type(**settings)).eval()
            missing = (
                peft().get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - self.weights.keys()
            )
            unused = peft().set_peft_model_state_dict(adapted, dict(self.weights)).unexpected_keys
        except (ValueError, RuntimeError, KeyError) as error:
            raise ConfigError(f"The adapter does not fit its model: {str(error)[:300]}") from None
        if missing or unused:
            raise ConfigError(f"The adapter does not fit its model: only one of them has {min(missing or unused)}.")
        return adapted

    def save(self, folder: Path, base: str | None) -> None:
        """`base` names the model that it goes on. A failure is an `OSError`."""
        config = self.config | {"base_model_name_or_path": base, "inference_mode": True}
        (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        try:
            save_file(
                {name: weight.contiguous() for name, weight in self.weights.items()}, folder / WEIGHTS, {"format": "pt"}
            )
        except SafetensorError as error:
            raise OSError(str(error)) from error


def without_adapters(model: Any) -> Any:
    """A copy of the plain model inside one that has adapters."""
    model = copy.deepcopy(model.get_base_model() if isinstance(model, peft().PeftModel) else model)
    wrapped: Mapping[str, Any] = dict(model.named_modules())
    for name, module in reversed(list(wrapped.items())):
        if isinstance(module, peft().tuners.tuners_utils.BaseTunerLayer):
            if module.merged:
                module.unmerge()
            model.set_submodule(name, module.get_base_layer())
        elif isinstance(module, peft().utils.other.AuxiliaryTrainingWrapper):
            model.set_submodule(name, module.original_module)
    for mark in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(mark, None)
    return model.requires_grad_()


def with_new_adapters(model: Any, rank: int) -> Any:
    """A peft model around `model`, whose own linear layers gain adapters that change nothing yet."""
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    settings = peft().LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=[name for name, module in model.named_modules() if _is_more_than_linear(module)] or None,
        fan_in_fan_out=is_transposed,
        task_type="CAUSAL_LM",
    )
    try:
        return peft().get_peft_model(model, settings).eval()
    except ValueError as error:
        raise ConfigError(f"peft cannot adapt this model: {error} Leave lora_rank out to tune all weights.") from None


@torch.no_grad()
def _is_more_than_linear(module: nn.Module) -> bool:
    """Whether it derives from `Linear` but gives something else, as a router of experts does. No adapter fits that."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    inputs = module.weight.new_ones(2, module.in_features)
    try:
        output = module(inputs)
    except (RuntimeError, TypeError, ValueError):
        return True
    return not isinstance(output, Tensor) or output.shape != (2, module.out_features)
