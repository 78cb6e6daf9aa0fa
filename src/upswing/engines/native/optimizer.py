"""Adam or SOAP, in place on the engine's copy of the weights."""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from upswing.compiler.codegen.formulas import LINE
from upswing.compiler.graph.arrays import move, product
from upswing.compiler.graph.nodes import Leaf, Node
from upswing.compiler.kernels import adam
from upswing.compiler.kernels.jit import Array, aligned
from upswing.compiler.program import Program
from upswing.compiler.threads import ThreadPool
from upswing.compiler.torch_frontend.plans import Work, planned
from upswing.compiler.torch_frontend.weights import Weights
from upswing.engines import soap
from upswing.engines.interface import ADAM, Optimizer

LEAST_SHARE = 8192  # Fewer weights than this are not worth another thread's while.


class Adam:
    def __init__(self, weights: Weights, max_grad_norm: float | None, optimizer: Optimizer = ADAM) -> None:
        self._weights, self._steps = weights, np.zeros(len(weights.named))
        self._moments = {"mean": aligned(len(weights.row)), "square": aligned(len(weights.row))}
        self._gradients = np.empty((0, 0), np.float32)
        self._bases = [_first_bases(weight) if optimizer.soap else {} for weight in weights.tensors]
        self._factors = [float(optimizer.factor(name)) for name in weights.named]
        self.control = np.zeros(adam.CONTROL_SIZE)
        self.control[[adam.BETA1, adam.BETA2, adam.EPS]] = *optimizer.betas, optimizer.eps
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
        for k, j in itertools.product(range(count), np.flatnonzero(is_trained).tolist()):
            span = weights.spans[j]
            part = slice(max(edges[k], span.start), min(edges[k + 1], span.stop))
            if part.start < part.stop:
                sums[k].add(adam.add_up, gradients[:, part], squares[k, j:])
                if not self._bases[j]:
                    self._add_update(updates[k], j, part, weights.row[part], gradients[0, part])
                elif part.start <= (span.start + span.stop) // 2 < part.stop:  # One thread takes the whole matrix.
                    self._add_preconditioned_update(updates[k], j, weights.parts(gradients[0])[j])
        program = pool.side_by_side(sums)
        program.add(adam.begin, squares.reshape(-1), self.control, self._steps, is_trained)
        program.extend(pool.side_by_side(updates))
        return [dict(zip(weights.named, weights.parts(row), strict=True)) for row in gradients], program

    def renew_bases(self) -> None:
        """Call it before each run of steps."""
        for j, bases in enumerate(self._bases):
            if bases and soap.is_due(self._steps.item(j), bases["renewed"].item()):
                soap.renew({key: torch.from_numpy(array) for key, array in self._arrays(j).items()})

    def saved(self) -> list[tuple[Array, Array]]:
        """Every array that a step writes to, with a copy."""
        bases = (array for each in self._bases for array in each.values())
        return [(array, array.copy()) for array in (self._weights.row, *self._moments.values(), self._steps, *bases)]

    def state(self) -> dict[str, dict[str, Any]]:
        return {
            name: {key: array.copy() for key, array in self._arrays(j).items()} | {"steps": self._steps.item(j)}
            for j, name in enumerate(self._weights.named)
        }

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for j, (name, weight) in enumerate(self._weights.named.items()):
            saved = state.get(name) or {"mean": 0, "square": 0, "steps": 0, **soap.first_bases(weight)}
            for key, array in self._arrays(j).items():
                array[...] = np.asarray(saved[key])

    def _arrays(self, j: int) -> dict[str, Array]:
        span, shape = self._weights.spans[j], self._weights.arrays[j].shape
        moments = {key: row[span].reshape(shape) for key, row in self._moments.items()}
        return moments | {"steps": self._steps[j, ...]} | self._bases[j]

    def _add_update(self, program: Program, j: int, part: slice, weight: Array, gradient: Array) -> None:
        rows = weight, gradient, *(row[part] for row in self._moments.values())
        program.add(adam.update, *map(_as_row, rows), self._steps[j:], self.control, self._factors[j])

    def _add_preconditioned_update(self, program: Program, j: int, gradient: Array) -> None:
        arrays: dict[Hashable, Array] = dict([*self._bases[j].items(), ("gradient", gradient)])
        axes = soap.turned_axes(gradient.shape)

        def leaf(name: str) -> Node:
            return Leaf(name, arrays[name].shape)

        def add_writes(writes: dict[Hashable, Node]) -> None:
            arrays.update({name: aligned(node.size).reshape(node.shape) for name, node in writes.items()})
            program.extend(Program(*planned(Work(writes), bf16=False).link(arrays)[:4]))

        def add_to(total: Array, name: str, power: int) -> None:
            program.add(adam.add_to, _as_row(total), _as_row(arrays[name]), power, self.control)

        turned = given = leaf("gradient")
        vectors: dict[Hashable, Node] = {f"outer_{axis}": move(given, axis, 0) for axis in axes}
        arrays["step"] = aligned(gradient.size).reshape(gradient.shape)
        change = leaf("step")
        for axis in axes:
            basis = leaf(f"basis_{axis}")
            turned, change = _along(move(basis, 0, 1), turned, axis), _along(basis, change, axis)

        add_writes({"turned": turned, **{name: product(each, move(each, 0, 1)) for name, each in vectors.items()}})
        for axis in axes:
            add_to(arrays[f"covariance_{axis}"], f"outer_{axis}", 2)
        program.add(adam.clear, _as_row(arrays["step"]))
        self._add_update(program, j, self._weights.spans[j], arrays["step"], arrays["turned"])
        add_writes({"change": change})
        add_to(self._weights.arrays[j], "change", 0)


def _first_bases(weight: torch.Tensor) -> dict[str, Array]:
    arrays = {}
    for key, part in soap.first_bases(weight).items():
        arrays[key] = aligned(part.numel()).reshape(part.shape)
        arrays[key][...] = part.numpy()
    return arrays


def _along(matrix: Node, x: Node, axis: int) -> Node:
    return product(x, move(matrix, 0, 1)) if axis else product(matrix, x)


def _as_row(array: Array) -> Array:
    return array.reshape(1, -1)
