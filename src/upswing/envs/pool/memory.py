"""A rollout in memory that subprocesses share."""

import copy
import ctypes
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np

from upswing.envs.rollout import Rollout

CACHE_LINE = 64
COUNTERS = "steps_before", "age_before"  # By env. A process reads them to say where a fault happened.


class SharedRollout:
    """Moves a rollout's arrays into one shared block, so it must come before anything takes their addresses.

    Give it to a process as that starts. The block has no name in the file system, so a kill leaves nothing behind.
    """

    def __init__(self, rollout: Rollout) -> None:
        arrays = rollout.record | {name: getattr(rollout, name) for name in COUNTERS}
        self._places, size = {}, 0
        for name, array in arrays.items():
            self._places[name] = array.shape, array.dtype, size
            size += array.nbytes + -array.nbytes % CACHE_LINE
        self._block: Any = RawArray(ctypes.c_byte, size)
        self._bare = copy.copy(rollout)
        vars(self._bare).update(dict.fromkeys([*arrays, "state", "slots"]))
        for name, shared in self._views().items():
            shared[...] = arrays[name]
            setattr(rollout, name, shared)

    def part(self, envs: range) -> Rollout:
        """What an adapter needs of the rollout, as if `envs` were all its envs."""
        part, own = copy.copy(self._bare), slice(envs.start, envs.stop)
        part.envs, part.first_env, part.infos = len(envs), envs.start, {}
        for name, shared in self._views().items():
            setattr(part, name, shared[own] if name in COUNTERS else shared[:, own])
        return part

    def _views(self) -> dict[str, np.ndarray]:
        return {
            name: np.ndarray(shape, dtype, self._block, offset) for name, (shape, dtype, offset) in self._places.items()
        }
