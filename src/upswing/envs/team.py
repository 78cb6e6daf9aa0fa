"""PettingZoo parallel envs: agents that join and leave, in any order and with any spaces."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from upswing.base.errors import EnvError
from upswing.envs.copying import NUMBERS, Copier
from upswing.envs.gym_api import reset_result, wrong_step_result
from upswing.envs.protocol import as_reward, observe, observe_last
from upswing.envs.rollout import POSITION_SIZE, Rollout
from upswing.envs.world_state import PettingZooEnvs, WorldState
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.observations import MASK

INPUTS = MASK, "position", "neighbours"  # Those parts of an agent's info are no measures.


class Seats:
    """Which slot each of one env's live agents has. Named slots are fixed; otherwise a free one is taken."""

    def __init__(self, interface: Interface, b: int) -> None:
        self._size, self._b = interface.slots, b
        self._named = {name: slot for slot, name in enumerate(interface.agents or ())}
        self._in_order = sorted(self._named, key=_rank)
        self.taken: dict[Any, int] = {}

    def show(
        self,
        rollout: Rollout,
        t: int,
        live: Iterable[Any],
        obs: Mapping[Any, Any],
        infos: Mapping[Any, Any],
        masks: Mapping[Any, Any] | None = None,
        reserved: Sequence[int] = (),
    ) -> None:
        """Write row t for the `live` agents. Newcomers get a slot that is not `reserved`, and a fresh memory."""
        b, present = self._b, dict.fromkeys(live)
        self.taken = {agent: slot for agent, slot in self.taken.items() if agent in present}
        if len(present) > len(self.taken):
            self._seat(rollout, t, [agent for agent in present if agent not in self.taken], reserved)
        rollout.valid[t, b] = False
        for agent, slot in self.taken.items():
            rollout.valid[t, b, slot] = True
            if agent not in obs:
                raise EnvError(f"Agent {agent!r} is live {rollout.at_row(t, b)}, but has no observation. Give it one.")
            observe(rollout, t, b, slot, obs[agent], infos.get(agent), masks.get(agent) if masks else None)
            self.place(rollout, t, agent, infos.get(agent))

    def place(self, rollout: Rollout, t: int, agent: Any, info: Any) -> None:
        """Write where an agent is, or whom it hears, if the team's CommNet asks."""
        b, slot = self._b, self.taken[agent]
        for key, array in (("position", rollout.position), ("neighbours", rollout.neighbours)):
            if array.shape[-1] and not (isinstance(info, Mapping) and key in info):
                raise EnvError(f"CommNet needs info[{key!r}], but agent {agent!r} has none {rollout.at_row(t, b)}.")
        if rollout.position.shape[-1]:
            position = np.ravel(info["position"])
            if len(position) > POSITION_SIZE:
                raise EnvError(f"info['position'] has {len(position)} numbers, and the limit is {POSITION_SIZE}.")
            rollout.position[t, b, slot, : len(position)] = position
        if rollout.neighbours.shape[-1]:
            rollout.neighbours[t, b, slot] = False
            for other in info["neighbours"]:
                if other in self.taken:
                    rollout.neighbours[t, b, slot, self.taken[other]] = True

    def actions(self, rollout: Rollout, t: int) -> dict[Any, Any]:
        row = rollout.action[t, self._b]
        if len(rollout.actions.spaces) == 1:
            every = rollout.actions.for_each(row)
            return {agent: every[slot] for agent, slot in self.taken.items()}
        return {agent: rollout.actions.for_one(row[slot], slot) for agent, slot in self.taken.items()}

    def _seat(self, rollout: Rollout, t: int, newcomers: Sequence[Any], reserved: Sequence[int]) -> None:
        """In the order of their names, so that the order of an env's dicts changes nothing."""
        b = self._b
        for agent in newcomers:
            if self._named and agent not in self._named:
                raise EnvError(
                    f"Agent {agent!r} appeared {rollout.at_row(t, b)}, but possible_agents is {list(self._named)}."
                )
        known = [agent for agent in self._in_order if agent in newcomers]
        for agent in known if self._named else sorted(newcomers, key=_rank):
            slot = self._named[agent] if self._named else self._free_slot(rollout, t, agent, reserved)
            self.taken[agent], rollout.start[t, b, slot] = slot, True

    def _free_slot(self, rollout: Rollout, t: int, agent: Any, reserved: Sequence[int]) -> int:
        busy = [*self.taken.values(), *reserved]
        for slot in range(self._size):
            if slot not in busy:
                return slot
        raise EnvError(
            f"Agent {agent!r} joined {rollout.at_row(t, self._b)}, when all {self._size} slots were taken. Raise "
            "max_agents; or, in Agent.act, leave out those who have ended by giving agents=env.agents."
        )


def _rank(name: Any) -> tuple[int, str]:
    return len(str(name)), str(name)


class TeamEnvs(PettingZooEnvs):
    def __init__(self, envs: Sequence[Any], max_agents: int | None, *, owned: bool) -> None:
        interface = _interface(envs[0], max_agents)
        world = WorldState(envs[0], interface)
        adapters = [TeamAdapter(env, b, interface, world) for b, env in enumerate(envs)]
        super().__init__(envs, adapters, interface, world, owned=owned)


