"""Adam, in place on the policy's own weights."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.engines.interface import ADAM_BETAS, ADAM_EPS
from upswing.engines.native.buffers import Weights, buffer
from upswing.kernels import adam, elementwise
from upswing.kernels.program import Program


class Adam:
    def __init__(self, weights: Weights, max_grad_norm: float | None) -> None:
        self._weights = weights
        self._moments = {"mean": buffer(*weights.gradient.shape), "square": buffer(*weights.gradient.shape)}
        self._control = np.zeros(adam.CONTROL_SIZE)
        self._control[[adam.BETA1, adam.BETA2, adam.EPS, adam.MAX_NORM]] = (
            *ADAM_BETAS,
            ADAM_EPS,
            max_grad_norm or math.inf,
        )
        # Every array that a step writes to.
        self.changes = [*map(weights.value, weights.parameters.values()), *self._moments.values(), self._control]
        self._programs: dict[tuple[bool, ...], Program] = {}

    def step(self, lr: float) -> float:
        """Step along the weights' gradient, if it is finite, and return its norm before clipping."""
        weights = self._weights
        trainable = tuple([parameter.requires_grad for parameter in weights.parameters.values()])
        if trainable not in self._programs:
            self._programs[trainable] = self._record()
        self._control[adam.LR] = lr
        self._programs[trainable].run()
        return self._control.item(adam.NORM)

    def state(self) -> dict[str, dict[str, Any]]:
        moments, steps = {key: row.copy() for key, row in self._moments.items()}, self._control[adam.STEPS]
        return {
            name: {key: self._weights.part(row, parameter) for key, row in moments.items()} | {"steps": float(steps)}
            for name, parameter in self._weights.parameters.items()
        }

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for name, parts in state.items():
            for key, row in self._moments.items():
                self._weights.part(row, self._weights.parameters[name])[...] = np.asarray(parts[key])
        self._control[adam.STEPS] = max(float(parts["steps"]) for parts in state.values())

    def _record(self) -> Program:
        weights, program, updates = self._weights, Program(), Program()
        for parameter in weights.parameters.values():
            parts = (weights.part(row, parameter) for row in (weights.gradient, *self._moments.values()))
            rows = [array.reshape(1, -1, copy=False) for array in (weights.value(parameter), *parts)]
            if parameter.requires_grad:
                updates.add(adam.update, *rows, self._control)
            else:
                program.add(elementwise.clear, rows[1])
        program.add(adam.begin, weights.gradient, self._control)
        program.extend(updates)
        return program
