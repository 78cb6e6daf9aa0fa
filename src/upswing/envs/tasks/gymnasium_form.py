"""A `Task` as an ordinary Gymnasium env. It is trained and compiled as any other."""

from typing import Any

import gymnasium
import numpy as np

from upswing.envs.tasks.forms import as_action, blank_observation, in_space, legal_choices, named_state, take_step
from upswing.envs.tasks.rules import Rules
from upswing.nn.spaces.observations import MASK


class TaskEnv(gymnasium.Env[Any, Any]):
    def __init__(self, task: Rules, render_mode: str | None = None) -> None:
        self.task, self.render_mode = task, render_mode
        self.metadata = {"render_modes": ["rgb_array"] if task.render else [], "render_fps": 30}
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.state, self.age = np.array(task.state, np.float64), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        obs, self.age = blank_observation(self.task), 0
        self.task.reset(self.state, obs, self.np_random)
        return in_space(obs, self.observation_space), self._mask()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        task = self.task
        obs, self.age = blank_observation(task), self.age + 1
        action = as_action(task, np.array(action, np.float64).ravel())
        reward, terminated = take_step(task, self.state, action, obs, self.np_random)
        truncated = self.age == task.max_steps
        info = named_state(task, self.state)
        if task.mask and not (terminated or truncated):
            info |= self._mask()
        return in_space(obs, self.observation_space), float(reward), bool(terminated), truncated, info

    def render(self) -> Any:
        return self.task.render(self.state) if self.task.render else None

    def _mask(self) -> dict[str, Any]:
        return {MASK: legal_choices(self.task, self.state)} if self.task.mask else {}
