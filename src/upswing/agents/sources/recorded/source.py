"""Recorded episodes, kept end to end in one array for each part, and rollouts read from them."""

import math
import time
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from upswing.agents.sources.acting import show_previous
from upswing.agents.sources.protocol import Episode
from upswing.agents.sources.recorded.checks import LEGAL, REWARDS, EpisodeChecker, part_of
from upswing.base.errors import ConfigError, DataError
from upswing.engines.interface import Engine
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.leaves import Path, assemble

LONGEST_BURN_IN = 4096  # Steps that a memory is shown before it first learns, unless every episode is shorter.


class Store:
    """Steps count on from one episode to the next. Step n of the whole, if it is in episode e, has row n of each array
    but the observations. Those have one more row for each episode, so there it has row n + e.

    `count` and `steps` say how many episodes and steps to make room for. `name` is the data's, for messages. Masks are
    kept as those of `pairs` if that is asked for, or if the first episode's are.
    """

    def __init__(
        self, interface: Interface, episodes: Iterable[Any], count: int, steps: int, name: str, *, pairs: bool = False
    ) -> None:
        if not count:
            raise DataError(f"There are no episodes in {name}.")
        self.interface, self.name, self.steps = interface, name, 0
        self.arrays: dict[Path, np.ndarray] = {}
        self.firsts = np.zeros(count + 1, np.int64)  # Each episode's first step, and then the total.
        self.terminated = np.zeros(count, np.bool_)  # The others were cut short, and their future is estimated.
        check = EpisodeChecker(interface)
        for number, episode in enumerate(episodes):
            try:
                if not number:
                    self.pairs = pairs or check.has_pairs(episode)
                    check = EpisodeChecker(interface, pairs=self.pairs)
                arrays, self.terminated[number] = check(episode)
            except DataError as error:
                label = None if isinstance(episodes, list) else part_of(episode, "id")
                raise DataError(f"In {name}, episode {number if label is None else label} {error}") from None
            if self.steps + len(arrays[REWARDS]) > steps:
                raise DataError(f"{name} has more steps than the {steps:,} that its metadata counts.")
            for path, rows in arrays.items():
                self._put(path, rows, _row(path, self.steps, number), _row(path, steps, count))
            self.firsts[number + 1] = self.steps = self.steps + len(arrays[REWARDS])
        self.arrays = {path: rows[: _row(path, self.steps, count)] for path, rows in self.arrays.items()}

    def checksum(self) -> int:
        """What tells these episodes from others."""
        total = 0
        for array in (self.firsts, self.terminated, *self.arrays.values()):
            total = zlib.crc32(array.data, total)
        return total

    def summary(self) -> str:
        sums = np.add.reduceat(self.arrays[REWARDS], self.firsts[:-1], dtype=np.float32)
        return (
            f"{len(sums):,} episodes and {self.steps:,} steps, with returns from {sums.min():,.4g} to {sums.max():,.4g}"
            f" and a mean of {sums.mean():,.4g}"
        )

    def close(self) -> None:
        """No file is open, but the arrays may be large."""
        self.arrays = {}

    def _put(self, path: Path, rows: np.ndarray, first: int, room: int) -> None:
        if path not in self.arrays:
            make = np.ones if path == LEGAL else np.zeros  # An episode with no masks allows everything.
            self.arrays[path] = make((room, *rows.shape[1:]), rows.dtype)
        elif not np.can_cast(rows.dtype, self.arrays[path].dtype):
            self.arrays[path] = self.arrays[path].astype(np.promote_types(rows.dtype, self.arrays[path].dtype))
        self.arrays[path][first : first + len(rows)] = rows


def _row(path: Path, step: int, episode: int) -> int:
    return step + episode if path[0] == "observations" else step


