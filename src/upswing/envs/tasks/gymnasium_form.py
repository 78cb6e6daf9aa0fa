"""A `Task` as an ordinary Gymnasium env. It runs the same functions uncompiled, so it is their plain twin."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from upswing.envs.tasks.rules import Rules


def blank_observation(task: Rules, *rows: int) -> np.ndarray:
    return np.zeros((*rows, math.prod(task.observation_space.shape or ())), np.float32)


def in_space(row: np.ndarray, space: Space[Any]) -> Any:
    return int(row[0]) if isinstance(space, Discrete) else row.astype(space.dtype).reshape(space.shape or ())


def named_state(task: Rules, state: np.ndarray) -> dict[str, Any]:
    return dict(zip(task.info, state.tolist(), strict=False))


class TaskEnv(gymnasium.Env[Any, Any]):
    def __init__(self, task: Rules, render_mode: str | None = None) -> None:
        self.task, self.render_mode = task, render_mode
        self.metadata = {"render_modes": ["rgb_array"] if task.render else [], "render_fps": 30}
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.state, self._age = np.array(task.state, np.float64), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        obs, self._age = blank_observation(self.task), 0
        self.task.reset(self.state, obs, self.np_random)
        return in_space(obs, self.observation_space), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, self._age = blank_observation(self.task), self._age + 1
        reward, terminated = self.task.step(self.state, np.array(action, np.float64).ravel(), obs, self.np_random)
        truncated = self._age == self.task.max_steps
        info = named_state(self.task, self.state)
        return in_space(obs, self.observation_space), float(reward), bool(terminated), truncated, info

    def render(self) -> Any:
        return self.task.render(self.state) if self.task.render else None
