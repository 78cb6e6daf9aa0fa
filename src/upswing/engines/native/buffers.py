"""The arrays that kernels work on: scratch buffers, and views of the policy's own weights."""

import math

import numpy as np
from torch import Tensor, nn

from upswing.kernels import elementwise
from upswing.kernels.compile import Array
from upswing.kernels.program import Program
from upswing.kernels.transpose import transpose

LINE = 16  # Floats in a cache line.


def buffer(*shape: int) -> Array:
    """Float32 zeros whose rows begin on a cache line.

    Rows are an odd number of lines apart. At a power of two, a column would fall into a few of the cache's sets.
    """
    *rows, width = shape
    stride = (math.ceil(width / LINE) | 1) * LINE if width > LINE // 2 else width
    size = math.prod(rows) * stride
    raw = np.zeros(size + LINE, np.float32)
    first = -raw.__array_interface__["data"][0] // 4 % LINE
    return raw[first : first + size].reshape(*rows, stride)[..., :width]


def merged(array: Array) -> Array:
    """`[T, N, ...]` as a view `[T * N, ...]`."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:], copy=False)


class Weights:
    """A module's parameters as NumPy views, a gradient for each, and the transposes that forward passes read."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = dict(module.named_parameters())
        self._homes = {tensor: tensor.detach() for tensor in (*module.parameters(), *module.buffers())}
        self._offsets: dict[Tensor, int] = {}
        size = 0
        for parameter in self.parameters.values():
            self._offsets[parameter] = size
            size += math.ceil(parameter.numel() / LINE) * LINE
        self.gradient = buffer(1, size)
        self._transposes: dict[Tensor, Array] = {}
        self._gradient_transposes: dict[Tensor, Array] = {}
        self.refresh = Program()  # Brings the transposes up to date.
        self.settle = Program()  # Moves the gradients' transposes into `gradient`.

    def value(self, tensor: Tensor) -> Array:
        return self._homes[tensor].numpy()

    def part(self, row: Array, parameter: Tensor) -> Array:
        """A parameter's part of a row laid out as `gradient` is, in the parameter's shape."""
        first = self._offsets[parameter]
        return row[0, first : first + parameter.numel()].reshape(parameter.shape)

    def gradient_transpose(self, weight: Tensor) -> Array:
        """Where a weight's gradient is summed instead, if its transpose is the quicker to compute."""
        if weight not in self._gradient_transposes:
            self._gradient_transposes[weight] = sums = buffer(*weight.shape[::-1])
            self.settle.add(transpose, sums, self.part(self.gradient, weight))
            self.settle.add(elementwise.clear, sums)
        return self._gradient_transposes[weight]

    def transpose(self, weight: Tensor) -> Array:
        if weight not in self._transposes:
            self._transposes[weight] = buffer(*weight.shape[::-1])
            self.refresh.add(transpose, self.value(weight), self._transposes[weight])
        return self._transposes[weight]

    def reclaim(self) -> None:
        """Move back any weight that was given new memory, as `parameter.data = ...` does."""
        for tensor, home in self._homes.items():
            if tensor.data_ptr() != home.data_ptr():
                home.copy_(tensor.detach())
                tensor.data = home
