"""A `TeamTask` as an ordinary PettingZoo parallel env."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium import Space

from upswing.base.imports import require
from upswing.envs.rollout import POSITION_SIZE
from upswing.envs.tasks import forms
from upswing.envs.tasks.rules import Rules
from upswing.nn.spaces.observations import MASK

ParallelEnv: Any = require("pettingzoo", extra="multiagent", purpose="A task's PettingZoo form").ParallelEnv


class TeamTaskEnv(ParallelEnv):
    """PettingZoo forbids an agent's return, so each arrival has a name of its own."""

    def __init__(self, task: Rules, slots: int, most_arrivals: int | None, render_mode: str | None) -> None:
        self.task, self.render_mode, self.state_space = task, render_mode, forms.state_space(task)
        self._size, self._most_arrivals = slots, most_arrivals
        self.metadata = {
            "name": "upswing_task",
            "render_modes": ["rgb_array"] if task.render else [],
            "render_fps": 3,
            "max_agents": self._size,
        }
        self.possible_agents = [f"agent_{i}" for i in range(self._most_arrivals or self._size)]
        self._spaces = copy.deepcopy((task.observation_space, task.action_space))  # Each has a random stream.
        self.agents: list[str] = []
        self._state, self._rng = np.array(task.state, np.float64), np.random.default_rng()
        self._present = np.zeros(self._size, np.bool_)
        self._slots: dict[str, int] = {}
        self._age = self._arrivals = 0

    def observation_space(self, agent: str) -> Space[Any]:
        return self._spaces[0]

    def action_space(self, agent: str) -> Space[Any]:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._present[:], self._slots, self._age, self._arrivals = False, {}, 0, 0
        obs = forms.blank_observation(self.task, self._size)
        self.task.reset(self._state, obs, self._present, self._rng)
        self._welcome()
        return self._show(obs, self._slots)

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        task, acted = self.task, self._slots
        action = np.zeros((self._size, math.prod(task.action_space.shape or ())))
        for agent, slot in acted.items():
            action[slot] = np.ravel(actions[agent])
        obs, reward, left = (
            forms.blank_observation(task, self._size),
            np.zeros(self._size),
            np.zeros(self._size, np.bool_),
        )
        over, cut = forms.take_step(
            task, self._state, forms.as_action(task, action), obs, reward, self._present, left, self._rng
        )
        self._age += 1
        cut = cut or self._age == task.max_steps

        if over or cut:
            self._present[:] = False
        self._slots = {agent: slot for agent, slot in acted.items() if self._present[slot] and not left[slot]}
        self._welcome()
        everyone = acted | self._slots
        terminated = {agent: agent in acted and bool(over or left[slot]) for agent, slot in everyone.items()}
        truncated = {agent: bool(cut) and not terminated[agent] for agent in everyone}
        rewards = {agent: float(reward[slot]) if agent in acted else 0.0 for agent, slot in everyone.items()}
        observations, infos = self._show(obs, everyone)
        return observations, rewards, terminated, truncated, infos

    def state(self) -> np.ndarray:
        return self._state.astype(np.float32)

    def render(self) -> Any:
        return self.task.render(self._state) if self.task.render else None

    def _welcome(self) -> None:
        seated = set(self._slots.values())
        for slot in np.flatnonzero(self._present).tolist():
            if slot not in seated:
                self._slots[self.possible_agents[self._arrivals if self._most_arrivals else slot]] = slot
                self._arrivals += 1
        self.agents = list(self._slots)

    def _show(self, obs: np.ndarray, slots: dict[str, int]) -> tuple[dict[str, Any], dict[str, Any]]:
        infos = {agent: forms.named_state(self.task, self._state) for agent in slots}
        if self.task.mask and self.agents:
            legal = forms.legal_choices(self.task, self._state, rows=(self._size,))
            for agent, slot in self._slots.items():
                infos[agent][MASK] = legal[slot]
        if locate := getattr(self.task, "locate", None):
            position = np.zeros((self._size, POSITION_SIZE), np.float32)
            locate(self._state, position)
            for agent, slot in slots.items():
                infos[agent]["position"] = position[slot]
        return {agent: forms.in_space(obs[slot], self.task.observation_space) for agent, slot in slots.items()}, infos
