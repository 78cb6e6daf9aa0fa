"""Envs written as plain functions on arrays, which Upswing compiles into its rollouts."""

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
class _TaskBase:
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


@dataclass(frozen=True)
class Task(_TaskBase):
    """A single-agent env in the subset of Python that Numba compiles.

        reset(state, obs, rng)
        step(state, action, obs, rng) -> (reward, terminated)

    `state` is a float64 array that starts as the field of that name and is the task's own to change. `obs` is a
    flat float32 array of zeros, to be filled in. `action` is a flat float64 array within the action space, so a
    Discrete action is `action[0]`. `rng` is a NumPy `Generator`.

    `max_steps` truncates episodes. `info` names the first entries of `state`, which are logged when an episode
    ends. `schedule(states [B, size], progress)` is a curriculum, called in plain Python as training goes from 0
    to 1. `render(state)` gives an RGB picture.
    """

    def env(self, render_mode: str | None = None) -> Any:
        """This task as an ordinary Gymnasium env, uncompiled."""
        from upswing.envs.task_env import TaskEnv

        return TaskEnv(self, render_mode)


@dataclass(frozen=True)
class TeamTask(_TaskBase):
    """As `Task`, for a team in `slots` places. The spaces are one agent's, and arrays have the slots first.

        reset(state, obs, present, rng)
        step(state, action, obs, reward, present, left, rng) -> (terminated, truncated)

    `present` says which slots have an agent, and at least one must. `step` keeps it up to date, and sets `left`
    for an agent whose own episode has terminated; a newcomer may take that slot at once. `most_arrivals` bounds
    the agents of one episode where they come and go. `locate(state, position [slots, 3])` serves a CommNet range.
    """

    _: KW_ONLY
    slots: int
    most_arrivals: int | None = None
    locate: Callable[[Array, Array], None] | None = None

    def env(self, render_mode: str | None = None) -> Any:
        """This task as an ordinary PettingZoo parallel env, uncompiled."""
        from upswing.envs.team_task_env import TeamTaskEnv

        return TeamTaskEnv(self, render_mode)
