"""Ray actors that each play some envs with a copy of the policy, and the source that joins their rollouts."""

import dataclasses
import os
import pickle
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import gymnasium
import numpy as np
import torch

from upswing.agents.options import Options
from upswing.agents.sources.collector import Collector
from upswing.agents.sources.protocol import Episode
from upswing.agents.sources.ray.cluster import Cluster
from upswing.base.errors import ConfigError, EnvError, GuardError, UpswingError, UpswingWarning
from upswing.base.progress import notice
from upswing.engines.choice import make_engine
from upswing.envs.making import compiled, make_env, make_envs
from upswing.envs.protocol import HasWorld, mean_numbers
from upswing.envs.rollout import Rollout
from upswing.envs.variables import Variable, Variables, Watch, adopt
from upswing.nn.network import Network
from upswing.nn.policy import Policy

MOST_DEATHS = 3  # In a row, with no rollout in between. Past that the cause is the env, not bad luck.
PATIENCE = 120.0  # Seconds before saying that a wait is long.
CPU_SHARE = 0.01  # Enough to keep workers off a head node with no CPUs, and to let many slow envs share one.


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


class Mode(NamedTuple):
    """How a worker's envs are played."""

    is_compiled: bool
    is_exact: bool


class Fragment(NamedTuple):
    """One worker's rollout, played with the weights of `version`."""

    version: int
    record: dict[str, np.ndarray]
    memory: list[np.ndarray]
    measures: dict[str, Any]
    masked: bool
    steps_before: np.ndarray
    age_before: np.ndarray
    episodes: list[Episode]
    seconds: float
    mode: Mode
    metrics: dict[str, float]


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
            if isinstance(error, UpswingError) and type(error).__module__.startswith("upswing."):
                return Failure(traceback.format_exc(), error)
            return Failure(traceback.format_exc(), None)

    def start(self, pickled: bytes, seed: int, paths: list[str], home: str | None, attributes: bytes) -> None:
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
        batch = compiled(batch, assignment.options.compile_env)
        policy = Policy(batch.interface, assignment.network)
        self._weights = policy.state_dict()
        options = assignment.options
        engine = make_engine(
            policy, "torch" if options.engine == "torch" else "auto", bf16=options.precision == "bf16"
        )[0]
        self._collector = Collector(batch, engine, assignment.steps, seed)
        if changed := pickle.loads(attributes):
            self.set_attributes(changed)
            self.reseed(seed)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._collector.set_attributes(attributes)

    def collect(self, weights: Mapping[str, np.ndarray], version: int, progress: float, correlation: float) -> Fragment:
        began, collector = time.perf_counter(), self._collector
        for name, tensor in self._weights.items():
            tensor.numpy()[...] = weights[name]
        rollout = collector.collect(progress, correlation)
        played = rollout.record, rollout.state, rollout.measures.state(), rollout.masked
        places = rollout.steps_before, rollout.age_before
        seconds, episodes = time.perf_counter() - began, list(collector.episodes)
        return Fragment(version, *played, *places, episodes, seconds, self.mode(), collector.metrics)

    def state(self) -> dict[str, Any]:
        return self._collector.state()

    def load_state(self, state: Mapping[str, Any]) -> bool:
        return self._collector.load_state(state)

    def mode(self) -> Mode:
        return Mode(self._collector.is_compiled, self._collector.is_exact)

    def reseed(self, seed: int) -> None:
        self._collector.reseed(seed)

    def close(self) -> None:
        self._collector.close()


class Request(NamedTuple):
    worker: int
    method: str