class Recorded:
    """The `Source` that reads the episodes as one ring of steps, at `size` places at once.

    Without memory each rollout is read at new places, one from each equal part of the ring. With memory each place
    reads on from where it stopped, and carries the memory along, as an env does.
    """

    name, is_compiled, is_exact = "recorded", False, True

    def __init__(self, store: Store, engine: Engine, steps: int, size: int, seed: int) -> None:
        self._store, self._engine = store, engine
        self.rollout = rollout = Rollout(engine.policy, steps, size)
        rollout.masked = LEGAL in store.arrays
        self.episodes: list[Episode] = []
        self.metrics: dict[str, float] = {}
        self.seconds = {"read": 0.0}
        self._actor = engine.actor(rollout, None) if rollout.state else None
        self._checksum = store.checksum()
        self._memory: list[np.ndarray] = []
        self.reseed(seed)

    def collect(self, progress: float = 0.0, correlation: float = 0.0) -> Rollout:
        began, rollout = time.perf_counter(), self.rollout
        if self._actor is None:
            self._places = self._spread()
        elif not self._memory:
            self._burn_in()
        self._read()
        # The recording has no probabilities, so the policy's own, before it learns from these steps, stand in.
        rollout.log_prob[:] = self._engine.log_probs(rollout).numpy(force=True)
        self.metrics = {"log_likelihood": float(rollout.log_prob.mean())}
        self.seconds["read"] += time.perf_counter() - began
        return rollout

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "places": self._places,
            "memory": self._memory,
            "checksum": self._checksum,
        }

    def load_state(self, state: Mapping[str, Any]) -> bool:
        if state["checksum"] != self._checksum:
            raise DataError(
                f"The episodes in {self._store.name} are not those that this run has learnt from. Give the same ones, "
                "in the same order. To go on with others, start a new run with init_from."
            )
        self._rng.bit_generator.state, self._places[:] = state["rng"], state["places"]
        self._memory = [np.asarray(part) for part in state["memory"]]
        return True

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng([seed, 1])
        self._places = self._spread()
        self._memory = []

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        raise ConfigError("No env is played while learning from data, so there is none to set attributes on.")

    def close(self) -> None:
        """The episodes are in memory, so no file is open."""

    def _spread(self) -> np.ndarray:
        size, total = self.rollout.envs, self._store.steps
        return ((np.arange(size) + self._rng.random(size)) * total / size).astype(np.int64) % total

    def _burn_in(self) -> None:
        """A place may be in the middle of an episode, whose start the memory has yet to see."""
        for _ in range(math.ceil(min(np.diff(self._store.firsts).max(), LONGEST_BURN_IN) / self.rollout.steps)):
            self._read()

    def _read(self) -> None:
        rollout, store = self.rollout, self._store
        step = (self._places + np.arange(rollout.steps + 1)[:, None]) % store.steps
        episode = store.firsts.searchsorted(step, "right") - 1
        start, shown = step == store.firsts[episode], slice(rollout.steps + 1)
        rollout.start[shown, :, 0], rollout.ended[:] = start, start[1:]
        rollout.terminated[..., 0] = rollout.ended & store.terminated[episode[:-1]]
        rollout.truncated[..., 0] = rollout.ended & ~store.terminated[episode[:-1]]
        rollout.reward[..., 0] = store.arrays[REWARDS][step[:-1]]
        if rollout.masked:
            rollout.legal[:, :, 0] = store.arrays[LEGAL][step]

        self._show(step, episode, rollout.obs[shown, :, 0], rollout.pixels[shown, :, 0])
        t, b = rollout.truncated[..., 0].nonzero()
        final = rollout.steps + 1 + t, b, 0
        rows, pixels = rollout.obs[final], rollout.pixels[final]
        self._show(step[t, b] + 1, episode[t, b], rows, pixels)
        rollout.obs[final], rollout.pixels[final] = rows, pixels

        self._carry_memory()
        rollout.action[:, :, 0] = self._actions(step[:-1])
        self._places = step[-1]

    def _show(self, step: np.ndarray, episode: np.ndarray, rows: np.ndarray, pixels: np.ndarray) -> None:
        """Write what the policy sees before each `step`, which may be the one after its episode's last."""
        layout, arrays = self.rollout.observations, self._store.arrays
        layout.write(
            assemble(layout.spaces[0], lambda path: arrays["observations", *path][step + episode]), rows, pixels
        )
        if layout.looks_back:
            start, reward = step == self._store.firsts[episode], arrays[REWARDS][step - 1].astype(np.float32)
            show_previous(self.rollout, rows, self._actions(step - 1), reward, start)

    def _actions(self, step: np.ndarray) -> np.ndarray:
        """`[..., width]`, as the policy would have drawn them."""
        layout = self.rollout.actions
        rows = np.empty((*step.shape, layout.width))
        for leaf in layout.leaves():
            rows[..., leaf.columns] = self._store.arrays["actions", *leaf.path][step].reshape(*step.shape, leaf.size)
        return (rows - layout.shift) / np.where(layout.scale > 0, layout.scale, 1)

    def _carry_memory(self) -> None:
        """Let the policy act on the steps for the sake of its memory. The recorded actions then replace its own."""
        if self._actor is None:
            return
        for part, latest in zip(self.rollout.state, self._memory, strict=False):
            part[:] = latest
        self._actor.begin()
        if self._actor.compiled:
            self._actor.compiled.play()
        else:
            for t in range(self.rollout.steps):
                self._actor.act(t)
        self._memory = self._actor.end()
