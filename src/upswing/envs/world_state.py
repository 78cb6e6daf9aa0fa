"""What a central critic is shown of a PettingZoo env: its `state()`, or else all observations side by side."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box, flatdim, flatten

from upswing.base.errors import EnvError
from upswing.envs.copying import Copier
from upswing.envs.rollout import Rollout
from upswing.envs.serial import Adapter, SerialEnvs
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.observations import without_mask


class WorldState:
    """Takes an env at its word, by whether it declares a `state_space`, until `measure` has asked it."""

    def __init__(self, env: Any, interface: Interface) -> None:
        self._spaces = [without_mask(space) for space in interface.observation_spaces]
        self._edges = [0, *itertools.accumulate(map(_size, self._spaces))]
        self._state_space = getattr(env, "state_space", None)
        self._has_state = self._state_space is not None
        self.size = self._edges[-1] if self._state_space is None else _size(self._state_space)

    def measure(self, env: Any) -> int:
        """Reset `env` to see whether its `state()` works, which need not follow from what it declares."""
        env.reset(seed=0)
        try:
            state = env.state() if callable(getattr(getattr(env, "unwrapped", env), "state", None)) else None
        except NotImplementedError:
            state = None
        self._has_state = state is not None
        self.size = len(self._flat(state)) if self._has_state else self._edges[-1]
        return self.size

    def write(self, rollout: Rollout, row: int, b: int, env: Any, seen: Iterable[tuple[int, Any]]) -> None:
        """`seen` has the slot and the observation of each agent present. It is read only if there is no state."""
        world = rollout.world[row, b]
        if self._has_state:
            state = self._flat(env.state())
            if len(state) != len(world):
                raise EnvError(
                    f"state() has {len(state)} numbers in env {b}, but the central critic takes {len(world)}. "
                    "Give the state one size throughout."
                )
            world[:] = state
            return
        world[:] = 0
        for slot, obs in seen:
            world[self._edges[slot] : self._edges[slot + 1]] = flatten(self._spaces[slot], obs)

    def _flat(self, state: Any) -> Any:
        try:
            if self._state_space is None or isinstance(self._state_space, Box):
                return _numbers(state)
            return _numbers(flatten(self._state_space, state))
        except (TypeError, ValueError, KeyError, IndexError):
            raise EnvError(
                f"state() returned {state!r:.120}, which a central critic cannot read. Return numbers or arrays, "
                "alone or in dicts and tuples, that fit the env's state_space if it has one."
            ) from None


class PettingZooAdapter(Adapter, Protocol):
    def step_in_python(self, copier: Copier, t: int, actions: Sequence[Any]) -> None:
        """As `step`, given each slot's action. It is never compiled, and leaves the masks to `check_masks`."""


class PettingZooEnvs(SerialEnvs):
    """`world` shows a central critic the whole of one of them."""

    adapters: Sequence[PettingZooAdapter]

    def __init__(
        self,
        envs: Sequence[Any],
        adapters: Sequence[PettingZooAdapter],
        interface: Interface,
        world: WorldState,
        *,
        owned: bool,
    ) -> None:
        super().__init__(envs, adapters, dataclasses.replace(interface, world_size=world.size), owned=owned)
        self._world = world

    def step(self, rollout: Rollout, t: int, envs: range | None = None) -> None:
        """As each adapter's `step`, with less for Python to do."""
        own, copier, b = self._slice(envs), self._copier_for(rollout), 0
        by_env = zip(*[copier.actions(t, own, slot) for slot in range(rollout.agents)], strict=True)
        try:
            for b, actions in enumerate(by_env, own.start):
                self.adapters[b].step_in_python(copier, t, actions)
        except Exception as error:
            self._locate(error, rollout, t, b)
            raise
        copier.check_masks(t + 1, own)

    def measure_world(self) -> None:
        """Make sure of `interface.world_size`, at the cost of a reset."""
        self.interface = dataclasses.replace(self.interface, world_size=self._world.measure(self.envs[0]))


def _size(space: Any) -> int:
    """A space of no one size, such as a Sequence, counts as empty: only a central critic would mind."""
    return flatdim(space) if space.is_np_flattenable else 0


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple) and value:
        return np.concatenate([_numbers(part) for part in value])
    return np.asarray(value, np.float32).ravel()
