"""The weights that tuning changes: their precision, copies of them, and the Adam that steps them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from upswing.base.errors import ConfigError
from upswing.engines.choice import has_bf16
from upswing.engines.torch.optimizer import blame_gradient
from upswing.text.tuning.options import Tuning

PIECE = 2**18  # Weights stepped at once. Their float32 gradient stays in the processor's cache.
DTYPES = {"bf16": torch.bfloat16, "float32": torch.float32}


def best_precision(device: torch.device) -> Literal["bf16", "float32"]:
    """bf16 where the hardware computes in it. On a CPU, torch reaches those instructions only through oneDNN."""
    is_reached = device.type != "cpu" or onednn_takes(torch.bfloat16)
    return "bf16" if has_bf16(device) and is_reached else "float32"


def onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """As `model.to(dtype)`, but what transformers keeps in float32 stays so.

    Rounded, rotary frequencies would blur far positions, and a router's bias would pick other experts.
    """
    kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and "freq" not in name.rpartition(".")[2]:
            tensor.data = tensor.data.to(torch.float32 if any(part in name for part in kept) else dtype)


class MasterAdam:
    """Adam on float32 masters of a model's trainable weights. Make it before the model is cast to a lower precision.

    A step is far smaller than bf16's rounding of a weight, and would be lost without them. A float32 weight is its
    own master. The gradient's running mean forgets in ten steps, so it can stay as coarse as the gradient itself.
    """

    def __init__(self, model: nn.Module, config: Tuning) -> None:
        self.lr, self._max_norm, self.steps = config.learning_rate, config.max_grad_norm, 0
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self._weights:
            raise ConfigError("Every weight of the model is frozen. Call model.requires_grad_(), or set lora_rank.")
        self._parts: dict[str, dict[str, Tensor]] = {}
        for name, weight in self._weights.items():
            weight.data = master = weight.data.float().contiguous()
            mean = torch.zeros_like(master, dtype=DTYPES.get(config.precision))
            self._parts[name] = {"master": master, "mean": mean, "square": torch.zeros_like(master)}

    @torch.no_grad()
    def step(self) -> float:
        """Use up the gradients that the weights hold, and return their norm before clipping."""
        gradients = {name: w.grad.to_dense() for name, w in self._weights.items() if w.grad is not None}
        self.clear()
        pieces = (piece.float() for gradient in gradients.values() for piece in _pieces(gradient))
        norm = math.sqrt(sum(piece @ piece for piece in pieces))
        if not math.isfinite(norm):
            blame_gradient((name, gradient.float().cpu()) for name, gradient in gradients.items())
        for name, gradient in gradients.items():
            parts = self._weights[name].data, gradient, *self._parts[name].values()
            for piece in zip(*map(_pieces, parts), strict=True):
                self._step_piece(*piece, excess=max(norm / self._max_norm, 1))
        self.steps += 1
        return norm

    def clear(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def state(self) -> dict[str, Any]:
        """It shares memory with the optimizer."""
        return {"steps": self.steps, "weights": self._parts}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        for name, parts in self._parts.items():
            for key, part in parts.items():
                part.copy_(state["weights"][name][key])
            self._weights[name].data.copy_(parts["master"])

    def restart(self) -> None:
        """Forget the moments, for gradients of another scale."""
        self.steps = 0
        for parts in self._parts.values():
            parts["mean"].zero_()
            parts["square"].zero_()

    def masters(self) -> dict[str, Tensor]:
        """They share memory with the optimizer."""
        return {name: parts["master"] for name, parts in self._parts.items()}

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the weights as the model computes with them."""
        return {name: weight.detach().clone() for name, weight in self._weights.items()}

    @contextmanager
    def using(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """For a while, the model is as it was at the `snapshot`."""
        current = {name: weight.data for name, weight in self._weights.items()}
        try:
            for name, weight in self._weights.items():
                weight.data = snapshot[name].to(weight)
            yield
        finally:
            for name, weight in self._weights.items():
                weight.data = current[name]

    def _step_piece(self, weight: Tensor, gradient: Tensor, *parts: Tensor, excess: float) -> None:
        master, mean, square = parts
        exact_mean = mean.float()
        adam(
            [master],
            [gradient.float().div_(excess)],
            [exact_mean],
            [square],
            [],
            [master.new_full((), self.steps)],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        if weight.dtype != master.dtype:
            weight.copy_(master)
        if mean.dtype != exact_mean.dtype:
            mean.copy_(exact_mean)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(PIECE if tensor.is_cpu else 64 * PIECE)
