"""Runs a pass over all blocks of several indexes, on several threads, as one program."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from upswing.compiler.kernels.jit import Array
from upswing.compiler.program import PerStep, Program
from upswing.compiler.threads import ThreadPool
from upswing.engines.native.blocks import BlockShape
from upswing.engines.native.passes import Pass

Shared = Callable[[int], Mapping[Hashable, Array]]


class BlockRunner:
    """Each index is a round: every thread goes over its share of the blocks, and then `after` runs.

    `blocks` has, for each block, its `slots`, its `inputs` and what it writes. `sums` is `[shares, rounds, K]`.
    `arrays(share)` gives whatever else the pass needs.
    """

    def __init__(
        self,
        work: Pass,
        cut: BlockShape,
        crew: ThreadPool,
        arrays: Shared,
        inputs: Mapping[Hashable, tuple[int, ...]] | None = None,
        after: Program | None = None,
    ) -> None:
        self.work, self.cut, self._crew, self._arrays, self._after = work, cut, crew, arrays, after or Program()
        self._shapes = {**work.shapes, **(inputs or {})}
        self.blocks: dict[Hashable, Array] = {"slots": np.empty(0)}
        self._bounds = np.empty((0, cut.shares, 3), np.int64)
        self._counts: list[int] = []
        self.spans: list[slice] = []

    def load(self, indexes: Sequence[Array]) -> None:
        """Cut up `indexes`, whose blocks are then `spans`. A last block is filled up with copies of its last column."""
        steps, width, agents = self.cut.shape
        if (counts := [math.ceil(index.shape[1] / width) for index in indexes]) != self._counts:
            self._deal(counts)
        parts = [fitted(index, steps, count * width) for index, count in zip(indexes, counts, strict=True)]
        blocks = np.concatenate(parts, 1).reshape(steps, sum(counts), width, agents).swapaxes(0, 1)
        self.blocks["slots"][: len(blocks)] = blocks

    def run(self) -> Array:
        """Gives `sums`."""
        self.work.pull()
        self._crew.run(self._program, self.cut.shares, 0, len(self.spans))
        self.work.check(sums := self._sums[:, : len(self.spans)])
        return sums

    def result(self, name: Hashable) -> Array:
        """What the first round wrote, as `[steps, columns, A, ...]` with its padding."""
        blocks = self.by_step(name)
        return blocks.reshape(len(blocks), -1, *blocks.shape[3:])

    def by_step(self, name: Hashable) -> Array:
        """A view of the first round's blocks in the order of its index, `[steps, blocks, width, A, ...]`."""
        return self.blocks[name][self.spans[0]].swapaxes(0, 1)

    def _deal(self, counts: list[int]) -> None:
        ends, shares = np.cumsum(counts), self.cut.shares
        if ends[-1] > len(self.blocks["slots"]) or len(counts) > len(self._bounds):
            self._link(int(ends[-1]) + len(counts), len(counts))
        self._counts, self.spans = counts, [slice(end - n, end) for end, n in zip(ends.tolist(), counts, strict=True)]
        self._bounds[: len(counts)] = [
            [(each.start + k, each.stop, shares) for k in range(shares)] for each in self.spans
        ]

    def _link(self, blocks: int, rounds: int) -> None:
        shares, work, parts = self.cut.shares, self.work, []
        self.blocks = {name: np.zeros((blocks, *shape), np.float32) for name, shape in self._shapes.items()}
        self.blocks["slots"] = np.zeros((blocks, *self.cut.shape), np.int64)
        self._bounds = np.zeros((rounds, shares, 3), np.int64)
        self._sums = np.zeros((shares, rounds, len(work.sums)), np.float32)
        for share, sums in enumerate(self._sums):
            stepped = self.blocks | dict(zip(work.sums, sums.T, strict=True))
            linked = work.link({**self._arrays(share), **{name: PerStep(array) for name, array in stepped.items()}})
            parts.append(part := Program(linked.refresh, linked.opening))
            part.repeat(linked.body, PerStep(self._bounds[:, share]))
            part.extend(linked.closing)
        self._program = Program(self._crew.side_by_side(parts, rounds), self._after)


def fitted(index: Array, steps: int, columns: int) -> Array:
    """With its last step and its last column repeated, or with columns cut off, to make it this size."""
    if index.shape[1] != columns:
        index = index.take(np.arange(columns), 1, mode="clip")
    return index if len(index) == steps else index.take(np.arange(steps), 0, mode="clip")
