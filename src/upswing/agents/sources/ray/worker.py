"""What runs in a worker's process: some envs, a copy of the policy, and a collector."""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from upswing.agents.options import Options
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.protocol import Episode
from upswing.base.errors import UpswingError
from upswing.engines.choice import make_engine
from upswing.envs.copies import adopt
from upswing.envs.making import make_envs
from upswing.envs.protocol import HasWorld
from upswing.envs.variables import Variable
from upswing.nn.network import Network
from upswing.nn.policy import Policy


class Assignment(NamedTuple):
    """The same for every worker. `envs` is one worker's share, and `spec` is Gymnasium's entry for an id.

    `settings` are the values that the env's modules have in the trainer's process.
    """

    env: Any
    spec: Any
    network: Network
    options: Options
    envs: int
    steps: int
    settings: Sequence[Variable] = ()


class Piece(NamedTuple):
    """One worker's rollout, played with the weights of `version`."""

    version: int
    record: dict[str, np.ndarray]
    memory: list[np.ndarray]
    masked: bool
    steps_before: np.ndarray
    age_before: np.ndarray
    episodes: list[Episode]
    seconds: float


class Failure(NamedTuple):
    """An exception as text, since a user's may not survive pickling. Upswing's own travel as `error` too."""

    traceback: str
    error: UpswingError | None


class Worker:
    """A Ray actor. It keeps nothing that a replacement could not do without: every request brings its weights."""

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            is_ours = isinstance(error, UpswingError) and type(error).__module__.startswith("upswing.")
            return Failure(traceback.format_exc(), error if is_ours else None)  # type: ignore[arg-type]

    def start(self, pickled: bytes, seed: int, paths: list[str], home: str | None) -> None:
        """Make the envs. The `Assignment` is unpickled only once the trainer's modules can be found."""
        sys.path += [path for path in paths if path not in sys.path]
        if home:
            os.environ["HOME"] = home
        assignment: Assignment = pickle.loads(pickled)
        adopt(assignment.settings)
        if assignment.spec:
            gymnasium.registry[assignment.spec.id] = assignment.spec
        torch.set_num_threads(1)
        batch = make_envs(assignment.env, size=assignment.envs, **assignment.options.for_envs())
        if assignment.network.central_critic and isinstance(batch, HasWorld):
            batch.measure_world()
        policy = Policy(batch.interface, assignment.network)
        self._weights = policy.state_dict()
        engine = make_engine(policy, "torch" if assignment.options.engine == "torch" else "auto")[0]
        self._collector = Collector(batch, engine, assignment.steps, seed)

    def collect(self, weights: Mapping[str, np.ndarray], version: int, progress: float) -> Piece:
        began, collector = time.perf_counter(), self._collector
        for name, tensor in self._weights.items():
            tensor.numpy()[...] = weights[name]
        rollout = collector.collect(progress)
        places = rollout.steps_before, rollout.age_before
        seconds = time.perf_counter() - began
        return Piece(version, rollout.record, rollout.state, rollout.masked, *places, list(collector.episodes), seconds)

    def state(self) -> dict[str, Any]:
        return self._collector.state()

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._collector.load_state(state)

    def reseed(self, seed: int) -> None:
        self._collector.reseed(seed)

    def close(self) -> None:
        self._collector.close()
