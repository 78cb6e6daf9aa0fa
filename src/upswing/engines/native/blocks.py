"""The policy on one block of a rollout's slots, as it is recorded for reading and for learning."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.compiler.graph.arrays import select, take
from upswing.compiler.graph.nodes import Leaf, Node
from upswing.compiler.kernels.jit import Array
from upswing.compiler.torch_frontend.recording import Recording
from upswing.engines.torch.loss import PolicyScores
from upswing.engines.torch.steps import as_steps, shown_names
from upswing.envs.rollout import Rollout, flat
from upswing.nn.policy import Policy

BLOCK_ROWS = 64  # Slots in a block without memory. Every thread's activations then stay in the cache.
SEQUENCE_ROWS = 8  # Sequences in a block with memory.
LARGE_POLICY = 100_000  # With more weights than this, blocks are twice as large: each goes over all of them.
LARGE_PICTURE = 4096  # Pixels. With more, the activations outweigh the weights.
LEAST_SHARE = 500_000  # Slots times weights. Less than this is not worth another thread's while.


class BlockShape(NamedTuple):
    """An index is cut into blocks of this `shape`, `[steps, columns, A]`, which `shares` threads divide."""

    shape: tuple[int, int, int]
    shares: int

    @classmethod
    def of(cls, policy: Policy, rollout: Rollout, steps: int, columns: int, threads: int) -> "BlockShape":
        """It depends on nothing else, so that a resumed run adds in the same order. There are few widths."""
        agents = rollout.agents
        shares = max(1, min(threads, columns, steps * columns * agents * policy.size // LEAST_SHARE))
        rows = BLOCK_ROWS * (1 + (policy.size > LARGE_POLICY and rollout.observations.pixel_count < LARGE_PICTURE))
        if rollout.state:  # GTrXL takes a sequence's steps at once, so a long one fills a block by itself.
            is_parallel = policy.network.gtrxl and not rollout.comm
            rows = min(SEQUENCE_ROWS, 2 * BLOCK_ROWS // steps) if is_parallel else SEQUENCE_ROWS
        widest = max(1, rows // agents)
        width = math.ceil(columns / (shares * math.ceil(columns / (shares * widest))))
        if width > (unit := max(1, widest // 4)) and not rollout.state:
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
