"""Saved copies of the generators that compiled code draws from. As plain memory, thousands cost nothing."""

from collections.abc import Sequence

import numpy as np

from upswing.compiler.env_frontend.state.kinds import CannotCompileError
from upswing.compiler.env_frontend.state.objects import address_of
from upswing.compiler.env_frontend.state.streams import Stream
from upswing.compiler.kernels.heaps import copy_regions
from upswing.compiler.kernels.jit import Array

LIVE, SAVED, ASIDE = range(3)  # A region's addresses, which its size follows.
# Each of these ends with its state, which holds no Python object and points only into itself.
BIT_GENERATORS = np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64


class Snapshots:
    """For each of `count` envs, and last for the generators that they share."""

    def __init__(self, count: int) -> None:
        self._regions = [np.zeros((0, 4), np.int64)] * (count + 1)
        self._kept: list[object] = [None] * (count + 1)
        self._joined: dict[range, Array] = {}

    def follow(self, number: int, streams: Sequence[Stream]) -> None:
        """From now on these are that env's."""
        places = [place for stream in streams for place in _places(stream)]
        copies = [np.empty((2, size), np.uint8) for _, size in places]
        rows = [
            (live, address_of(own), address_of(own) + size, size)
            for (live, size), own in zip(places, copies, strict=True)
        ]
        self._regions[number], self._kept[number] = np.array(rows, np.int64).reshape(-1, 4), (list(streams), copies)
        self._joined.clear()

    def copy(self, numbers: range, source: int, target: int) -> None:
        """Those of some envs, and the shared ones."""
        if numbers not in self._joined:
            self._joined[numbers] = np.concatenate([*self._regions[numbers.start : numbers.stop], self._regions[-1]])
        copy_regions(self._joined[numbers], source, target)


def _places(stream: Stream) -> list[tuple[int, int]]:
    bits = stream.bits
    if type(bits) not in BIT_GENERATORS:
        raise CannotCompileError(f"random numbers from a {type(bits).__name__}, which is not one of NumPy's generators")
    first = bits.ctypes.state_address
    return [(first, id(bits) + type(bits).__basicsize__ - first), (address_of(stream.words), stream.words.nbytes)]
