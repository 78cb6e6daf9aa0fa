"""The source for a turn-based game, several policies or a league."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.agents.options import League
from upswing.agents.sources.episodes import mean_over
from upswing.agents.sources.games.collector import Lineup, MultiPolicyCollector
from upswing.agents.sources.games.league import Ladder
from upswing.agents.sources.games.seats import SeatActor, TurnSplitter
from upswing.envs.protocol import Envs
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.interface import slots_of

MOST_NAMED = 16  # Past this many agents, only the policies' returns are logged.


class Game(MultiPolicyCollector):
    """`rollout` has all seats. Each policy learns from its own seats in `lessons`, and no frozen ones."""

    name = "game"

    def __init__(
        self,
        batch: Envs,
        live: Lineup,
        steps: int,
        seed: int,
        *,
        league: League | None,
        team_reward: float,
    ) -> None:
        super().__init__(batch, [engine.policy.network for engine in live.values()], steps, seed, learning=True)
        self.ladder = Ladder(league, self, live) if league else None
        self._plays = self.ladder.plays if self.ladder else np.ones_like(self.ours)
        self.ours = self._plays if self.ladder else self.ours
        actors, interface = self.seat(live, self._plays), batch.interface
        self._splitters: dict[str, TurnSplitter] = {}
        if interface.takes_turns:
            self._splitters = {name: TurnSplitter(actor, team_reward) for name, actor in actors.items()}
        self.lessons = {name: self._splitters.get(name, actor).rollout for name, actor in actors.items()}
        frozen = self.ladder.actors if self.ladder else []
        self._saved_parts: list[SeatActor | TurnSplitter] = [*actors.values(), *self._splitters.values(), *frozen]

        self._logged: dict[str, list[int]] = {}
        if interface.slots <= MOST_NAMED:
            self._logged = {f"return/{agent}": [a] for a, agent in enumerate(interface.agents or ())}
        if len(live) > 1:
            self._logged |= {
                f"{name}/return": slots_of(each.policy.interface, interface) for name, each in live.items()
            }

    def collect(self, progress: float | None = None, correlation: float = 0.0) -> Rollout:
        if self.ladder:
            self.ladder.prepare()
        rollout = super().collect(progress)
        for splitter in self._splitters.values():
            splitter.split(rollout)
        played = self._plays[rollout.ended.nonzero()[1]] & ~np.isnan(self.returns)
        for name, slots in self._logged.items():
            if played[:, slots].any():
                self.metrics[name] = float(mean_over(self.returns[:, slots].ravel(), played[:, slots].ravel()))
        if self.ladder:
            self.metrics |= self.ladder.rate(self.rng)
        return rollout

    def state(self) -> dict[str, Any]:
        kept = {
            "seats": [each.state() for each in self._saved_parts],
            "scores": self._agent_returns.running,
            "metrics": self.metrics,
        }
        return super().state() | kept

    def load_state(self, state: Mapping[str, Any]) -> bool:
        for each, saved in zip(self._saved_parts, state["seats"], strict=True):
            each.load_state(saved)
        self._agent_returns.running[:], self.metrics = state["scores"], dict(state["metrics"])
        return super().load_state(state)
