"""The returns, lengths and measures of the episodes that end in a rollout: each env's, and each agent's own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from upswing.agents.sources.protocol import Episode
from upswing.compiler.kernels.jit import Array, kernel
from upswing.envs.protocol import mean_numbers
from upswing.envs.rollout import Rollout

TOTAL, ARRIVALS, LENGTH = range(3)


class Measured(NamedTuple):
    """The measures of some episodes, each `[episodes, names]`. A name that is not `in_last` has no `last` value."""

    names: list[str]
    last: np.ndarray
    in_last: np.ndarray
    sums: np.ndarray | None

    def rows(self, index: slice) -> list[list[dict[str, float]]]:
        """Those episodes' last infos, and their sums."""
        names, flags = self.names, self.in_last[index]
        lasts = [zip(names, row, strict=True) for row in self.last[index].tolist()]
        infos = list(map(dict, lasts if flags.all() else map(compress, lasts, flags.tolist())))
        if self.sums is None:
            return [infos]
        return [infos, [dict(zip(names, row, strict=True)) for row in self.sums[index].tolist()]]


@dataclass
class Episodes(Sequence[Episode]):
    """Those that ended in a rollout, in order. Short games end by the thousand, so each is made only when read."""

    envs: np.ndarray
    totals: np.ndarray
    lengths: np.ndarray
    measured: Measured | None = None

    def __len__(self) -> int:
        return len(self.envs)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self[range(len(self))[index] :][0]
        envs, totals, lengths = (array[index].tolist() for array in (self.envs, self.totals, self.lengths))
        return list(map(Episode, envs, totals, lengths, *(self.measured.rows(index) if self.measured else ())))

    def __iter__(self) -> Iterator[Episode]:
        return iter(self[:])


@kernel
def tally(
    reward: Array, valid: Array, start: Array, ended: Array, running: Array, taken: Array, whole: Array, totals: Array
) -> None:
    """Carry each env's `running [B, 3]` sums through `[T, B, A]` steps, and add those steps to `taken [B]`.

    An episode that ends has its arrivals, env and length in a column of `whole [3, episodes]`, and one of the `totals`.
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
                whole[0, episode] = max(running[b, ARRIVALS], 1)
                whole[1, episode], whole[2, episode] = b, running[b, LENGTH]
                totals[episode] = running[b, TOTAL] / whole[0, episode]
                running[b, TOTAL] = running[b, ARRIVALS] = running[b, LENGTH] = 0
                episode += 1


class MeasureSums:
    """Each measure's sum over each env's episode so far. Give it every rollout of one batch of envs, in order."""

    def __init__(self, like: Rollout) -> None:
        self._rollout, self.running = like, np.zeros((like.envs, 0))
        self._is_seen = np.zeros(0, np.bool_)  # Compiled code has columns for names that may never come.

    def add(self, arrivals: np.ndarray) -> Measured | None:
        """Of the episodes that ended in the rollout, given the number of agents that took part in each."""
        rollout, measures = self._rollout, self._rollout.measures
        if not measures.columns:
            return None
        self._widen()
        last, givers, sums = np.zeros((3, len(arrivals), len(self._is_seen)))
        arrays = measures.values, measures.given, rollout.valid, rollout.ended
        _sum_measures(*arrays, self.running, self._is_seen, last, givers, sums)
        names, seen = self._seen()
        last, givers, sums = last[:, seen], givers[:, seen], sums[:, seen] / arrivals[:, None]
        # A game's infos are read only when it is over.
        return Measured(names, last / givers.clip(1), givers > 0, None if rollout.interface.takes_turns else sums)

    def state(self) -> dict[str, np.ndarray]:
        return {name: self.running[:, column] for name, column in zip(*self._seen(), strict=True)}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, running in state.items():
            column = self._rollout.measures.column(name)
            self._widen()
            self.running[:, column], self._is_seen[column] = running, True

    def _seen(self) -> tuple[list[str], list[int]]:
        seen = dict(compress(self._rollout.measures.columns.items(), self._is_seen.tolist()))
        return list(seen), list(seen.values())

    def _widen(self) -> None:
        if more := self._rollout.measures.values.shape[-1] - len(self._is_seen):
            self.running, self._is_seen = np.pad(self.running, ((0, 0), (0, more))), np.pad(self._is_seen, (0, more))


@kernel
def _sum_measures(
    values: Array,
    given: Array,
    valid: Array,
    ended: Array,
    running: Array,
    is_seen: Array,
    last: Array,
    givers: Array,
    sums: Array,
) -> None:
    """Carry `running [B, K]` through `values [T, B, A, K]`. The last three get a row for each episode that ends: the
    agents' sum in its last step, how many of them gave that, and the sum over all its steps."""
    episode = 0
    for t, b in np.ndindex(ended.shape):
        for a in range(values.shape[2]):
            for k in range(values.shape[3]):
                is_seen[k] |= given[t, b, a, k]
                running[b, k] += values[t, b, a, k] if valid[t, b, a] else 0.0
        if ended[t, b]:
            for k in range(values.shape[3]):
                sums[episode, k], running[b, k] = running[b, k], 0.0
                for a in range(values.shape[2]):
                    last[episode, k] += values[t, b, a, k]
                    givers[episode, k] += given[t, b, a, k]
            episode += 1


def mean_measures(ended: Iterable[Episode]) -> tuple[dict[str, float], dict[str, float]]:
    """The means of the last infos, over the episodes that have each name; and of the sums, which are 0 without it."""
    *_, infos, sums = zip(*ended, strict=True)
    return mean_numbers(infos), mean_numbers(sums, over_all=True)


def named_measures(info: Mapping[str, float], info_sum: Mapping[str, float], prefix: str = "") -> dict[str, float]:
    """As metrics."""
    kinds = {f"{prefix}info/": info, f"{prefix}info_sum/": info_sum}
    return {kind + name: mean for kind, means in kinds.items() for name, mean in means.items()}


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