class Workers:
    """The `Source` whose envs are played by Ray actors.

    In step, a rollout is one fragment from each worker, all played with the newest weights. Otherwise it is the first
    `count` fragments to arrive, and each worker plays on while the learner learns. Either way a worker has at most one
    fragment under way or waiting, which bounds the queue and the policy lag.
    """

    name = "workers"

    def __init__(
        self,
        assignment: Assignment,
        policy: Policy,
        count: int,
        seed: int,
        *,
        in_step: bool,
        address: str | None,
    ) -> None:
        self.rollout = Rollout(policy, assignment.steps, assignment.envs * count)
        self.episodes: list[Episode] = []
        self.seconds = {"workers": 0.0}
        self.metrics: dict[str, float] = {}
        self.is_exact = self.is_compiled = False
        self._assignment, self._policy, self._in_step = assignment, policy, in_step
        self._rng = np.random.default_rng([seed, 2])
        self._version = self._restarts = 0
        self._deaths = [0] * count
        self._actors: list[Any] = [None] * count
        self._pending: dict[Any, Request] = {}
        self._attributes: dict[str, Any] = {}  # Those that have been set, for workers that start later.
        sample = make_env(assignment.env, assignment.options.env_kwargs, assignment.options.preparation)
        sample.close()
        self._watch = Watch(sample, "on Ray workers")
        assignment = assignment._replace(settings=Variables(sample, assignment.env).settings())

        self._cluster = Cluster.join(self, address, count)
        self._ray = self._cluster.ray
        try:
            self._pickled = _pickled(assignment)
            self._class = self._ray.remote(num_cpus=CPU_SHARE, scheduling_strategy="SPREAD")(Worker)
            self._start_all()
        except BaseException:
            self.close()
            raise

    def collect(self, progress: float = 0.0, correlation: float = 0.0) -> Rollout:
        """The next rollout. It is the same object each time."""
        if not self._actors:
            raise ConfigError("This trainer's workers have been closed. Resume the run, or make a new trainer.")
        self._watch.require_unchanged()
        began, count = time.perf_counter(), len(self._actors)
        weights = {name: tensor.cpu().numpy() for name, tensor in self._policy.state_dict().items()}
        order = self._ray.put(weights), self._version, progress, correlation
        fragments: list[tuple[int, Fragment]] = []
        while True:
            busy = {request.worker for request in self._pending.values()}
            if self._in_step:
                busy |= {worker for worker, _ in fragments}
            for worker in sorted(set(range(count)) - busy):
                self._ask(worker, "collect", *order)
            if len(fragments) == count:
                break
            worker, answer = self._next_answer()
            if isinstance(answer, Fragment):
                fragments.append((worker, answer))
                self._deaths[worker] = 0

        self._lay_out(fragments)
        self._note([fragment.mode for _, fragment in fragments])
        lags = [self._version - fragment.version for _, fragment in fragments]
        self.metrics = mean_numbers([fragment.metrics for _, fragment in fragments]) | {
            "policy_lag": sum(lags) / count,
            "policy_lag_max": max(lags),
            "worker_seconds": sum(fragment.seconds for _, fragment in fragments) / count,
            "worker_restarts": self._restarts,
        }
        self._version += 1
        self.seconds["workers"] += time.perf_counter() - began
        return self.rollout

    def state(self) -> dict[str, Any]:
        """The workers' own states are part of it only where they would make resuming exact."""
        states = self._ask_all("state", [()] * len(self._actors)) if self.is_exact else []
        return {"rng": self._rng.bit_generator.state, "restarts": self._restarts, "workers": states}

    def load_state(self, state: Mapping[str, Any]) -> bool:
        """Go on from `state`. Returns False if the envs could not, and had to start new episodes."""
        self._rng.bit_generator.state, self._restarts = state["rng"], state.get("restarts", 0)
        states = state.get("workers", [])
        fits = self._in_step and len(states) == len(self._actors) and all(states)
        if fits and all(self._ask_all("load_state", [(each,) for each in states])):
            return True
        self.reseed(self._seed())
        return False

    def reseed(self, seed: int) -> None:
        """Start new episodes, with fresh random streams."""
        self._rng = np.random.default_rng([seed, 2])
        self._ask_all("reseed", [(self._seed(),) for _ in self._actors])

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        try:
            self._ask_all("set_attributes", [(dict(attributes),)] * len(self._actors))
        finally:
            self._pending.clear()  # If one has refused, so will the others.
        self._attributes |= attributes

    def close(self) -> None:
        actors, self._actors, self._pending = [actor for actor in self._actors if actor], [], {}
        self.is_exact = False
        if actors and self._ray.is_initialized():
            with suppress(self._ray.exceptions.RayError):
                self._ray.wait([actor.call.remote("close") for actor in actors], num_returns=len(actors), timeout=5)
            for actor in actors:
                self._ray.kill(actor)
        self._cluster.leave(self)

    def _start_all(self) -> None:
        for worker in range(len(self._actors)):
            self._start(worker)
        self._note([mode for mode in self._ask_all("mode", [()] * len(self._actors)) if mode])

    def _note(self, modes: Sequence[Mode]) -> None:
        self.is_compiled = all(mode.is_compiled for mode in modes)
        self.is_exact = self._in_step and all(mode.is_exact for mode in modes)

    def _start(self, worker: int) -> None:
        self._actors[worker] = self._class.remote()
        paths = [str(Path(path).absolute()) for path in sys.path]
        home = os.environ.get("HOME") if self._cluster.is_private else None
        self._ask(worker, "start", self._pickled, self._seed(), paths, home, pickle.dumps(self._attributes))

    def _seed(self) -> int:
        return int(self._rng.integers(2**31))

    def _ask(self, worker: int, method: str, *arguments: Any) -> None:
        self._pending[self._actors[worker].call.remote(method, *arguments)] = Request(worker, method)

    def _ask_all(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Each worker's answer, or None from one that died."""
        while self._pending:
            self._next_answer()
        for worker, own in enumerate(arguments):
            self._ask(worker, method, *own)
        answers = {}
        while self._pending:
            worker, answers[worker] = self._next_answer()
        return [answers[worker] for worker in range(len(self._actors))]

    def _next_answer(self) -> tuple[int, Any]:
        """The oldest request that is ready. A worker that died answers None, and another starts in its place."""
        while not (ready := self._ray.wait(list(self._pending), timeout=PATIENCE)[0]):
            if any(request.method == "start" for request in self._pending.values()):
                notice("Still waiting for a worker to start. See `ray status` for whether the cluster has a free CPU.")
        worker = self._pending.pop(ready[0]).worker
        errors = self._ray.exceptions
        try:
            answer = self._ray.get(ready[0])
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            self._replace(worker, error)
            return worker, None
        if isinstance(answer, Failure):
            self._raise(worker, answer)
        return worker, answer

    def _replace(self, worker: int, cause: Exception) -> None:
        self._ray.kill(self._actors[worker])
        self._deaths[worker] += 1
        if self._deaths[worker] >= MOST_DEATHS:
            raise EnvError(
                f"Worker {worker} died {MOST_DEATHS} times in a row. Look for a crash in the env, a lack of memory, "
                f"or a node without this Upswing. Ray says: {cause}"
            ) from None
        message = f"Worker {worker} died. Another takes its place, and its envs start new episodes."
        warnings.warn(message, UpswingWarning, stacklevel=2)
        self._restarts += 1
        self._start(worker)

    def _raise(self, worker: int, failure: Failure) -> NoReturn:
        error, where = failure.error, f"In worker {worker}"
        if isinstance(error, GuardError):
            raise GuardError(dataclasses.replace(error.finding, message=f"{where}: {error}"))
        if error:
            raise type(error)(f"{where}: {error}")
        raise EnvError(f"{where}, the env or the policy raised an exception:\n{failure.traceback.rstrip()}")

    def _lay_out(self, fragments: list[tuple[int, Fragment]]) -> None:
        rollout, width = self.rollout, self._assignment.envs
        self.episodes = []
        # A worker's first fragment takes its own columns, which keeps each env's running return with that env. Its
        # second takes those of a worker that is late: the running returns only set the critic's unit.
        placed = dict(reversed(fragments))
        spare = [fragment for worker, fragment in fragments if placed[worker] is not fragment]
        for place in range(len(fragments)):
            fragment, envs = placed.get(place) or spare.pop(), slice(place * width, (place + 1) * width)
            rollout.store(fragment.record, fragment.memory, envs.start)
            rollout.measures.store(fragment.measures, envs.start)
            rollout.steps_before[envs], rollout.age_before[envs] = fragment.steps_before, fragment.age_before
            rollout.masked |= fragment.masked
            self.episodes += [episode._replace(env=envs.start + episode.env) for episode in fragment.episodes]


def _pickled(assignment: Assignment) -> bytes:
    from ray import cloudpickle

    try:
        return bytes(cloudpickle.dumps(assignment))
    except Exception as error:
        raise ConfigError(
            f"The env or the network cannot be sent to workers: {error}. "
            "Open files, locks and connections inside the callable that makes the env."
        ) from None
