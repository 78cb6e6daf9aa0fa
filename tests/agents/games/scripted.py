"""A turn-based env that follows a script, and an objective that keeps what it is given."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

import upswing as up


class Script(AECEnv):
    """Each move is `(player, rewards, ends)`, where `ends` maps players to "terminated" or "truncated".

    A player sees the number of moves made so far. Whoever is left after the last move terminates.
    """

    metadata: ClassVar = {"name": "script"}

    def __init__(self, moves, players="ab"):
        super().__init__()
        self.moves, self.possible_agents = moves, list(players)

    def observation_space(self, agent):
        return Box(0, 99, (1,))

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agent):
        return np.array([self.count], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.count, self.agent_selection = self.possible_agents[:], 0, self.moves[0][0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player] or self.truncations[player]:
            return self._was_dead_step(action)
        _, rewards, ends = self.moves[self.count]
        self.count += 1
        self._cumulative_rewards[player] = 0
        self.rewards = {agent: rewards.get(agent, 0) for agent in self.agents}
        self._accumulate_rewards()
        if self.count == len(self.moves):
            ends = dict.fromkeys(self.agents, "terminated") | ends
        else:
            self.agent_selection = self.moves[self.count][0]
        for agent, how in ends.items():
            (self.terminations if how == "terminated" else self.truncations)[agent] = True
        return self._deads_step_first()


class Rivals(ParallelEnv):
    """One step, in which `left` is paid for action 0 and `right` for action 1. `odd` has other spaces."""

    metadata: ClassVar = {"name": "rivals"}

    def __init__(self, odd=False):
        self.possible_agents = ["left", "odd", "right"] if odd else ["left", "right"]

    def observation_space(self, agent):
        return Box(-1, 1, (2,)) if agent == "odd" else Discrete(2)

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if agent == "odd" else Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return self._seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {"left": float(actions["left"] == 0), "right": float(actions["right"] == 1)}
        if "odd" in actions:
            rewards["odd"] = float(actions["odd"][0])
        self.agents = []
        return self._seen(), rewards, dict.fromkeys(rewards, True), dict.fromkeys(rewards, False), {}

    def _seen(self):
        return {agent: np.ones(2, np.float32) if agent == "odd" else 1 for agent in self.possible_agents}


@dataclass(frozen=True)
class Recording(up.Reinforce):
    """Keeps `(player, observation, reward, terminated, one-step return)` of each valid step."""

    lr: float = 1e-30
    gamma: float = 0.5
    normalize_returns: bool = False
    seen: list = field(default_factory=list)

    def targets(self, steps):
        one_step = up.returns.lambda_returns(*steps, gamma=self.gamma, lam=0)
        parts = steps.fields["player"], steps.observation[..., 0], steps.reward, steps.terminated, one_step
        self.seen.extend(zip(*(part[steps.valid].tolist() for part in parts), strict=True))
        return super().targets(steps)
