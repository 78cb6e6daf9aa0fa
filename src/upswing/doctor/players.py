"""Plays a Gymnasium env or a PettingZoo parallel env at random, through one interface keyed by agent."""

import contextlib
import copy
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.utils import passive_env_checker

from upswing.base.extras import require
from upswing.nn.spaces.observations import MASK


class OldApi(Exception):
    """Says in what way the env speaks the old Gym API."""


@dataclass
class Turn:
    """What one call of `reset` or `step` gave. `masks` has an entry for each agent that must act next."""

    method: str
    observations: dict[Any, Any]
    masks: dict[Any, Any]
    rewards: dict[Any, Any] = field(default_factory=dict)


class Player:
    """A single agent is a team of one, named None."""

    def __init__(self, env: Any) -> None:
        self.env, self.is_team = env, callable(getattr(env, "observation_space", None))
        self.masked = False
        self._random = np.random.default_rng(0)

    def observation_space(self, agent: Any) -> Space[Any]:
        return self.env.observation_space(agent) if self.is_team else self.env.observation_space

    def reset(self, seed: int | None) -> Turn:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            raise OldApi("reset() does not take the keywords seed and options.") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise OldApi("reset() does not return the pair (observation, info).")
        observations, infos = map(self._by_agent, result)
        return Turn("reset", observations, self._masks(observations, infos, ended=False))

    def step(self, turn: Turn) -> Turn:
        actions = {agent: self._action(agent, mask) for agent, mask in turn.masks.items()}
        result = self.env.step(actions if self.is_team else actions[None])
        if len(result) == 4:
            raise OldApi("step() returns four values, with one `done` for terminated and truncated.")
        if not isinstance(result[4], Mapping):
            raise TypeError(f"step() returns a {type(result[4]).__name__} as `info`, which must be a dict")
        observations, rewards, _, _, infos = map(self._by_agent, result)
        ended = not self.is_team and bool(result[2] or result[3])
        return Turn("step", observations, self._masks(observations, infos, ended=ended), rewards)

    def run_own_checker(self) -> None:
        """Run the checks of the env's own library, which raise at a fault."""
        if not self.is_team:
            passive_env_checker.check_action_space(self.env.action_space)
            passive_env_checker.check_observation_space(self.env.observation_space)
            passive_env_checker.env_reset_passive_checker(self.env, seed=0, options=None)
            passive_env_checker.env_step_passive_checker(self.env, self._action(None, self.reset(0).masks[None]))
        elif not self.masked:  # It would take illegal actions.
            test = require("pettingzoo.test.parallel_test", extra="multiagent", purpose="Checking a team's env")
            with contextlib.redirect_stdout(io.StringIO()):
                test.parallel_api_test(self.env, num_cycles=100)

    def _by_agent(self, value: Any) -> dict[Any, Any]:
        return dict(value) if self.is_team else {None: value}

    def _masks(self, observations: dict[Any, Any], infos: dict[Any, Any], *, ended: bool) -> dict[Any, Any]:
        masks = {}
        for agent in self.env.agents if self.is_team else [] if ended else [None]:
            sources = (observations[agent], infos.get(agent))
            masks[agent] = next((s[MASK] for s in sources if isinstance(s, Mapping) and MASK in s), None)
            if not self.is_team and self.env.has_wrapper_attr("action_masks"):
                masks[agent] = self.env.get_wrapper_attr("action_masks")()
            self.masked |= masks[agent] is not None
        return masks

    def choices(self, agent: Any, mask: Any) -> list[Any]:
        """The mask as one array for each choice that the agent makes. Empty where no mask applies."""
        space = self.env.action_space(agent) if self.is_team else self.env.action_space
        if mask is None or not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return []
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        flat = np.concatenate([np.ravel(part) for part in mask]).astype(bool)
        if len(flat) != sizes.sum():
            raise ValueError(f"the action mask has {len(flat)} entries, but {space} needs {sizes.sum()}")
        return np.split(flat, sizes.cumsum()[:-1])

    def _action(self, agent: Any, mask: Any) -> Any:
        space = self.env.action_space(agent) if self.is_team else self.env.action_space
        if legal := self.choices(agent, mask):
            picks = [self._random.choice(np.flatnonzero(part)) for part in legal]
            return np.reshape(picks, space.shape) + space.start
        space = copy.deepcopy(space)  # Seeding the env's own space would change what it samples later.
        space.seed(int(self._random.integers(2**31)))
        return space.sample()
