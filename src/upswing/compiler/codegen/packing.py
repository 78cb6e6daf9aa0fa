"""Copies of a product's operands, in the order that its kernel reads best. Each is made once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from upswing.compiler.codegen import planning
from upswing.compiler.codegen.buffers import plain, spread
from upswing.compiler.codegen.formulas import Load
from upswing.compiler.graph.windows import Shape, Window


class Packer(NamedTuple):
    """It adds to the `calls` of one stage, or for weights to those that `refresh` them. `reserve` gives a buffer."""

    calls: list[Any]
    refresh: list[Any]
    reserve: Callable[[Window], int]
    made: dict[Hashable, int]

    def reordered(self, load: Load, sizes: Shape, order: Sequence[int], run: int) -> Load:
        order, count = [axis for axis in order if load.strides[axis]], len(load.lookups)
        axes = [(each.limit, each.stride) for each in load.lookups] + [(sizes[k], load.strides[k]) for k in order]
        shape, strides = zip(*axes, strict=True)
        layout = Window(shape, tuple(spread(shape, run)))
        address = self._copy(load._replace(strides=strides, lookups=()), layout)
        moved = dict(zip(order, layout.strides[count:], strict=True))
        lookups = [each._replace(stride=stride) for each, stride in zip(load.lookups, layout.strides, strict=False)]
        strides = tuple([moved.get(axis, 0) for axis in range(len(load.strides))])
        return Load(address, strides, lookups=tuple(lookups), steady=load.steady)

    def streamed(self, address: int, axes: Sequence[tuple[int, int]]) -> int:
        read = Window.of(axes)
        return self._copy(Load(address, read.strides, steady=True), plain(read.shape))

    def _copy(self, source: Load, layout: Window) -> int:
        calls = self.refresh if source.steady else self.calls
        if (key := (source, layout, id(calls))) not in self.made:
            self.made[key] = self.reserve(layout)
            calls += planning.plan(layout.shape, source, Load(self.made[key], layout.strides), None)
        return self.made[key]
