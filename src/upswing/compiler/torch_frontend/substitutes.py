"""Calls that a recording must meet above torch's dispatcher: those that it rewrites, and those that it refuses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

UNRECORDABLE: dict[Any, str] = {
    **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__), "a tensor's conversion to NumPy"),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), "a tensor's conversion to text"),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), "a hook on a tensor"),
    **dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), "a backward pass of its own"),
    Tensor.tolist: "a tensor's conversion to a list",
    Tensor.data.__set__: "an assignment to a tensor's data",  # type: ignore[attr-defined]
}


def unrecordable(func: Callable[..., Any], args: Any) -> str | None:
    if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple):
        return "a tensor made from a list of tensors"
    return UNRECORDABLE.get(func)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own looks at the values first."""
    if num_classes < 0:
        return functional.one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)


def _embedding_bag(index: Tensor, weight: Tensor, *arguments: Any, **options: Any) -> Tensor:
    fold = {"sum": torch.sum, "mean": torch.mean}.get(options.get("mode", "mean"))
    is_plain = all(
        value is None or value is False for key, value in options.items() if key not in ("mode", "norm_type")
    )
    if fold and is_plain and index.ndim == 2 and not arguments:
        return fold(functional.embedding(index, weight), 1)
    return functional.embedding_bag(index, weight, *arguments, **options)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear((input1[..., None] * input2[..., None, :]).flatten(-2), weight.flatten(1), bias)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """torch's own clamps the norms behind autograd's back."""
    a, b = (functional.normalize(each, dim=dim, eps=eps) for each in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


def _set_item(tensor: Tensor, key: Any, value: Any) -> None:
    if isinstance(key, Tensor) and key.dtype == torch.bool and isinstance(value, int | float):
        tensor.masked_fill_(key.reshape(*key.shape, *[1] * (tensor.ndim - key.ndim)), value)
    else:
        tensor[key] = value


def _lstm(*arguments: Any) -> Any:
    """As plain steps, and not as one call into oneDNN."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        return torch.lstm(*arguments)
    finally:
        torch.backends.mkldnn.enabled = before


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.one_hot: _one_hot,
    functional.embedding_bag: _embedding_bag,
    functional.bilinear: _bilinear,
    functional.cosine_similarity: _cosine_similarity,
    Tensor.__setitem__: _set_item,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    torch.lstm: _lstm,
}
