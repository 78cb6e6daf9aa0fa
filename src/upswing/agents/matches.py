"""Who is the better player, and how sure that is."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from upswing.agents.evaluation import Evaluation

Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Match:
    """The first player's results, with 95% intervals. It wins a game if it earns more than its opponents' mean."""

    games: int
    wins: int
    draws: int
    losses: int
    score: float  # The share of the points, with a draw as half.
    score_interval: tuple[float, float]
    mean_return: float
    return_interval: tuple[float, float]
    by_agent: dict[str, float]

    @classmethod
    def of(cls, played: Evaluation) -> Self:
        games, outcomes = len(played.returns), np.sign(np.subtract(played.returns, played.opponent_returns))
        wins, draws, losses = (int(np.count_nonzero(outcomes == outcome)) for outcome in (1, 0, -1))
        score = (wins + draws / 2) / games
        # Wilson's interval, which stays honest when every game is won. Draws only make it wider than it need be.
        centre, spread = games * score + Z**2 / 2, Z * math.sqrt(games * score * (1 - score) + Z**2 / 4)
        points = (centre - spread) / (games + Z**2), (centre + spread) / (games + Z**2)
        error = Z * played.std / math.sqrt(games - 1)
        by_agent = {str(agent): mean for agent, mean in played.by_agent.items()}
        returns = played.mean - error, played.mean + error
        return cls(games, wins, draws, losses, score, points, played.mean, returns, by_agent)
