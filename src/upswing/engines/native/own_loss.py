"""A loss that stays in torch, between the native engine's forward and backward passes."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from upswing.data.rollout import Rollout, flat
from upswing.engines.torch.loss import Scores, TorchLoss
from upswing.kernels import elementwise, inputs
from upswing.kernels.compile import Array, kernel
from upswing.kernels.program import PerStep, Program
from upswing.objectives.base import Objective


class OwnLoss:
    """A pass leaves each slot's three scores and its outputs here, and takes their derivatives. Row -1 pads."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        width = 3 + rollout.actions.logit_count + rollout.actions.real.stop - rollout.actions.real.start
        self._scores, self._slopes = np.zeros((2, rollout.log_prob.size + 1, width), np.float32)

    def load(self, objective: Objective, targets: Mapping[str, Tensor]) -> None:
        self._loss = TorchLoss(self._rollout, objective, targets)

    def record(self, program: Program, index: PerStep, scores: Array, derivatives: Array, thread: int) -> None:
        program.add(_scatter, scores.T, index, self._scores[:, :3])
        program.add(inputs.gather, self._slopes[:, :3], index, derivatives.T)

    def record_outputs(self, program: Program, index: PerStep, outputs: Array, d_outputs: Array) -> None:
        slopes = np.zeros(outputs.shape, np.float32)
        program.add(_scatter, outputs, index, self._scores[:, 3:])
        program.add(inputs.gather, self._slopes[:, 3:], index, slopes)
        program.add(elementwise.add, d_outputs, slopes, d_outputs)

    @torch.enable_grad()
    def differentiate(self, index: np.ndarray) -> None:
        """Once a pass over `index` has left its scores."""
        slots = index[flat(self._rollout.valid)[index]]
        scores = torch.from_numpy(self._scores[slots]).requires_grad_()
        loss = self._loss(Scores(*scores[:, :3].unbind(1), scores[:, 3:]), torch.from_numpy(slots))
        self._slopes[index], self._slopes[slots] = 0, torch.autograd.grad(loss, scores)[0].numpy()

    def take_means(self) -> Mapping[str, Tensor]:
        return self._loss.means()


@kernel
def _scatter(source: Array, index: Array, out: Array) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            out[index[i], j] = source[i, j]
