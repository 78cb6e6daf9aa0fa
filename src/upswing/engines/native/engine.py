"""Cuts the work into blocks that fit the cache, and keeps a recorded pass for each shape of block."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from upswing.engines.interface import require_same_parameters
from upswing.engines.loss import LOG_PROB, VALUE, Loss
from upswing.engines.native.memory import Weights
from upswing.engines.native.optimizer import Adam
from upswing.engines.native.passes import Pass
from upswing.kernels import elementwise
from upswing.kernels.program import PerStep, Program
from upswing.nn.policy import Policy
from upswing.rollout import Rollout

BLOCK_ROWS = 128  # Slots in a block without memory. A block's activations then stay in the second-level cache.
SEQUENCE_ROWS = 8  # Sequences in a block with memory.
PADDING = -1  # The slot that fills a block up. It counts for nothing.


class Blocks(NamedTuple):
    """A recorded pass, the index `[blocks, T, N]` that it reads, and one of its scores for each of those slots."""

    program: Program
    slots: np.ndarray
    result: np.ndarray
    state: dict[int, tuple[np.ndarray, np.ndarray]]


class NativeEngine:
    name = "native"

    def __init__(self, policy: Policy, max_grad_norm: float | None = None) -> None:
        self.policy, self._weights = policy, Weights(policy)
        self._adam = Adam(self._weights, max_grad_norm)
        self._recorded: dict[tuple[Any, ...], Blocks] = {}

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> "NativeActor":
        return NativeActor(self.policy, self._weights, rollout, noise)

    def values(self, rollout: Rollout, index: np.ndarray) -> np.ndarray:
        return self._read(rollout, index, VALUE)

    def log_probs(self, rollout: Rollout) -> np.ndarray:
        return self._read(rollout, rollout.slots[: rollout.steps], LOG_PROB)

    def descend(self, rollout: Rollout, index: np.ndarray, loss: Loss, lr: float) -> float:
        steps, columns, agents = index.shape
        count = math.ceil(columns / max(1, (SEQUENCE_ROWS if rollout.state else BLOCK_ROWS) // agents))
        width = math.ceil(columns / count) * agents
        key = rollout, loss, steps, width
        if key not in self._recorded:
            self._recorded[key] = self._record_learning(rollout, loss, steps, width)
        blocks = self._recorded[key]

        rows = index.reshape(steps, -1)
        if (missing := count * width - rows.shape[1]) > 0:
            rows = np.concatenate([rows, np.full((steps, missing), PADDING)], 1)
        blocks.slots[:count] = rows.reshape(steps, count, width).swapaxes(0, 1)
        self._weights.gradient.fill(0)
        self._weights.refresh.run()
        blocks.program.run(0, count)
        self._weights.settle.run()
        return self._adam.step(lr)

    def snapshot(self) -> Callable[[], None]:
        require_same_parameters(self.policy, self._weights.parameters.values())
        saved = [(array, array.copy()) for array in self._adam.changes]

        def restore() -> None:
            for array, value in saved:
                array[...] = value

        return restore

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        return self._adam.state()

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._adam.load_state(state)

    def _record_learning(self, rollout: Rollout, loss: Loss, steps: int, width: int) -> Blocks:
        index = np.zeros((math.ceil(rollout.log_prob.size / (steps * width)), steps, width), np.int64)
        work = Pass(self.policy, self._weights, rollout, index)
        work.outputs()
        work.score()
        work.value()
        work.backward(loss)
        return Blocks(work.after_loading_state(), index, np.zeros(0), {})

    def _read(self, rollout: Rollout, index: np.ndarray, score: int) -> np.ndarray:
        """One score along a whole index: in stretches of time with memory, and in any order without."""
        if (rollout, score) not in self._recorded:
            self._recorded[rollout, score] = self._record_reading(rollout, score)
        blocks = self._recorded[rollout, score]
        count = math.ceil(index.size / blocks.slots[0].size)
        slots = blocks.slots[:count].reshape(-1)
        slots[: index.size], slots[index.size :] = index.ravel(), PADDING
        for part, (first, _) in blocks.state.items():
            first[:] = rollout.state[part]
        self._weights.refresh.run()
        blocks.program.run(0, count)
        return blocks.result.reshape(-1)[: index.size].reshape(index.shape).copy()

    def _record_reading(self, rollout: Rollout, score: int) -> Blocks:
        team, everyone = rollout.agents, rollout.slots[0].size
        shape = (max(1, BLOCK_ROWS // everyone), everyone) if rollout.state else (1, max(1, BLOCK_ROWS // team) * team)
        index = np.zeros((math.ceil(rollout.slots.size / math.prod(shape)), *shape), np.int64)
        result = np.zeros((len(index), 1, index[0].size), np.float32)
        work = Pass(self.policy, self._weights, rollout, index)
        if score == VALUE:
            work.value()
        else:
            work.outputs()
            work.score()
        work.program.add(elementwise.copy_rows, work.scores[score, None], PerStep(result))
        work.carry_state()
        return Blocks(work.program, index, result, work.state())


class NativeActor:
    """A pass whose block t is the rollout's row t."""

    def __init__(self, policy: Policy, weights: Weights, rollout: Rollout, noise: np.ndarray | None) -> None:
        self._weights, self._rollout = weights, rollout
        rows = rollout.steps, rollout.slots[0].size
        work = Pass(policy, weights, rollout, rollout.slots[: rollout.steps].reshape(rows[0], 1, -1))
        work.outputs()
        work.choose(rollout.action.reshape(*rows, -1), None if noise is None else noise.reshape(*rows, -1))
        work.program.add(
            elementwise.copy_rows,
            work.scores[LOG_PROB, None],
            PerStep(rollout.log_prob.reshape(rows[0], 1, -1)),
        )
        if policy.critic and rollout.state:
            work.trunk(policy.critic)  # Only to keep its memory up to date.
        work.carry_state()
        self._state = [first for _, (first, _) in sorted(work.state().items())]
        self._step = work.program
        self.program: Program | None = work.program

    def begin(self) -> None:
        self._weights.reclaim()
        self._weights.refresh.run()
        for part, source in zip(self._state, self._rollout.state, strict=True):
            part[:] = source

    def act(self, t: int) -> None:
        self._step.run(t, t + 1)

    def end(self) -> list[np.ndarray]:
        return [part.copy() for part in self._state]
