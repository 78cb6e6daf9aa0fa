"""Envs written as plain functions on arrays."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from upswing.base.settings import checked
from upswing.envs.tasks.errors import Form
from upswing.envs.tasks.gymnasium_form import TaskEnv
from upswing.envs.tasks.rules import Array, Rules


@dataclass(frozen=True)
class Task(Rules):
    """A single-agent env, as functions on flat arrays.

        reset(state, obs, rng)
        step(state, action, obs, rng) -> (reward, terminated)
        mask(state, legal)

    `state` is a float64 array that starts as the field of that name and is the task's own to change. `obs` is a
    flat float32 array of zeros, to be filled in. `action` is a flat array within the action space, so a Discrete
    action is `action[0]`, and can be an index. `rng` is a NumPy `Generator`. The optional `mask` sets to True the
    entries of `legal [choices]` that may be chosen.

    `max_steps` truncates episodes. `info` names the first entries of `state`, which are logged when an episode
    ends. `schedule(states [B, size], progress)` is a curriculum, called in plain Python as training goes from 0
    to 1. `render(state)` gives an RGB picture.
    """

    FORMS: ClassVar = {
        "reset": Form("state, obs, rng"),
        "step": Form("state, action, obs, rng", "(reward, terminated)"),
        "mask": Form("state, legal"),
    }

    def env(self, render_mode: str | None = None) -> Any:
        """This task as an ordinary Gymnasium env."""
        return TaskEnv(self, render_mode)


@dataclass(frozen=True)
class TeamTask(Rules):
    """As `Task`, for a team in `slots` places. The spaces are one agent's, and arrays have the slots first.

        reset(state, obs, present, rng)
        step(state, action, obs, reward, present, left, rng) -> (terminated, truncated)
        mask(state, legal)

    `present` says which slots have an agent, and at least one must. `step` keeps it up to date, and sets `left`
    for an agent whose own episode has terminated; a newcomer may take that slot at once. `most_arrivals` bounds
    the agents of one episode where they come and go. `locate(state, position [slots, 3])` serves a CommNet range.
    A central critic is shown `state`.
    """

    FORMS: ClassVar = {
        "reset": Form("state, obs, present, rng"),
        "step": Form("state, action, obs, reward, present, left, rng", "(terminated, truncated)"),
        "mask": Form("state, legal"),
        "locate": Form("state, position"),
    }

    _: KW_ONLY
    slots: int
    most_arrivals: int | None = None
    locate: Callable[[Array, Array], None] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checked("TeamTask.slots", self.slots, int, at_least=1)

    def env(self, render_mode: str | None = None) -> Any:
        """This task as an ordinary PettingZoo parallel env."""
        from upswing.envs.tasks.parallel_form import TeamTaskEnv

        return TeamTaskEnv(self, self.slots, self.most_arrivals, render_mode)


@dataclass(frozen=True)
class TurnTask(Rules):
    """As `Task`, for a game whose `players`, numbered from 0, move one at a time. A step is one move.

        reset(state, rng) -> first_player
        step(state, player, action, reward, rng) -> (next_player, terminated)
        observe(state, player, obs)
        mask(state, player, legal)

    `step` plays `player`'s action, and writes what that gives to anyone into `reward [players]`, which is zeros.
    The same player may move again. Every player's episode ends with the game. `observe` fills in what one player
    knows, and may be asked about any of them; a central critic is shown all of `state`. `render(state, player)`
    gives the text that one player may see.
    """

    FORMS: ClassVar = {
        "reset": Form("state, rng", "the number of the first player"),
        "step": Form("state, player, action, reward, rng", "(next_player, terminated)"),
        "observe": Form("state, player, obs"),
        "mask": Form("state, player, legal"),
    }

    _: KW_ONLY
    observe: Callable[[Array, int, Array], None]
    players: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        checked("TurnTask.players", self.players, int, at_least=1)

    def env(self, render_mode: str | None = None) -> Any:
        """This task as an ordinary PettingZoo AEC env. `render_mode="ansi"` renders text."""
        from upswing.envs.tasks.turn_form import TurnTaskEnv

        return TurnTaskEnv(self, self.players, render_mode)
