"""What a task's forms share: the way between its flat arrays and the values of its spaces."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from upswing.envs.tasks import errors
from upswing.envs.tasks.rules import Array, Rules
from upswing.nn.spaces.observations import MASK


class WholeNumbers(np.ndarray):
    """Floats whose whole entries are read as integers, so that they serve as indexes and as floats alike."""

    def __getitem__(self, index: Any) -> Any:
        entry = super().__getitem__(index)
        return np.int64(entry) if isinstance(entry, np.float64) and entry.is_integer() else entry


def as_whole_numbers(floats: Array) -> Array:
    return floats.view(WholeNumbers)


def as_action(task: Rules, floats: Array) -> Array:
    return floats if np.dtype(task.action_space.dtype).kind == "f" else as_whole_numbers(floats)


def take_step(task: Rules, *arguments: Any) -> tuple[Any, Any]:
    return errors.pair(task.step(*arguments), task.step, task.FORMS["step"])


def blank_observation(task: Rules, *rows: int) -> Array:
    return np.zeros((*rows, task.observation_size), np.float32)


def in_space(row: Array, space: Space[Any]) -> Any:
    return int(row[0]) if isinstance(space, Discrete) else row.astype(space.dtype).reshape(space.shape or ())


def seen_by(task: Any, state: Array, player: int) -> Any:
    obs = blank_observation(task)
    task.observe(state, player, obs)
    return in_space(obs, task.observation_space)


def named_state(task: Rules, state: Array) -> dict[str, Any]:
    return {name: float(state[k]) for k, name in enumerate(task.info)}


def legal_choices(task: Rules, *arguments: Any, rows: tuple[int, ...] = ()) -> Array:
    """The task's mask, as Gymnasium's spaces take one. Without one, everything is legal."""
    legal = np.full((*rows, task.choices), task.mask is None)
    if task.mask:
        task.mask(*arguments, legal)
    return legal.astype(np.int8)


def state_space(task: Rules) -> Box:
    return Box(-np.inf, np.inf, (len(task.state),))


def player_names(count: int) -> tuple[str, ...]:
    return tuple(f"player_{i}" for i in range(count))


def player_space(task: Rules) -> Space[Any]:
    """A game with a mask shows it beside the observation, as PettingZoo's own games do."""
    if task.mask is None:
        return task.observation_space
    return Dict({"observation": task.observation_space, MASK: Box(0, 1, (task.choices,), np.int8)})
