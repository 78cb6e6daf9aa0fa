"""Between a rollout's arrays and the tensors that a policy takes and gives.

Each transfer between the host and a device has a fixed cost, so several arrays share one.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.envs.rollout import Rollout
from upswing.nn.communication import Channel, in_hearing
from upswing.nn.trunk import Steps

ALIGNMENT = 8


def shown_names(rollout: Rollout, *, masks: bool = True) -> list[str]:
    """The arrays that this rollout's policy reads."""
    names = ["obs", "start"]
    names += [name for name in ("pixels", "position", "neighbours", "symbols") if getattr(rollout, name).size]
    if masks and rollout.masked:
        names.append("legal")
    if rollout.comm:
        names.append("valid")
    return names


def as_steps(rollout: Rollout, shown: Mapping[str, Tensor], noise: Tensor | None = None) -> Steps:
    """`shown` has a tensor `[T, B, A, ...]` for each of `shown_names`. `noise` draws a team's symbols."""
    channel = None
    if comm := rollout.comm:
        near = in_hearing(comm, shown.get("neighbours"), shown.get("position"))
        channel = Channel(shown["valid"], near, shown.get("symbols"), noise)
    return Steps(shown["obs"], shown["start"], shown.get("legal"), channel, shown.get("pixels"))


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Copies of `arrays`, which may differ in dtype."""
    if device.type == "cpu":
        return [torch.from_numpy(array.copy()) for array in arrays]
    return upload_packed(arrays, device)


def upload_packed(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    ends = np.cumsum([math.ceil(array.nbytes / ALIGNMENT) * ALIGNMENT for array in arrays]).tolist()
    spans = [slice(first, first + array.nbytes) for first, array in zip([0, *ends], arrays, strict=False)]
    packed = np.empty(max(ends, default=0), np.uint8)
    for span, array in zip(spans, arrays, strict=True):
        packed[span].view(array.dtype).reshape(array.shape)[...] = array
    moved = torch.from_numpy(packed).to(device)
    return [
        moved[span].view(getattr(torch, array.dtype.name)).view(array.shape)
        if array.size
        else moved.new_zeros(array.shape, dtype=getattr(torch, array.dtype.name))
        for span, array in zip(spans, arrays, strict=True)
    ]


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """`tensors` on the host: as float32, or as float64 if any holds whole numbers."""
    dtype = torch.float32 if all(tensor.is_floating_point() for tensor in tensors) else torch.float64
    packed = torch.cat([tensor.to(dtype).flatten() for tensor in tensors]).numpy(force=True)
    parts = np.split(packed, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=np.int64))
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def read_numbers(numbers: Mapping[str, Any]) -> dict[str, float]:
    """Floats as they are, and tensors of one number each in a single read."""
    tensors = {name: number for name, number in numbers.items() if isinstance(number, Tensor)}
    if not tensors:
        return dict(numbers)
    return {**numbers, **dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))}
