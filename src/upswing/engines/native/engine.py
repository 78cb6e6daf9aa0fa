"""Cuts the work into blocks that fit the cache, deals them out to threads, and keeps a recorded pass for each shape."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.data.rollout import Rollout
from upswing.engines.interface import SameParameters
from upswing.engines.native.actor import NativeActor
from upswing.engines.native.buffers import Weights
from upswing.engines.native.crew import Crew
from upswing.engines.native.fused_loss import LOG_PROB, VALUE, FusedLoss, stock_term
from upswing.engines.native.optimizer import Adam
from upswing.engines.native.own_loss import OwnLoss
from upswing.engines.native.passes import Pass
from upswing.kernels import elementwise, inputs
from upswing.kernels.program import PerStep, Program
from upswing.nn.policy import Policy
from upswing.objectives.base import Objective

BLOCK_ROWS = 64  # Slots in a block without memory. Every thread's activations then stay in the cache.
SEQUENCE_ROWS = 8  # Sequences in a block with memory.
LEAST_SHARE = 500_000  # Slots times weights. Less than this is not worth another thread's while.
PADDING = -1  # The slot that fills a block up. It counts for nothing.


class Learning(NamedTuple):
    """A program that sums the gradient over the index `slots [blocks, T, N]`, in so many `shares`."""

    program: Program
    slots: np.ndarray
    shares: int


class Reading(NamedTuple):
    """A pass over some envs' part of an index. It gives one score, in `result`, for each of `slots [blocks, T, N]`."""

    envs: slice
    opening: Program
    block: Program
    slots: np.ndarray
    result: np.ndarray


