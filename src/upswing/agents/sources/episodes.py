"""The returns and lengths of the episodes that end in a rollout: each env's, and each agent's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upswing.agents.sources.protocol import Episode
from upswing.compiler.kernels.jit import Array, kernel
from upswing.envs.rollout import Rollout

TOTAL, ARRIVALS, LENGTH = range(3)


@dataclass
class Episodes(Sequence[Episode]):
    """Those that ended in a rollout, in order. Short games end by the thousand, so each is made only when read."""

    steps: np.ndarray
    envs: np.ndarray
    totals: np.ndarray
    lengths: np.ndarray
    infos: Mapping[tuple[int, int], dict[str, float]]

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self[range(len(self))[index] :][0]
        steps, envs, totals, lengths = (
            array[index].tolist() for array in (self.steps, self.envs, self.totals, self.lengths)
        )
        infos = [self.infos.get(place, {}) for place in zip(steps, envs, strict=True)]
        return list(map(Episode, envs, totals, lengths, infos))

    def __iter__(self) -> Iterator[Episode]:
        return iter(self[:])


@kernel
def tally(
    reward: Array, valid: Array, start: Array, ended: Array, running: Array, taken: Array, whole: Array, totals: Array
) -> None:
    """Carry each env's `running [B, 3]` sums through `[T, B, A]` steps, and add those steps to `taken [B]`.

    Each episode that ends has its step, env and length in a column of `whole [3, episodes]`, and one of the `totals`.
    """
    episode = 0
    for t in range(reward.shape[0]):
        for b in range(reward.shape[1]):
            stepped = False
            for a in range(reward.shape[2]):
                if valid[t, b, a]:
                    running[b, TOTAL] += reward[t, b, a]
                    running[b, ARRIVALS] += start[t, b, a]
                    stepped = True
            running[b, LENGTH] += stepped
            taken[b] += stepped
            if ended[t, b]:
                whole[0, episode], whole[1, episode], whole[2, episode] = t, b, running[b, LENGTH]
                totals[episode] = running[b, TOTAL] / max(running[b, ARRIVALS], 1)
                running[b, TOTAL] = running[b, ARRIVALS] = running[b, LENGTH] = 0
                episode += 1


class AgentReturns:
    """Each agent's own return. Give it every rollout of one batch of envs, in order."""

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
        if ended[t, b]:
            episode += 1


def mean_over(returns: np.ndarray, chosen: np.ndarray | bool = True, axis: int = -1) -> np.ndarray:
    """The mean of the `chosen` returns of those who took part, or 0 where none did."""
    counted = chosen & ~np.isnan(returns)
    return np.where(counted, returns, 0).sum(axis) / np.maximum(counted.sum(axis), 1)
