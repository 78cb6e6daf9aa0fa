"""What every kind of task is made of."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from upswing.base.errors import EnvError
from upswing.base.settings import checked
from upswing.envs.tasks import errors
from upswing.nn.spaces.leaves import choices_of, leaves_of

Array = np.ndarray


@dataclass(frozen=True)
class Rules(ABC):
    # How each of its functions is called.
    FORMS: ClassVar[dict[str, errors.Form]] = {}

    observation_space: Space[Any]
    action_space: Space[Any]
    state: Sequence[float] | Array
    reset: Callable[..., Any]
    step: Callable[..., tuple[Any, Any]]
    _: KW_ONLY
    max_steps: int | None = None
    info: tuple[str, ...] = ()
    schedule: Callable[[Array, float], None] | None = None
    render: Callable[..., Any] | None = None
    mask: Callable[..., None] | None = None
    observation_size: int = field(init=False, repr=False)
    choices: int = field(init=False, repr=False)  # The length of one agent's mask.

    def __post_init__(self) -> None:
        checked("Task.max_steps", self.max_steps, int | None, at_least=1)
        for space in (self.observation_space, self.action_space):
            if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
                raise EnvError(f"A task's spaces are Box, Discrete, MultiDiscrete or MultiBinary, not {space}.")
        if np.any(getattr(self.observation_space, "start", 0)):
            raise EnvError(f"A task's discrete observations count from 0, but its space is {self.observation_space}.")
        if np.ndim(self.state) != 1 or len(self.info) > len(self.state):
            raise EnvError("Task.state must be a flat list of numbers, with an entry for each name in Task.info.")
        if self.mask and isinstance(self.action_space, Box):
            raise EnvError("The task has a mask, but its actions are a Box, which has no choices to forbid. Drop it.")
        for role, form in self.FORMS.items():
            if function := getattr(self, role):
                vars(self)[role] = function = getattr(function, "py_func", function)  # From under @numba.njit.
                errors.check_definition(function, role, form)
        choices = choices_of(list(leaves_of(self.action_space, "action"))).sum()
        vars(self).update(observation_size=math.prod(self.observation_space.shape or ()), choices=int(choices))

    @abstractmethod
    def env(self, render_mode: str | None = None) -> Any:
        """This task as an ordinary env."""
