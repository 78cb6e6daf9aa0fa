"""One objective on one rollout: whether its loss can be recorded, and whether that recording still holds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from upswing.compiler.kernels.jit import Array
from upswing.compiler.torch_frontend.rules import UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.engines.native.blocks import BlockShape
from upswing.engines.native.learning import EngineState, Loss, RecordedLearning, SplitLearning
from upswing.engines.native.losses import LossCheck, require_separable
from upswing.envs.rollout import Rollout, flat
from upswing.objectives.base import Objective

RESTLESS = 4  # A loss that had to be recorded for this many updates running is quicker in torch.


class CompiledLoss:
    """If there is an `obstacle`, the loss runs in torch, between the policy's two passes."""

    def __init__(self, setting: EngineState, rollout: Rollout) -> None:
        self._setting, self._rollout = setting, rollout
        self._learning: dict[BlockShape, RecordedLearning | SplitLearning] = {}
        self._form: Any = None
        self._probe: LossCheck | None = None
        self._recordings_running = 0
        self._scheduled: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float32))
        self.obstacle: str | None = None

    def prepare(self, objective: Objective, targets: Mapping[str, Tensor]) -> None:
        settings = {name: value for name, value in vars(objective).items() if name != "_named"}
        for name in objective.scheduled:  # As a tensor, it can change without a new recording.
            settings[name] = self._scheduled[name].fill_(settings[name])
        shapes = [(name, target.shape, target.dtype) for name, target in targets.items()]
        form = type(objective), self._rollout.masked, shapes, [(name, id(value)) for name, value in settings.items()]
        if self.obstacle and form[0] is self._form[0]:
            return
        if form != self._form or self._loss.watch.has_changed() or (self._probe and not self._probe.agrees()):
            self._record(objective.with_settings(**settings), targets)
            self._form = form
        else:
            self._recordings_running = 0
        for name, rows in () if self.obstacle else self._loss.targets.items():
            rows[...] = targets[name].numpy(force=True).reshape(rows.shape)

    def learning(self, minibatches: Sequence[Array]) -> RecordedLearning | SplitLearning:
        setting, example = self._setting, minibatches[0]
        columns = max(index.shape[1] for index in minibatches)
        cut = BlockShape.of(setting.policy, self._rollout, len(example), columns, setting.crew.size)
        if cut not in self._learning:
            given = setting, self._rollout, cut, example
            self._learning[cut] = SplitLearning(*given) if self.obstacle else RecordedLearning(*given, self._loss)
        return self._learning[cut]

    def leave_to_torch(self, obstacle: str) -> None:
        self.obstacle, self._learning = obstacle, {}

    def _record(self, objective: Objective, targets: Mapping[str, Tensor]) -> None:
        arrays = {name: flat(target.numpy(force=True)).copy() for name, target in targets.items()}
        self._loss, self._learning, self.obstacle = Loss(objective, arrays, Watch(objective)), {}, None
        self._recordings_running += 1
        try:
            if self._recordings_running == RESTLESS:
                raise UnsupportedError("numbers in Python that change with every update")
            given = self._setting.weights, self._rollout, objective, arrays, self._setting.watch, self._loss.watch
            require_separable(*given)
            self._probe = LossCheck(*given) if self._loss.watch.has_users_code else None
            if self._probe and not self._probe.agrees():
                raise UnsupportedError("a loss that differs from its own recording")
        except UnsupportedError as error:
            self.obstacle = error.what
