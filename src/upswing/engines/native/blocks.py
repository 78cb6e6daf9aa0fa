"""A rollout's slots in blocks that fit the cache: the policy on one block, and a pass over all, on several threads."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.compiler.graph.arrays import select, take
from upswing.compiler.graph.nodes import Leaf, Node
from upswing.compiler.kernels.jit import Array
from upswing.compiler.program import PerStep, Program
from upswing.compiler.threads import ThreadPool
from upswing.compiler.torch_frontend.passes import Pass
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.watch import Watch
from upswing.compiler.torch_frontend.weights import Weights
from upswing.engines.native.optimizer import Adam
from upswing.engines.torch.loss import PolicyScores
from upswing.engines.torch.transfers import as_steps, shown_names
from upswing.envs.rollout import Rollout, flat
from upswing.nn.policy import Policy
from upswing.objectives.minibatches import Minibatches

BLOCK_ROWS = 64  # Slots in a block without memory. Every thread's activations then stay in the cache.
SEQUENCE_ROWS = 8  # Sequences in a block with memory.
LARGE_POLICY = 100_000  # With more weights than this, blocks are twice as large: each goes over all of them.
LARGE_PICTURE = 4096  # Pixels. With more, the activations outweigh the weights.
LEAST_SHARE = 500_000  # Slots times weights. Less than this is not worth another thread's while.

Shared = Callable[[int], Mapping[Hashable, Array]]


class EngineState(NamedTuple):
    """What every recording of one state of the policy works with."""

    policy: Policy
    watch: Watch
    weights: Weights
    adam: Adam
    pool: ThreadPool


class BlockShape(NamedTuple):
    """An index is split into blocks of this `shape`, `[steps, columns, A]`, which `shares` threads divide."""

    shape: tuple[int, int, int]
    shares: int

    @classmethod
    def of(cls, policy: Policy, rollout: Rollout, steps: int, columns: int, threads: int) -> "BlockShape":
        """It depends on nothing else, so that a resumed run adds in the same order. There are few widths."""
        agents = rollout.agents
        shares = max(1, min(threads, columns, steps * columns * agents * policy.size // LEAST_SHARE))
        rows = BLOCK_ROWS
        if policy.size > LARGE_POLICY and rollout.observations.pixel_count < LARGE_PICTURE:
            rows *= 2
        if rollout.state:  # GTrXL takes a sequence's steps at once, so a long one fills a block by itself.
            is_parallel = policy.network.gtrxl and not rollout.comm
            rows = min(SEQUENCE_ROWS, 2 * BLOCK_ROWS // steps) if is_parallel else SEQUENCE_ROWS
        widest = max(1, rows // agents)
        width = math.ceil(columns / (shares * math.ceil(columns / (shares * widest))))
        unit = max(1, widest // 4)
        if width > unit and not rollout.state:
            width = math.ceil(width / unit) * unit
        return cls((steps, width, agents), shares)


class SlotBlock:
    """Gives the rollout's arrays at the leaf `slots` as tensors, and notes in `arrays` which ones it must be given.

    `example` holds the slots whose values the tensors have while they are recorded.
    """

    def __init__(self, recording: Recording, rollout: Rollout, example: Array, arrays: dict[Hashable, Array]) -> None:
        self._recording, self._rollout, self._example, self._arrays = recording, rollout, example, arrays
        self.slots = Leaf("slots", example.shape, "i8")

    def rows(self, name: Hashable, rows: Array) -> Tensor:
        """`rows[slots]`."""
        return self._gather(name, rows, self.slots, self._example)

    def field(self, name: str) -> Tensor:
        return self.rows(name, flat(getattr(self._rollout, name)))

    def scores(self, policy: Policy, *, act: bool = True, value: bool = True) -> PolicyScores:
        """Each `[steps, columns, A, ...]`, or None if it is not asked for."""
        rollout, first = self._rollout, select(self.slots, 0)
        shown = {name: self.field(name) for name in shown_names(rollout, masks=False)}
        if act and rollout.legal.size:
            shown["legal"] = self.field("legal")
        parts = enumerate(rollout.state)
        state = [self._gather(("state", k), part, first, self._example[0]).flatten(0, 1) for k, part in parts]
        outputs, values, _, speech = policy(as_steps(rollout, shown), tuple(state), act=act, value=value, carry=False)
        log_prob = entropy = None
        if act:
            log_prob, entropy = policy.action_head.score(outputs, self.field("action").nan_to_num(0.0, 0.0, 0.0))
        if act and speech:
            log_prob, entropy = log_prob + speech.log_prob, entropy + speech.entropy
        return PolicyScores(log_prob, entropy, values, outputs)  # type: ignore[arg-type]

    def _gather(self, name: Hashable, rows: Array, slots: Node, example: Array) -> Tensor:
        self._arrays[name] = rows
        values = torch.from_numpy(np.take(rows, example, 0, mode="clip"))
        return self._recording.given(values, take(Leaf(name, rows.shape, rows.dtype.str[1:]), 0, slots))


class BlockRunner:
    """Each index is a round: every thread goes over its share of the blocks, and then `after` runs.

    `blocks` has, for each block, its `slots`, its `inputs` and what it writes. `sums` is `[shares, rounds, K]`.
    `arrays(share)` gives whatever else the pass needs.
    """

    def __init__(
        self,
        work: Pass,
        block_shape: BlockShape,
        pool: ThreadPool,
        arrays: Shared,
        inputs: Mapping[Hashable, tuple[int, ...]] | None = None,
        after: Program | None = None,
    ) -> None:
        self.work, self.block_shape, self._pool, self._arrays, self._after = (
            work,
            block_shape,
            pool,
            arrays,
            after or Program(),
        )
        self._shapes = {**work.shapes, **(inputs or {})}
        self.blocks: dict[Hashable, Array] = {"slots": np.empty(0)}
        self._bounds = np.empty((0, block_shape.shares, 3), np.int64)
        self._edges: tuple[int, ...] = ()
        self._columns: Array | None = None  # Those that fill the blocks, where some need padding.
        self.spans: list[slice] = []

    def load(self, indexes: Minibatches) -> None:
        """Split `indexes`, whose blocks are then `spans`. A last block is padded with copies of its last column."""
        steps, width, agents = self.block_shape.shape
        if indexes.edges != self._edges:
            self._share_out(indexes.edges)
        slots = indexes.slots if self._columns is None else indexes.slots.take(self._columns, 1)
        blocks = fitted(slots, steps, slots.shape[1]).reshape(steps, -1, width, agents).swapaxes(0, 1)
        self.blocks["slots"][: len(blocks)] = blocks

    def run(self) -> Array:
        """Gives `sums`."""
        self.work.pull()
        self._pool.run(self._program, self.block_shape.shares, 0, len(self.spans))
        self.work.check(sums := self._sums[:, : len(self.spans)])
        return sums

    def result(self, name: Hashable) -> Array:
        """What the first round wrote, as `[steps, columns, A, ...]` with its padding."""
        blocks = self.by_step(name)
        return blocks.reshape(len(blocks), -1, *blocks.shape[3:])

    def by_step(self, name: Hashable) -> Array:
        """A view of the first round's blocks in the order of its index, `[steps, blocks, width, A, ...]`."""
        return self.blocks[name][self.spans[0]].swapaxes(0, 1)

    def _share_out(self, edges: tuple[int, ...]) -> None:
        (_, width, _), shares = self.block_shape
        counts = [math.ceil((stop - start) / width) for start, stop in itertools.pairwise(edges)]
        ends = list(itertools.accumulate(counts))
        if ends[-1] > len(self.blocks["slots"]) or len(counts) > len(self._bounds):
            self._link(ends[-1] + len(counts), len(counts))
        self._edges, self.spans = edges, [slice(end - n, end) for end, n in zip(ends, counts, strict=True)]
        self._bounds[: len(counts)] = [
            [(each.start + k, each.stop, shares) for k in range(shares)] for each in self.spans
        ]
        self._columns = None
        if ends[-1] * width > edges[-1]:
            parts = zip(itertools.pairwise(edges), counts, strict=True)
            self._columns = np.concatenate(
                [np.minimum(np.arange(start, start + n * width), stop - 1) for (start, stop), n in parts]
            )

    def _link(self, blocks: int, rounds: int) -> None:
        shares, work, parts = self.block_shape.shares, self.work, []
        self.blocks = {name: np.zeros((blocks, *shape), np.float32) for name, shape in self._shapes.items()}
        self.blocks["slots"] = np.zeros((blocks, *self.block_shape.shape), np.int64)
        self._bounds = np.zeros((rounds, shares, 3), np.int64)
        self._sums = np.zeros((shares, rounds, len(work.sums)), np.float32)
        for share, sums in enumerate(self._sums):
            stepped = self.blocks | dict(zip(work.sums, sums.T, strict=True))
            linked = work.link({**self._arrays(share), **{name: PerStep(array) for name, array in stepped.items()}})
            parts.append(part := Program(linked.refresh, linked.opening))
            part.repeat(linked.body, PerStep(self._bounds[:, share]))
            part.extend(linked.closing)
        self._program = Program(self._pool.side_by_side(parts, rounds), self._after)


def fitted(index: Array, steps: int, columns: int) -> Array:
    """With its last step and its last column repeated, or with columns dropped, to make it this size."""
    if index.shape[1] != columns:
        index = index.take(np.arange(columns), 1, mode="clip")
    return index if len(index) == steps else index.take(np.arange(steps), 0, mode="clip")
