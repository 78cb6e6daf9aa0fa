"""The engine's own copies of torch's tensors. Kernels never hold the address of a tensor, which torch may free."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from upswing.compiler.codegen.formulas import FLOAT_BYTES, LINE
from upswing.compiler.kernels.jit import Array


class Mirror:
    """`tensors` as float32 `arrays`, which are parts of `row`. `version` counts the changes to them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.version = list(tensors), 0
        ends = list(itertools.accumulate(math.ceil(each.numel() / LINE) * LINE for each in tensors))
        self.spans = [slice(first, first + each.numel()) for first, each in zip([0, *ends], tensors, strict=False)]
        # A bytearray can compare any part of itself with an array, at the speed of memcmp.
        self._bytes = bytearray(FLOAT_BYTES * (max(ends, default=0) + LINE))
        whole = np.frombuffer(self._bytes, np.float32)
        first = -whole.ctypes.data // FLOAT_BYTES % LINE
        self.row = whole[first : first - LINE]
        self.arrays, self._offsets = self.parts(self.row), [FLOAT_BYTES * (first + span.start) for span in self.spans]
        self._places: list[Any] = []
        self._views: list[Array | None] = []
        self._buffers: list[memoryview] | None = None  # Of the views, if every tensor has one.
        self.pull()

    def parts(self, row: Array) -> list[Array]:
        """Of any row that is laid out as this one's is."""
        return [row[span].reshape(tensor.shape) for span, tensor in zip(self.spans, self.tensors, strict=True)]

    def pull(self) -> None:
        views = self._current_views()
        if self._buffers is not None and all(map(self._bytes.startswith, self._buffers, self._offsets)):
            return
        for view, offset, array, tensor in zip(views, self._offsets, self.arrays, self.tensors, strict=True):
            now = tensor.detach().float().contiguous().numpy() if view is None else view
            if not self._bytes.startswith(now.data, offset):
                array[...] = now
                self.version += 1

    def push(self) -> None:
        """After `row` was written."""
        for view, array, tensor in zip(self._current_views(), self.arrays, self.tensors, strict=True):
            if view is None:
                tensor.detach().copy_(torch.from_numpy(array))
            else:
                view[...] = array
        torch.autograd.graph.increment_version(self.tensors)
        self.version += 1

    def _current_views(self) -> list[Array | None]:
        """Those from before dangle if torch has moved a tensor since."""
        places = [*map(Tensor.data_ptr, self.tensors), *map(Tensor.is_contiguous, self.tensors)]
        if places != self._places:
            self._places, self._views = places, list(map(_plain_view, self.tensors))
            buffers = [view.data for view in self._views if view is not None]
            self._buffers = buffers if len(buffers) == len(self._views) else None
        return self._views


class Weights(Mirror):
    """With `bf16`, passes round the operands of the hidden layers' products. The weights themselves stay float32."""

    def __init__(self, module: nn.Module, *, bf16: bool = False) -> None:
        self.named, self.bf16 = dict(module.named_parameters()), bf16
        super().__init__(list(self.named.values()))

    def are_of(self, module: nn.Module) -> bool:
        known = [
            (name, id(each), copy.shape) for (name, each), copy in zip(self.named.items(), self.arrays, strict=True)
        ]
        return known == [(name, id(each), each.shape) for name, each in module.named_parameters()]


def _plain_view(tensor: Tensor) -> Array | None:
    return tensor.detach().numpy() if tensor.dtype == torch.float32 and tensor.is_contiguous() else None