class TeamAdapter:
    """An episode ends when no agent is left. One that leaves without a flag counts as truncated."""

    def __init__(self, env: Any, b: int, interface: Interface, world: WorldState) -> None:
        self._env, self._b, self._seats, self._world = env, b, Seats(interface, b), world

    def reset(self, rollout: Rollout, row: int, seed: int | None = None) -> None:
        obs, infos = reset_result(self._env, seed=seed)
        if not self._env.agents:
            raise EnvError("The env has no agents after reset. Start each episode with at least one.")
        self._seats.taken = {}
        self._seats.show(rollout, row, self._env.agents, obs, infos)
        self._show_world(rollout, row, obs)
        rollout.start[row, self._b] = True

    def step(self, rollout: Rollout, t: int) -> None:
        env, seats, b = self._env, self._seats, self._b
        result = env.step(seats.actions(rollout, t))
        if not isinstance(result, tuple) or len(result) != 5:
            raise wrong_step_result(result)
        obs, rewards, terminated, truncated, infos = result
        live = {agent: None for agent in env.agents if not (terminated.get(agent) or truncated.get(agent))}

        cut = []
        for agent, slot in seats.taken.items():
            if agent not in rewards:
                raise EnvError(
                    f"Agent {agent!r} acted but got no reward {rollout.at_step(t, b)}. Give one to every agent "
                    "that acts, also on the step at which it leaves."
                )
            rollout.reward[t, b, slot] = as_reward(rewards[agent], rollout, t, b, slot)
            rollout.measures.note((t, b, slot), infos.get(agent), INPUTS)
            if terminated.get(agent):
                rollout.terminated[t, b, slot] = True
            elif agent not in live:
                rollout.truncated[t, b, slot] = True
                cut.append(slot)
                if agent not in obs:
                    raise EnvError(
                        f"Agent {agent!r} left without terminating {rollout.at_step(t, b)}, and has no last "
                        "observation to be valued. Give it one, or set its termination flag."
                    )
            # While its team plays on, a leaver's last observation sits in the next row, as an absent agent's.
            if agent not in live and agent in obs:
                row = t + 1 if live else rollout.final(t)
                observe_last(rollout, t, row, b, slot, obs[agent])
                rollout.position[row, b, slot] = rollout.position[t, b, slot]
                rollout.neighbours[row, b, slot] = rollout.neighbours[t, b, slot]

        if live:
            seats.show(rollout, t + 1, live, obs, infos, reserved=cut)
            self._show_world(rollout, t + 1, obs)
            return
        rollout.ended[t, b] = True
        rollout.valid[rollout.final(t), b] = rollout.truncated[t, b]
        if cut:
            self._show_world(rollout, rollout.final(t), obs)
        self.reset(rollout, t + 1)

    def step_in_python(self, copier: Copier, t: int, actions: Sequence[Any]) -> None:
        """A step in which anyone joins or leaves is left to `step` to write."""
        result = self._env.step({agent: actions[slot] for agent, slot in self._seats.taken.items()})
        if not (type(result) is tuple and len(result) == 5 and self._write_quiet_step(copier, t, *result)):
            twin = copy.copy(self)
            twin._env = _Stepped(self._env, result)
            twin.step(copier.rollout, t)

    def _write_quiet_step(
        self, copier: Copier, t: int, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> bool:
        rollout, taken, b, row = copier.rollout, self._seats.taken, self._b, t + 1
        if taken.keys() != set(self._env.agents):
            return False
        for agent in taken:
            if terminated.get(agent) or truncated.get(agent) or agent not in obs or agent not in rewards:
                return False
        rollout.valid[row, b] = False
        is_placed = rollout.position.size or rollout.neighbours.size
        for agent, slot in taken.items():
            reward, info = rewards[agent], infos.get(agent)
            rollout.reward[t, b, slot] = reward if type(reward) in NUMBERS else as_reward(reward, rollout, t, b, slot)
            rollout.valid[row, b, slot] = True
            if type(info) is not dict or info:
                rollout.measures.note((t, b, slot), info, INPUTS)
            if not copier.show((row, b, slot), obs[agent], info):
                observe(rollout, row, b, slot, obs[agent], info)
            if is_placed:
                self._seats.place(rollout, row, agent, info)
        self._show_world(rollout, row, obs)
        return True

    def _show_world(self, rollout: Rollout, row: int, obs: Mapping[Any, Any]) -> None:
        if rollout.world.shape[-1]:
            seen = (
                (slot, obs[agent]) for agent, slot in self._seats.taken.items() if rollout.valid[row, self._b, slot]
            )
            self._world.write(rollout, row, self._b, self._env, seen)


class _Stepped:
    """An env whose step has been taken already, with this `result`."""

    def __init__(self, env: Any, result: Any) -> None:
        self.__env, self.__result = env, result

    def step(self, actions: Any) -> Any:
        return self.__result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__env, name)


def _interface(env: Any, max_agents: int | None) -> Interface:
    names = tuple(getattr(env, "possible_agents", None) or ())
    max_agents = max_agents or getattr(env, "metadata", {}).get("max_agents")
    if names and len(names) <= (max_agents or len(names)):
        return Interface(tuple(map(env.observation_space, names)), tuple(map(env.action_space, names)), True, names)
    if max_agents is None:
        raise EnvError(
            "The env has no possible_agents, so the size of its team is unknown. It will work once you give the "
            "most agents that are ever live at once: Trainer(..., max_agents=N), or --max-agents N."
        )
    if not names:
        reset_result(env, seed=0)
        names = tuple(env.agents)
    spaces = [(env.observation_space(name), env.action_space(name)) for name in names]
    if not spaces or any(pair != spaces[0] for pair in spaces):
        raise EnvError("With max_agents, agents take any free slot, so they must all have the same spaces.")
    return Interface((spaces[0][0],) * max_agents, (spaces[0][1],) * max_agents, True)
