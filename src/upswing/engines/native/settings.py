"""An objective's settings as a recording sees them."""

from typing import Any

import numpy as np
import torch

from upswing.compiler.kernels.jit import Array
from upswing.compiler.torch_frontend.watch import Watch
from upswing.objectives.base import Objective


class RecordedSettings:
    """Those that `Objective.scheduled` names become tensors, so that they can change without a new recording."""

    def __init__(self) -> None:
        self._scheduled: dict[str, Array] = {}
        self._form: Any = None
        self._watch: Watch | None = None
        self._fixed: dict[str, Any] = {}  # Kept alive, so that nothing else can take their ids.

    def follow(self, objective: Objective, *context: object) -> bool:
        """Take up the scheduled settings. True if all else, and the `context`, is as it was the last time."""
        fixed = vars(objective).copy()
        del fixed["_named"], fixed["reward_transforms"]  # Neither is recorded.
        for name in objective.scheduled:
            self._scheduled.setdefault(name, np.zeros((), np.float32))[...] = fixed.pop(name)
        before, self._form = self._form, (type(objective), context, list(fixed), list(map(id, fixed.values())))
        self._fixed = fixed
        return before == self._form and not (self._watch and self._watch.has_changed())

    def recordable(self, objective: Objective, *code: object) -> tuple[Objective, Watch]:
        """The objective to record, and a watch on it and on any further `code`, which `follow` keeps from now on."""
        tensors = {name: torch.from_numpy(self._scheduled[name]) for name in objective.scheduled}
        objective = objective.with_settings(**tensors, reward_transforms=())
        watch = Watch((objective, *code))
        self._watch = watch if watch.has_users_code else None  # A stock objective has nothing but its settings.
        return objective, watch
