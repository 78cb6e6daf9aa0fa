"""Several policies that act as one agent."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from upswing.agents.agent import IS_TEAM, Agent
from upswing.base.errors import ConfigError, EnvError
from upswing.engines.interface import Engine
from upswing.nn.policy import Policy
from upswing.nn.spaces.interface import SHARED, Interface


class MultiPolicyAgent(Agent):
    """Each of the env's agents is played by its own side. `sides` has each policy as an agent by itself."""

    def __init__(self, interface: Interface, sides: Mapping[str, Agent]) -> None:
        self.interface, self.sides = interface, dict(sides)
        self.masked = any(side.masked for side in sides.values())
        self.contested, self.randomized = any(side.contested for side in sides.values()), False
        self.preparation = next(iter(sides.values())).preparation
        self._side_of = {agent: side for side in sides.values() for agent in side.interface.agents or ()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def policy(self) -> Policy:
        raise ConfigError(f"This agent has a policy for each of {list(self.sides)}. Choose one: agent.sides[name].")

    @property
    def engine(self) -> Engine:
        raise ConfigError(f"This agent has an engine for each of {list(self.sides)}. Choose one: agent.sides[name].")

    @property
    def engines(self) -> dict[str, Engine]:
        return {name: side.engine for name, side in self.sides.items()}

    def reset(self, *, seed: int | None = None) -> None:
        for number, side in enumerate(self.sides.values()):
            side.reset(seed=None if seed is None else int(np.random.default_rng([seed, number]).integers(2**31)))

    def act(self, obs: Any, **given: Any) -> Any:
        return self._ask(Agent.act, obs, given)

    def act_batch(self, obs: Any, **given: Any) -> Any:
        if not self.interface.takes_turns:
            raise ConfigError(IS_TEAM)
        return self._ask(Agent.act_batch, obs, given)

    def probabilities(self, obs: Any, **given: Any) -> Any:
        return self._ask(Agent.probabilities, obs, given)

    def value(self, obs: Any, **given: Any) -> Any:
        return self._ask(Agent.value, obs, given)

    def _borrow(self) -> dict[str, Engine]:
        return {name: side._borrow()[SHARED] for name, side in self.sides.items()}

    def _sides(self) -> dict[str, tuple[Policy, bool]]:
        return {name: side._sides()[SHARED] for name, side in self.sides.items()}

    def _ask(self, method: Callable[..., Any], obs: Any, given: dict[str, Any]) -> Any:
        if self.interface.takes_turns or given.get("player") is not None:
            if (side := self._side_of.get(given.get("player"))) is None:
                raise ConfigError(
                    f"Say who is to move, with player= one of {list(self._side_of)}, not {given.get('player')!r}."
                )
            return method(side, obs, **given)
        if not isinstance(obs, Mapping):
            raise EnvError(f"A team takes a dict of observations by agent, not a {type(obs).__name__}.")
        if unknown := [agent for agent in obs if agent not in self._side_of]:
            raise EnvError(f"Agent {unknown[0]!r} has no policy. There are policies for {list(self._side_of)}.")
        answers, live = dict[Any, Any](), given.get("agents")
        for side in self.sides.values():
            own = {agent: seen for agent, seen in obs.items() if self._side_of[agent] is side}
            agents = None if live is None else [agent for agent in live if self._side_of.get(agent) is side]
            answers |= method(side, own, **given | {"agents": agents})
        return answers