class NativeEngine:
    name = "native"

    def __init__(self, policy: Policy, max_grad_norm: float | None = None, threads: int = 1) -> None:
        self.policy, self._same_parameters = policy, SameParameters(policy)
        # A gradient and transposes for each thread's share. The first also takes the sum.
        self._weights = [Weights(policy) for _ in range(threads)]
        self._adam, self._crew = Adam(self._weights[0], max_grad_norm), Crew(threads)
        self._passes: dict[tuple[Any, ...], tuple[np.ndarray, list[Program]]] = {}
        self._losses: dict[tuple[Any, ...], FusedLoss | OwnLoss] = {}
        self._learning: dict[tuple[Any, ...], Learning] = {}
        self._readings: dict[tuple[Rollout, int], list[Reading]] = {}
        self._reading_programs: dict[tuple[Rollout, int, int], Program] = {}

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> NativeActor:
        return NativeActor(self.policy, self._weights[0], rollout, noise)

    def values(self, rollout: Rollout, index: np.ndarray) -> Tensor:
        return torch.from_numpy(self._read(rollout, index, VALUE))

    def log_probs(self, rollout: Rollout) -> Tensor:
        return torch.from_numpy(self._read(rollout, rollout.slots[: rollout.steps], LOG_PROB))

    def fit(
        self,
        rollout: Rollout,
        minibatches: Sequence[np.ndarray],
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> Mapping[str, Tensor | float]:
        if (key := (rollout, term := stock_term(objective, targets))) not in self._losses:
            self._losses[key] = FusedLoss(rollout, *term) if term else OwnLoss(rollout)
        loss = self._losses[key]
        loss.load(objective, targets)
        norms = [self._descend(rollout, index, loss, lr) for index in minibatches]
        return {**loss.take_means(), "grad_norm": sum(norms) / len(norms)}

    def _descend(self, rollout: Rollout, index: np.ndarray, loss: FusedLoss | OwnLoss, lr: float) -> float:
        if (key := (rollout, loss, index.shape)) not in self._learning:
            self._learning[key] = self._plan_learning(rollout, loss, *index.shape)
        program, slots, shares = self._learning[key]
        count, steps, width = slots.shape
        rows = index.reshape(steps, -1)
        if (missing := count * width - rows.shape[1]) > 0:
            rows = np.concatenate([rows, np.full((steps, missing), PADDING)], 1)
        slots[:] = rows.reshape(steps, count, width).swapaxes(0, 1)
        self._crew.wake(shares)
        if isinstance(loss, OwnLoss):
            program.run()
            loss.differentiate(index)
        else:
            loss.share_out(index)
        program.run()
        return self._adam.step(lr)

    def snapshot(self) -> Callable[[], None]:
        self._same_parameters.require()
        saved = [(array, array.copy()) for array in self._adam.changes]

        def restore() -> None:
            for array, value in saved:
                array[...] = value

        return restore

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        return self._adam.state()

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._adam.load_state(state)

    def _shares(self, steps: int, columns: int, agents: int) -> int:
        return max(1, min(len(self._weights), columns, steps * columns * agents * self.policy.size // LEAST_SHARE))

    def _plan_learning(
        self, rollout: Rollout, loss: FusedLoss | OwnLoss, steps: int, columns: int, agents: int
    ) -> Learning:
        shares = self._shares(steps, columns, agents)
        widest = max(1, (SEQUENCE_ROWS if rollout.state else BLOCK_ROWS) // agents)
        width = math.ceil(columns / (shares * math.ceil(columns / (shares * widest))))
        count = math.ceil(columns / width)
        if (key := (rollout, loss, steps, width)) not in self._passes:
            most = math.ceil(rollout.log_prob.size / (steps * width * agents))
            self._passes[key] = np.zeros((most, steps, width * agents), np.int64), []
        slots, passes = self._passes[key]
        passes += [self._record_learning(rollout, loss, slots, share) for share in range(len(passes), shares)]

        parts = [Program() for _ in range(shares)]
        for share, (part, weights) in enumerate(zip(parts, self._weights, strict=False)):
            part.add(elementwise.clear, weights.gradient)
            part.extend(weights.refresh)
            part.repeat(passes[share], range(share, count, shares))
            part.extend(weights.settle)
        program, total = self._crew.side_by_side(parts), self._weights[0].gradient
        for weights in self._weights[1:shares]:
            program.add(elementwise.add, total, weights.gradient, total)
        return Learning(program, slots[:count], shares)

    def _record_learning(self, rollout: Rollout, loss: FusedLoss | OwnLoss, slots: np.ndarray, share: int) -> Program:
        work = Pass(self.policy, self._weights[share], rollout, slots)
        work.outputs()
        work.score()
        work.value()
        work.backward(loss, share)
        return work.after_loading_state()

    def _read(self, rollout: Rollout, index: np.ndarray, score: int) -> np.ndarray:
        """One score along a whole index: in stretches of time with memory, and in any order without."""
        if (rollout, score) not in self._readings:
            shares = self._shares(*rollout.log_prob.shape)
            self._readings[rollout, score] = [self._record_reading(rollout, score, k, shares) for k in range(shares)]
        readings = self._readings[rollout, score]
        if (key := (rollout, score, len(index))) not in self._reading_programs:
            parts = [Program() for _ in readings]
            for part, reading in zip(parts, readings, strict=True):
                part.extend(reading.opening)
                part.repeat(reading.block, range(math.ceil(index[:, reading.envs].size / reading.slots[0].size)))
            self._reading_programs[key] = self._crew.side_by_side(parts)

        pieces = [index[:, reading.envs] for reading in readings]
        for reading, piece in zip(readings, pieces, strict=True):
            slots = reading.slots.reshape(-1)
            slots[: piece.size], slots[piece.size :] = piece.ravel(), PADDING
        self._crew.wake(len(readings))
        self._reading_programs[key].run()
        results = zip(readings, pieces, strict=True)
        return np.concatenate([reading.result[: piece.size].reshape(piece.shape) for reading, piece in results], 1)

    def _record_reading(self, rollout: Rollout, score: int, share: int, shares: int) -> Reading:
        envs = slice(rollout.envs * share // shares, rollout.envs * (share + 1) // shares)
        team, first_row, weights = rollout.agents, rollout.slots[0, envs].ravel(), self._weights[share]
        everyone = len(first_row)
        shape = (max(1, BLOCK_ROWS // everyone), everyone) if rollout.state else (1, max(1, BLOCK_ROWS // team) * team)
        slots = np.zeros((math.ceil(rollout.slots[:, envs].size / math.prod(shape)), *shape), np.int64)
        result = np.zeros((len(slots), 1, slots[0].size), np.float32)
        work = Pass(self.policy, weights, rollout, slots)
        if score == VALUE:
            work.value()
        else:
            work.outputs()
            work.score()
        work.program.add(elementwise.copy_rows, work.scores[score, None], PerStep(result))
        work.carry_state()
        opening = Program()
        opening.extend(weights.refresh)
        for part, (first, _) in work.state().items():
            opening.add(inputs.gather, rollout.state[part], first_row, first)
        return Reading(envs, opening, work.program, slots, result.reshape(-1))
