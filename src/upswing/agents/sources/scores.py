"""Each agent's own return in the episodes that end."""

import numpy as np

from upswing.compiler.kernels.jit import Array, kernel
from upswing.envs.rollout import Rollout


class Scoreboard:
    """Give it every rollout of one batch of envs, in order."""

    def __init__(self, like: Rollout) -> None:
        self.running = np.full((like.envs, like.agents), np.nan)

    def add(self, rollout: Rollout) -> np.ndarray:
        """`[episodes, A]`, in the order in which they ended. An agent that took no part has NaN."""
        self.running[rollout.age_before == 0] = np.nan
        finished = np.empty((np.count_nonzero(rollout.ended), rollout.agents))
        _add(rollout.reward, rollout.counted | rollout.interface.takes_turns, rollout.ended, self.running, finished)
        return finished


@kernel
def _add(reward: Array, counts: Array, ended: Array, running: Array, finished: Array) -> None:
    episode = 0
    for t, b in np.ndindex(ended.shape):
        for a in range(reward.shape[2]):
            if counts[t, b, a]:
                running[b, a] = reward[t, b, a] + (0.0 if np.isnan(running[b, a]) else running[b, a])
            if ended[t, b]:
                finished[episode, a], running[b, a] = running[b, a], np.nan
        episode += 1 if ended[t, b] else 0


def mean_over(returns: np.ndarray, chosen: np.ndarray | bool = True, axis: int = -1) -> np.ndarray:
    """The mean of the `chosen` returns of those who took part, or 0 where none did."""
    counted = chosen & ~np.isnan(returns)
    return np.where(counted, returns, 0).sum(axis) / np.maximum(counted.sum(axis), 1)
