"""The engine's own copies of torch's tensors. Kernels never hold the address of a tensor, which torch may free."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from upswing.engines.native.graph.buffers import LINE
from upswing.kernels.compile import Array, aligned

FEW = 2048  # Past this many numbers NumPy compares them sooner than torch does.


class Mirror:
    """`tensors` as float32 `arrays`, which are parts of `row`. `version` counts the changes to them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.version = list(tensors), 0
        ends = list(itertools.accumulate(math.ceil(each.numel() / LINE) * LINE for each in tensors))
        self.spans = [slice(first, first + each.numel()) for first, each in zip([0, *ends], tensors, strict=False)]
        self.row = aligned(max(ends, default=0))
        self.arrays = self.parts(self.row)
        with torch.inference_mode(False):
            self._copies = [torch.from_numpy(array) for array in self.arrays]
        self.pull()

    def parts(self, row: Array) -> list[Array]:
        """Of any row that is laid out as this one's is."""
        return [row[span].reshape(tensor.shape) for span, tensor in zip(self.spans, self.tensors, strict=True)]

    def pull(self) -> None:
        if not all(map(_are_equal, self._copies, self.tensors)):
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self.tensors)
            self.version += 1

    @torch.no_grad()
    def push(self) -> None:
        """After `row` was written."""
        torch._foreach_copy_(self.tensors, self._copies)
        self.version += 1


class Weights(Mirror):
    def __init__(self, module: nn.Module) -> None:
        self.named = dict(module.named_parameters())
        super().__init__(list(self.named.values()))

    def are_of(self, module: nn.Module) -> bool:
        known = [
            (name, id(each), copy.shape) for (name, each), copy in zip(self.named.items(), self.arrays, strict=True)
        ]
        return known == [(name, id(each), each.shape) for name, each in module.named_parameters()]


def _are_equal(copy: Tensor, tensor: Tensor) -> bool:
    return copy.equal(tensor) if copy.numel() < FEW else np.array_equal(copy.numpy(), tensor.numpy(force=True))
