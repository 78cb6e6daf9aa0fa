"""Adam, in place on the engine's copy of the weights."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from upswing.compiler.codegen.formulas import LINE
from upswing.compiler.kernels import adam
from upswing.compiler.kernels.jit import Array, aligned
from upswing.compiler.program import Program
from upswing.compiler.threads import ThreadPool
from upswing.compiler.torch_frontend.weights import Weights
from upswing.engines.interface import ADAM_BETAS, ADAM_EPS

LEAST_SHARE = 8192  # Fewer weights than this are not worth another thread's while.


class Adam:
    def __init__(self, weights: Weights, max_grad_norm: float | None) -> None:
        self._weights, self._steps = weights, np.zeros(len(weights.named))
        self._moments = {"mean": aligned(len(weights.row)), "square": aligned(len(weights.row))}
        self._gradients = np.empty((0, 0), np.float32)
        self.control = np.zeros(adam.CONTROL_SIZE)
        self.control[[adam.BETA1, adam.BETA2, adam.EPS]] = *ADAM_BETAS, ADAM_EPS
        self.control[adam.MAX_NORM] = max_grad_norm or math.inf

    def record(self, trained: Collection[str], shares: int, pool: ThreadPool) -> tuple[list[dict[str, Array]], Program]:
        """Where each thread leaves its gradients of the `trained` weights, and a program that steps along their sum."""
        weights, size = self._weights, len(self._weights.row)
        if len(self._gradients) < shares:
            self._gradients = aligned(shares * size).reshape(shares, size)
        gradients, count = self._gradients[:shares], max(1, min(shares, size // LEAST_SHARE))
        is_trained = np.array([name in trained for name in weights.named])
        edges = [size // LINE * k // count * LINE for k in range(count + 1)]
        sums, updates = [Program() for _ in range(count)], [Program() for _ in range(count)]
        squares = np.zeros((count, len(is_trained)))
        for k, j in itertools.product(range(count), np.flatnonzero(is_trained)):
            part = slice(max(edges[k], weights.spans[j].start), min(edges[k + 1], weights.spans[j].stop))
            if part.start < part.stop:
                sums[k].add(adam.add_up, gradients[:, part], squares[k, j:])
                rows = (row[None, part] for row in (weights.row, gradients[0], *self._moments.values()))
                updates[k].add(adam.update, *rows, self._steps[j:], self.control)
        program = pool.side_by_side(sums)
        program.add(adam.begin, squares.reshape(-1), self.control, self._steps, is_trained)
        program.extend(pool.side_by_side(updates))
        return [dict(zip(weights.named, weights.parts(row), strict=True)) for row in gradients], program

    def saved(self) -> list[tuple[Array, Array]]:
        """Every array that a step writes to, with a copy."""
        return [(array, array.copy()) for array in (self._weights.row, *self._moments.values(), self._steps)]

    def state(self) -> dict[str, dict[str, Any]]:
        means, squares = (self._weights.parts(row.copy()) for row in self._moments.values())
        rows = zip(self._weights.named, means, squares, self._steps.tolist(), strict=True)
        return {name: {"mean": mean, "square": square, "steps": steps} for name, mean, square, steps in rows}

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for key, row in self._moments.items():
            for name, part in zip(self._weights.named, self._weights.parts(row), strict=True):
                part[...] = np.asarray(state[name][key]) if name in state else 0
        self._steps[:] = [float(state[name]["steps"]) if name in state else 0 for name in self._weights.named]
