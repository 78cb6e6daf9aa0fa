"""The envs of a game, and the record of all that happened in them, whoever played."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from upswing.agents.sources.checks import check_rollout, explain_divergence
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.episodes import AgentReturns, mean_over
from upswing.agents.sources.games.seats import RandomSeatActor, SeatActor
from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.engines.interface import Compiled, Engine
from upswing.envs.protocol import Envs
from upswing.envs.rollout import Rollout
from upswing.nn.network import Network
from upswing.nn.policy import Policy
from upswing.nn.spaces.interface import Interface, slots_of

Lineup = Mapping[str, Engine]  # Policies by name, which between them can play every agent.


def seats_of(interface: Interface, *lineups: Lineup) -> np.ndarray:
    """`[seats, P]`: the agents that change sides together. They are a policy's, or single ones if all share it."""
    sides = max(lineups, key=len)
    if len(sides) == 1:
        return np.eye(interface.slots, dtype=np.bool_)
    every = np.arange(interface.slots)
    return np.array([np.isin(every, slots_of(engine.policy.interface, interface)) for engine in sides.values()])


class MultiPolicyCollector(Collector):
    """A collector whose actions come from whoever has been seated. `networks` are theirs.

    `returns [episodes, P]` has each agent's, for the latest `episodes`. Their totals are means over `ours [B, P]`.
    """

    def __init__(self, batch: Envs, networks: Sequence[Network], steps: int, seed: int, *, learning: bool) -> None:
        if any(network.entities or network.pairs for network in networks):
            raise ConfigError("Entities and masks over pairs are for one policy, with no turns and no opponent.")
        self._seated = _SeatedActors(batch.interface, networks)
        super().__init__(batch, self._seated, steps, seed, greedy=True, learning=learning)
        self._seated.collector = self
        self._agent_returns, self.returns = AgentReturns(self.rollout), np.zeros((0, self.rollout.agents))
        self.ours = np.ones((batch.size, batch.interface.slots), np.bool_)
        self.ours[:, 1:] = not batch.interface.takes_turns

    def seat(self, lineup: Lineup, plays: np.ndarray, *, greedy: bool = False) -> dict[str, SeatActor]:
        """Give the seats `plays [B, P]` to a lineup. A policy that has none of them gets no actor."""
        actors = {
            name: SeatActor(self.rollout, engine, plays, greedy=greedy)
            for name, engine in lineup.items()
            if plays[:, slots_of(engine.policy.interface, self.rollout.interface)].any()
        }
        self._seated.actors += actors.values()
        return actors

    def seat_random(self, plays: np.ndarray) -> None:
        self._seated.actors.append(RandomSeatActor(self.rollout, plays))

    def _check(self, steps: int | None = None) -> None:
        faults = []
        for actor in self._seated.actors:
            if isinstance(actor, SeatActor):
                bad = ~np.isfinite(actor.rollout.log_prob) & actor.rollout.counted
                if bad[:steps].any():
                    faults.append((np.argwhere(bad)[0].tolist(), actor))
        if not faults:
            return check_rollout(self.rollout, self._policy, steps)
        (t, b, a), actor = min(faults, key=lambda fault: fault[0])
        check_rollout(self.rollout, self._policy, t)  # A bad observation before it is the cause.
        where = self.rollout.at_step(t, *(int(index[b, a]) for index in actor.seats))
        cause = explain_divergence(actor.policy, actor.rollout, b)
        raise GuardError(Finding("non-finite", f"The policy's output is not finite {where}. {cause}"))

    def _tally(self) -> None:
        super()._tally()
        self.returns = self._agent_returns.add(self.rollout)
        self.episodes.totals = mean_over(self.returns, self.ours[self.episodes.envs])


class _SeatedActors:
    """To the collector, all who are seated are one engine and one actor. Its `policy` only lays the rollout out."""

    compiled: Compiled | None = None
    collector: Collector

    def __init__(self, interface: Interface, networks: Sequence[Network]) -> None:
        comms = [network.comm for network in networks if network.comm]
        comm = None
        if comms:
            comm = dataclasses.replace(
                comms[0],
                neighbours=any(each.neighbours for each in comms),
                range=next((each.range for each in comms if each.range is not None), None),
            )
        bare = Network(hidden=(), memory_size=1, shared=True, comm=comm, central_critic=networks[0].central_critic)
        with torch.random.fork_rng(devices=[]):
            self.policy = Policy(interface, bare)
        self.actors: list[SeatActor | RandomSeatActor] = []

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> "_SeatedActors":
        return self

    def begin(self) -> None:
        for actor in self.actors:
            actor.begin(self.collector.rng)

    def act(self, t: int) -> None:
        for actor in self.actors:
            actor.act(t)

    def end(self) -> list[np.ndarray]:
        for actor in self.actors:
            actor.end()
        return []

    def memory(self) -> list[np.ndarray]:
        return []

    def set_memory(self, state: Sequence[np.ndarray]) -> None:
        pass
