"""What a trainer has done so far, and the metrics that say so."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from upswing.agents.sources.collector import mean_info
from upswing.agents.sources.protocol import Episode

RECENT_EPISODES, MOST_EPISODES = 100, 1000  # Means are over the latest update's episodes, within these limits.
OWN = {"steps", "updates", "episodes", "seconds", "steps_per_second", "return", "episode_length", "eval_return"}


class Tally:
    """`metrics` are the latest update's."""

    def __init__(self) -> None:
        self.steps = self.updates = self.episodes = 0
        self.seconds = 0.0
        self.metrics: dict[str, float] = {}
        self._recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)

    def add(
        self, steps: int, ended: Sequence[Episode], seconds: float, others: Mapping[str, float]
    ) -> dict[str, float]:
        """Count one update. Its metrics include the `others`, where a name that is taken gets `objective/` in front."""
        self.steps += steps
        self.updates += 1
        self.episodes += len(ended)
        self.seconds += seconds
        ended = ended[-MOST_EPISODES:]
        self._recent.extend(ended)
        self.metrics = metrics = self._counts() | {"steps_per_second": steps / seconds}
        if recent := ended if len(ended) > RECENT_EPISODES else self._recent:
            metrics["return"] = sum([episode.total for episode in recent]) / len(recent)
            metrics["episode_length"] = sum([episode.length for episode in recent]) / len(recent)
            metrics |= {f"info/{name}": mean for name, mean in mean_info(recent).items()}
        metrics |= {f"objective/{name}" if name in OWN else name: value for name, value in others.items()}
        return metrics

    def state(self) -> dict[str, Any]:
        return self._counts() | {"recent": [list(episode) for episode in self._recent], "metrics": self.metrics}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.episodes = state["steps"], state["updates"], state["episodes"]
        self.seconds, self.metrics = state["seconds"], state["metrics"]
        self._recent = deque((Episode(*episode) for episode in state["recent"]), RECENT_EPISODES)

    def _counts(self) -> dict[str, Any]:
        return {"steps": self.steps, "updates": self.updates, "episodes": self.episodes, "seconds": self.seconds}
