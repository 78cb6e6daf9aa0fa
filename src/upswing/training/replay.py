"""The newest few rollouts, side by side as one wide rollout."""

import math
from collections.abc import Mapping
from typing import Any

from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy


class Replay:
    """Each stored rollout keeps the memory that it began with, and its true final observations."""

    def __init__(self, policy: Policy, like: Rollout, capacity: int) -> None:
        envs = like.envs * math.ceil(capacity / (like.steps * like.envs))
        float_pixels = like.pixels.dtype.kind == "f"
        self._past = Rollout(policy, like.steps, envs, agents=like.agents, float_pixels=float_pixels, world=False)
        self._past.valid[:] = False
        self._next = 0

    def add(self, rollout: Rollout) -> Rollout:
        """Store `rollout` in place of the oldest, and return them all."""
        self._past.store(rollout.record, rollout.state, self._next)
        self._past.masked |= rollout.masked
        self._next = (self._next + rollout.envs) % self._past.envs
        return self._past

    def state(self) -> dict[str, Any]:
        past = self._past
        return {"record": past.record, "memory": past.state, "masked": past.masked, "next": self._next}

    def load_state(self, state: Mapping[str, Any]) -> None:
        if state["record"]["ended"].shape != self._past.ended.shape:
            raise ValueError("the replay has another size")
        self._past.store(state["record"], state["memory"])
        self._past.masked, self._next = state["masked"], state["next"]
