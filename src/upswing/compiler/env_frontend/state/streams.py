"""The generators that compiled code draws from."""

import random
from typing import TYPE_CHECKING, Any

import numpy as np

from upswing.compiler.env_frontend.emit.values import from_payload, to_payload

if TYPE_CHECKING:
    pass

SPARE_NORMAL = 1  # A stream's words from this one say whether it has a spare normal number, and that number.


class Stream:
    """A generator that compiled code draws from, through NumPy's own `bitgen_t`.

    Python's `Random` has none, so a NumPy twin stands in for it between `lend` and `take_back`.
    """

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        if isinstance(generator, random.Random):
            self.bits: Any = np.random.MT19937()
        else:
            self.bits = (
                generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
            )
        self.words = np.array([self.bits.ctypes.bit_generator.value, 0, 0], np.int64)
        self.lend()

    def lend(self) -> None:
        """Take in what Python has drawn."""
        if isinstance(self.generator, random.Random):
            _, key, spare = self.generator.getstate()
            self.bits.state = {"bit_generator": "MT19937", "state": {"key": key[:-1], "pos": key[-1]}}
            self.words[SPARE_NORMAL:] = spare is not None, to_payload(spare or 0.0)
        elif isinstance(self.generator, np.random.RandomState):
            state: Any = self.generator.get_state(legacy=False)
            self.words[SPARE_NORMAL:] = state["has_gauss"], to_payload(state["gauss"])

    def take_back(self) -> None:
        """Let Python go on from what compiled code has drawn."""
        has_spare, spare = int(self.words[SPARE_NORMAL]), from_payload(int(self.words[SPARE_NORMAL + 1]), float)
        if isinstance(self.generator, random.Random):
            state = self.bits.state["state"]
            self.generator.setstate((3, (*state["key"].tolist(), state["pos"]), spare if has_spare else None))
        elif isinstance(self.generator, np.random.RandomState):
            self.generator.set_state(self.bits.state | {"has_gauss": has_spare, "gauss": spare})


class Streams:
    """The generators that all envs draw from, such as NumPy's global one."""

    def __init__(self) -> None:
        self.by_id: dict[int, Stream] = {}

    def of(self, generator: Any) -> Stream:
        if id(generator) not in self.by_id:
            self.by_id[id(generator)] = Stream(generator)
        return self.by_id[id(generator)]
