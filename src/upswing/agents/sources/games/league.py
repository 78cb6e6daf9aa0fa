"""Frozen earlier selves: who is kept, who is met, and how everyone is rated."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from upswing.agents.options import League
from upswing.agents.sources.episodes import mean_over
from upswing.agents.sources.games.collector import Lineup, MultiPolicyCollector, seats_of
from upswing.agents.sources.games.seats import SeatActor
from upswing.base.errors import ConfigError
from upswing.engines.choice import engine_like

ELO_SCALE = 400.0  # A lead of this much is odds of 10 to 1.
STEP, HALF_TRUST = 200.0, 200  # A pairing moves the rating by up to STEP, and by half of that at HALF_TRUST games.
LEAST_CHANCE = 0.01  # Added to each member's weight, so that a beaten one is still met now and then.


@dataclass
class Member:
    """A frozen self. It keeps the rating that it had, and `wins` is its recent share of the points."""

    weights: dict[str, dict[str, Tensor]]
    rating: float
    update: int
    wins: float = 0.5


@dataclass
class Pairing:
    """Some envs, in which a copy of one member plays all seats but `live [envs]`."""

    envs: slice
    live: np.ndarray
    lineup: Lineup
    member: int = 0  # Its `update`.
    mixed: np.ndarray = field(init=False)  # Whether an env's game began against the member before.
    results: np.ndarray = field(init=False)  # [games, 1 + seats]: the live seat, and each seat's return.


class Ladder:
    """The league of one run. `plays [B, P]` are the seats that it leaves to the `live` policies."""

    def __init__(self, config: League, collector: MultiPolicyCollector, live: Lineup) -> None:
        self._config, self._collector, self._live = config, collector, live
        self._seats, envs = seats_of(collector.rollout.interface, live), collector.rollout.envs
        count = len(self._seats)
        if count < 2 or collector.rollout.interface.agents is None:
            raise ConfigError("A league needs a game of two or more named agents. Leave league out for this env.")
        if envs < count:
            raise ConfigError(f"A league plays each of the {count} seats in an env of its own. Raise num_envs.")
        rounds = max(1, int(config.share * envs) // count)  # Of envs, one for each seat.
        groups = min(config.opponents or min(2, config.size - 1), rounds)
        self.rating, self.members, self._updates = 0.0, [self._frozen(0.0, 0)], 0
        self.plays, self._pairings, self.actors = np.ones_like(collector.ours), list[Pairing](), list[SeatActor]()
        for group in range(groups):
            own = slice(count * (rounds * group // groups), count * (rounds * (group + 1) // groups))
            lineup = {name: engine_like(engine, copy.deepcopy(engine.policy)) for name, engine in live.items()}
            pairing = Pairing(own, np.arange(own.start, own.stop) % count, lineup)
            self.plays[own], theirs = self._seats[pairing.live], np.zeros_like(self.plays)
            theirs[own] = ~self.plays[own]
            self.actors += collector.seat(lineup, theirs).values()
            self._pairings.append(pairing)
            self._open(pairing, self.members[0])

    @property
    def has_new_member(self) -> bool:
        """Whether the next rollout begins by freezing the policy."""
        return self._updates % self._config.every == 0

    def prepare(self) -> None:
        """Before a rollout. The first member is the policy as training finds it."""
        if self._updates == 0:
            self.members = [self._frozen(0.0, 0)]
            for pairing in self._pairings:
                self._open(pairing, self.members[0])
        elif self.has_new_member and self.members[-1].update < self._updates:
            if len(self.members) == self._config.size:
                busy = {pairing.member for pairing in self._pairings}
                idle = [member for member in self.members if member.update not in busy]
                weakest = min(idle, key=lambda member: member.wins)
                self.members = [member for member in self.members if member is not weakest]
            self.members.append(self._frozen(self.rating, self._updates))

    def rate(self, rng: np.random.Generator) -> dict[str, float]:
        """After a rollout. A pairing that has seen a game for each of its envs is scored, and another begins."""
        collector, self._updates = self._collector, self._updates + 1
        envs = collector.rollout.ended.nonzero()[1]
        returns = mean_over(collector.returns[:, None], self._seats)
        for pairing in self._pairings:
            games = np.flatnonzero((envs >= pairing.envs.start) & (envs < pairing.envs.stop))
            places = envs[games] - pairing.envs.start
            ended, first = np.unique(places, return_index=True)
            rated = np.delete(np.arange(len(games)), first[pairing.mixed[ended]])
            pairing.mixed[ended] = False
            results = np.column_stack([pairing.live[places[rated]], returns[games[rated]]])
            pairing.results = np.concatenate([pairing.results, results])
            if len(pairing.results) >= len(pairing.live) and len(set(pairing.results[:, 0])) == len(self._seats):
                self._score(pairing)
                weights = np.array([member.wins**2 + LEAST_CHANCE for member in self.members])
                self._open(pairing, self.members[rng.choice(len(weights), p=weights / weights.sum())])
                pairing.mixed = ~collector.rollout.ended[-1, pairing.envs]
        wins = [member.wins for member in self.members]
        return {"rating": self.rating, "league_size": len(wins), "league_worst_score": 1 - max(wins)}

    def state(self) -> dict[str, Any]:
        pairings = [{"member": each.member, "mixed": each.mixed, "results": each.results} for each in self._pairings]
        members = [vars(member) for member in self.members]
        return {"rating": self.rating, "updates": self._updates, "members": members, "meetings": pairings}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.rating, self._updates = state["rating"], state["updates"]
        self.members = [Member(**member) for member in state["members"]]
        for pairing, saved in zip(self._pairings, state["meetings"], strict=True):
            self._open(pairing, self._member(saved["member"]))
            pairing.mixed, pairing.results = saved["mixed"], saved["results"]

    def _frozen(self, rating: float, update: int) -> Member:
        weights = {name: copy.deepcopy(engine.policy.state_dict()) for name, engine in self._live.items()}
        return Member(weights, rating, update)

    def _member(self, update: int) -> Member:
        return next(member for member in self.members if member.update == update)

    def _open(self, pairing: Pairing, member: Member) -> None:
        for name, engine in pairing.lineup.items():
            engine.policy.load_state_dict(member.weights[name])
        pairing.member, pairing.mixed = member.update, np.zeros(len(pairing.live), np.bool_)
        pairing.results = np.zeros((0, 1 + len(self._seats)))

    def _score(self, pairing: Pairing) -> None:
        member, games = self._member(pairing.member), len(pairing.results)
        score, trust = points(pairing.results[:, 0], pairing.results[:, 1:]), games / (games + HALF_TRUST)
        expected = 1 / (1 + 10 ** ((member.rating - self.rating) / ELO_SCALE))
        self.rating += STEP * trust * (score - expected)
        member.wins += max(trust, 0.25) * (1 - score - member.wins)


def points(live: np.ndarray, returns: np.ndarray) -> float:
    """How often the live policy does better in a seat than its opponent does in that same seat, with ties as half.

    `live [games]` is its seat, and `returns [games, seats]` each seat's. In a game of win, draw or loss between two,
    0.5 is an even match. Where the seats are unlike, as predator and prey, it is still the players that are compared.
    """
    shares = []
    for seat, column in enumerate(returns.T):
        own, theirs = column[live == seat], np.sort(column[live != seat])
        shares.append(
            np.mean(np.searchsorted(theirs, own, "left") + np.searchsorted(theirs, own, "right")) / len(theirs)
        )
    return float(np.mean(shares) / 2)
