"""Whether a tensor may be handed to a compiled kernel, and checks on the shapes of public functions' inputs."""

from typing import Any

import torch
from torch import Tensor

from upswing.base.errors import ShapeError


def is_plain_memory(tensor: Tensor) -> bool:
    """True for an ordinary CPU tensor that no compiler or function transform is tracing."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and torch.func.debug_unwrap(tensor) is tensor
    )


def is_constant_array(tensor: Tensor) -> bool:
    """True for plain memory of a type that NumPy computes in, through which no gradient is wanted."""
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return not needs_gradient and is_plain_memory(tensor) and tensor.dtype not in (torch.float16, torch.bfloat16)


def require_tensors(**arrays: Any) -> None:
    for name, array in arrays.items():
        if array is not None and not isinstance(array, Tensor):
            raise ShapeError(f"{name} is a {type(array).__name__}, but must be a tensor. Use torch.as_tensor.")


def require_shape(shape: tuple[int, ...], meaning: str, /, **arrays: Any) -> None:
    """Refuse any array that is given and has another shape. Broadcasting it would go wrong in silence."""
    for name, array in arrays.items():
        if array is not None and getattr(array, "shape", None) != shape:
            given = f"has shape {list(array.shape)}" if hasattr(array, "shape") else f"is a {type(array).__name__}"
            raise ShapeError(
                f"{name} {given}, but must be an array of shape {list(shape)}, {meaning}. "
                "Nothing is broadcast: squeeze a trailing axis of size 1, and put time first."
            )
