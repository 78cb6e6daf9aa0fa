"""An objective's settings as a recording sees them."""

from typing import Any

import numpy as np
import torch

from upswing.compiler.kernels.jit import Array
from upswing.objectives.base import Objective


class RecordedSettings:
    """Those that `Objective.scheduled` names become tensors, so that they can change without a new recording."""

    def __init__(self) -> None:
        self._scheduled: dict[str, Array] = {}
        self._form: Any = None
        self._fixed: dict[str, Any] = {}  # Kept alive, so that nothing else can take their ids.

    def follow(self, objective: Objective, *context: object) -> bool:
        """Take up the scheduled settings. True if all others, and the `context`, are as they were the last time."""
        fixed = vars(objective).copy()
        del fixed["_named"], fixed["reward_transforms"]  # Neither is recorded.
        for name in objective.scheduled:
            self._scheduled.setdefault(name, np.zeros((), np.float32))[...] = fixed.pop(name)
        before, self._form = self._form, (type(objective), context, list(fixed), list(map(id, fixed.values())))
        self._fixed = fixed
        return bool(before == self._form)

    def recordable(self, objective: Objective) -> Objective:
        tensors = {name: torch.from_numpy(self._scheduled[name]) for name in objective.scheduled}
        return objective.with_settings(**tensors, reward_transforms=())
