"""Which node each tensor's memory holds. A view is then only a window on that, whichever operation made it."""

from collections import defaultdict
from typing import Literal

import numpy as np
from torch import Tensor

from upswing.compiler.graph.arrays import overwrite
from upswing.compiler.graph.nodes import Fill, Node, view
from upswing.compiler.graph.windows import Window

# From the inputs; from nothing but plain numbers; kept somewhere between calls, as a weight is; or not recorded.
Origin = Literal["computed", "constant", "kept", "unknown"]


class Storage:
    """The memory under `tensor`, which is kept alive so that no other can take its place."""

    def __init__(self, tensor: Tensor, origin: Origin, node: Node | None) -> None:
        self.tensor, self.origin = tensor, origin
        self.first, self.size = int(tensor.storage_offset()), extent(tensor)
        self._settled: Node = Fill(0, (self.size,))
        # Writes that do not overlap wait here. Most are read back just as they were written, as a cell's gates are.
        self._written = {self._window(tensor): node} if node else {}

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.storage_offset() - self.first <= self.size - extent(tensor)

    def read(self, tensor: Tensor) -> Node:
        if (window := self._window(tensor)) in self._written:
            return self._written[window]
        self._make_way(window)
        return view(self._settled, window)

    def write(self, tensor: Tensor, node: Node) -> None:
        if (window := self._window(tensor)) not in self._written:
            self._make_way(window)
        self._written[window] = node

    def _window(self, tensor: Tensor) -> Window:
        return Window.of(zip(tensor.shape, tensor.stride(), strict=True), int(tensor.storage_offset()) - self.first)

    def _make_way(self, window: Window) -> None:
        met = np.zeros(self.size, np.bool_)
        for each in self._written:
            each.on(met)[...] = True
        if window.on(met).any():
            for each, node in self._written.items():
                self._settled = overwrite(self._settled, each, node)
            self._written = {}


class Storages:
    def __init__(self) -> None:
        self._known: dict[int, list[Storage]] = defaultdict(list)

    def add(self, tensor: Tensor, origin: Origin, node: Node | None = None) -> Storage:
        self._known[address(tensor)].append(storage := Storage(tensor, origin, node))
        return storage

    def find(self, tensor: Tensor) -> Storage | None:
        """Several weights may be parts of one piece of memory."""
        return next((each for each in self._known[address(tensor)][::-1] if each.holds(tensor)), None)


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def extent(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
