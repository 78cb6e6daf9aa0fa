"""Where rollouts come from: envs in this process or in others, workers, games or recorded episodes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from upswing.envs.rollout import Rollout

NO_MEASURES: Mapping[str, float] = {}


class Episode(NamedTuple):
    """A team's `total` is the mean over the agents that took part, and so are its measures.

    `info` has the numbers of the last info, and `info_sum` each number's sum over all steps.
    """

    env: int
    total: float
    length: int
    info: Mapping[str, float] = NO_MEASURES
    info_sum: Mapping[str, float] = NO_MEASURES


class Source(Protocol):
    name: str  # Of its part of a checkpoint.
    rollout: Rollout
    metrics: dict[str, float]  # Its own, of the latest rollout.
    seconds: dict[str, float]  # Where its time has gone, by part.

    @property
    def is_compiled(self) -> bool:
        """Whether compiled code plays its envs."""

    @property
    def is_exact(self) -> bool:
        """Whether `state` is enough to go on bit for bit."""

    @property
    def episodes(self) -> Sequence[Episode]:
        """Those that ended in the latest rollout."""

    def collect(self, progress: float = 0.0, correlation: float = 0.0) -> Rollout:
        """Fill `rollout` with the policy as it is now, and check it.

        `progress`, from 0 to 1, moves a curriculum. `correlation` is that of real actions' noise from step to step.
        """

    def state(self) -> dict[str, Any]:
        """What the next rollout starts from."""

    def load_state(self, state: Mapping[str, Any]) -> bool:
        """Go on from `state`. Returns False if the envs could not, and had to start new episodes."""

    def reseed(self, seed: int) -> None:
        """Start new episodes, with fresh random streams."""

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """On every env, from the next step."""

    def close(self) -> None: ...
