"""The newest few rollouts, side by side as one wide rollout."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from upswing.data.rollout import Rollout
from upswing.nn.policy import Policy


class Replay:
    """Each stored rollout keeps the memory that it began with, and its true final observations."""

    def __init__(self, policy: Policy, steps: int, envs: int, capacity: int) -> None:
        self._past = Rollout(policy, steps, envs * math.ceil(capacity / (steps * envs)))
        self._past.valid[:] = False
        self._next = 0

    def add(self, rollout: Rollout) -> Rollout:
        """Store `rollout` in place of the oldest, and return them all."""
        self._past.store(rollout, self._next)
        self._next = (self._next + rollout.envs) % self._past.envs
        return self._past

    def sample(self, count: int, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """`count` indexes of about `size` steps each: single steps, or whole sequences if there is memory."""
        units = self._past.units()
        width = min(math.ceil(size / len(units)), units.shape[1])
        for chosen in rng.integers(units.shape[1], size=(count, width)):
            yield units.take(chosen, 1)

    def state(self) -> dict[str, Any]:
        past = self._past
        return {"record": past.record, "memory": past.state, "masked": past.masked, "next": self._next}

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, array in self._past.record.items():
            array[...] = state["record"][name]
        for part, saved in zip(self._past.state, state["memory"], strict=True):
            part[...] = saved
        self._past.masked, self._next = state["masked"], state["next"]
