"""What every kind of task is made of."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from upswing.base.errors import EnvError
from upswing.config.fields import checked

Array = np.ndarray


@dataclass(frozen=True)
class Rules:
    observation_space: Space[Any]
    action_space: Space[Any]
    state: Sequence[float] | Array
    reset: Callable[..., None]
    step: Callable[..., tuple[Any, Any]]
    _: KW_ONLY
    max_steps: int | None = None
    info: tuple[str, ...] = ()
    schedule: Callable[[Array, float], None] | None = None
    render: Callable[[Array], Array] | None = None

    def __post_init__(self) -> None:
        checked("Task.max_steps", self.max_steps, int | None, at_least=1)
        for space in (self.observation_space, self.action_space):
            if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
                raise EnvError(f"A task's spaces are Box, Discrete, MultiDiscrete or MultiBinary, not {space}.")
        if np.any(getattr(self.observation_space, "start", 0)):
            raise EnvError(f"A task's discrete observations count from 0, but its space is {self.observation_space}.")
        if np.ndim(self.state) != 1 or len(self.info) > len(self.state):
            raise EnvError("Task.state must be a flat list of numbers, with an entry for each name in Task.info.")
