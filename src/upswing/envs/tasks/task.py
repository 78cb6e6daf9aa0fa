"""Envs written as plain functions on arrays, which Upswing compiles into its rollouts."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from upswing.envs.tasks.gymnasium_form import TaskEnv
from upswing.envs.tasks.rules import Array, Rules


@dataclass(frozen=True)
class Task(Rules):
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
        return TaskEnv(self, render_mode)


@dataclass(frozen=True)
class TeamTask(Rules):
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
        from upswing.envs.tasks.parallel_form import TeamTaskEnv

        return TeamTaskEnv(self, self.slots, self.most_arrivals, self.locate, render_mode)
