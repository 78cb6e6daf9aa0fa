"""A `TurnTask` as an ordinary PettingZoo AEC env."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from upswing.base.errors import ConfigError, EnvError
from upswing.base.imports import require
from upswing.envs.tasks import forms
from upswing.envs.tasks.rules import Array, Rules
from upswing.nn.spaces.observations import MASK

AECEnv: Any = require("pettingzoo", extra="multiagent", purpose="A task's PettingZoo form").AECEnv


class TurnTaskEnv(AECEnv):
    """`render()` gives the text that the player whose turn it is may see."""

    def __init__(self, task: Rules, players: int, render_mode: str | None) -> None:
        modes = ["ansi"] if task.render else []
        if render_mode not in (None, *modes):
            fix = "It renders text, with render_mode='ansi'." if modes else "Give the task a `render`."
            raise ConfigError(f"This game has no render mode {render_mode!r}. {fix}")
        self.task, self.render_mode = task, render_mode
        self.metadata = {"name": "upswing_game", "render_modes": modes, "is_parallelizable": False}
        self.possible_agents, self.state_space = list(forms.player_names(players)), forms.state_space(task)
        self._spaces = copy.deepcopy((forms.player_space(task), task.action_space))  # Each has a random stream.
        self._state, self._rng = np.array(task.state, np.float64), np.random.default_rng()
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Space[Any]:
        return self._spaces[0]

    def action_space(self, agent: str) -> Space[Any]:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._age, self._is_over, self._skip_agent_selection = 0, False, None
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._report(np.zeros(len(self.agents)), terminated=False, truncated=False)
        self._give_turn(self.task.reset(self._state, self._rng))

    def step(self, action: Any) -> None:
        if self._is_over:
            self._was_dead_step(action)
            return
        task, player = self.task, self.possible_agents.index(self.agent_selection)
        self._require_legal(player, action)
        action, reward = forms.as_action(task, np.array(action, np.float64).ravel()), np.zeros(len(self.agents))
        following, terminated = forms.take_step(task, self._state, player, action, reward, self._rng)
        self._age += 1
        self._is_over = bool(terminated) or self._age == task.max_steps
        self._cumulative_rewards[self.agent_selection] = 0.0
        self._report(reward, terminated=bool(terminated), truncated=self._is_over and not terminated)
        self._give_turn((player + 1) % len(self.agents) if self._is_over else following)

    def observe(self, agent: str) -> Any:
        task, player = self.task, self.possible_agents.index(agent)
        seen = forms.seen_by(task, self._state, player)
        if task.mask is None:
            return seen
        moves = agent == self.agent_selection and not self._is_over
        legal = forms.legal_choices(task, self._state, player) if moves else np.zeros(task.choices, np.int8)
        return {"observation": seen, MASK: legal}

    def state(self) -> Array:
        return self._state.astype(np.float32)

    def render(self) -> str | None:
        if self.render_mode is None or self.task.render is None:
            return None
        return self.task.render(self._state, self.possible_agents.index(self.agent_selection))

    def close(self) -> None:
        pass

    def _report(self, reward: Array, *, terminated: bool, truncated: bool) -> None:
        self.rewards = dict(zip(self.agents, reward.tolist(), strict=True))
        self.terminations = dict.fromkeys(self.agents, terminated)
        self.truncations = dict.fromkeys(self.agents, truncated)
        self.infos = {agent: forms.named_state(self.task, self._state) for agent in self.agents}
        self._accumulate_rewards()

    def _give_turn(self, player: Any) -> None:
        if np.ndim(player) or player not in range(len(self.agents)):
            raise EnvError(f"The task gives the turn to {player!r}. Return a number from 0 to {len(self.agents) - 1}.")
        self.agent_selection = self.agents[int(player)]

    def _require_legal(self, player: int, action: Any) -> None:
        space = self.task.action_space
        if isinstance(space, Discrete):
            legal = (space.start + forms.legal_choices(self.task, self._state, player).nonzero()[0]).tolist()
            if action not in legal:
                raise EnvError(f"{self.agent_selection} cannot play {action!r}. The legal actions are {legal}.")
