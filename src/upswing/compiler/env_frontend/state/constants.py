"""All that compiled code takes from outside its env, and whether that is still as it was."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.emit.values import DTYPES
from upswing.compiler.env_frontend.state.heap import Arenas, Importer
from upswing.compiler.env_frontend.state.kinds import Inference, Slot, Sources
from upswing.compiler.env_frontend.state.objects import address_of, are_equal, base_of, copied, is_immutable
from upswing.compiler.env_frontend.state.streams import Streams

TABLE_BYTES = 2**26


class Constants:
    """`shared` has the ids of objects that are no one env's, and `fixed` of those that need no watching.

    `varying` names numbers that have been seen to change.
    """

    def __init__(self, inference: Inference, shared: set[int], varying: set[Hashable], fixed: set[int]) -> None:
        self.inference, self.shared, self.varying, self._fixed = inference, shared, varying, fixed
        self.streams = Streams()
        self.frozen: dict[int, tuple[Any, int, Any]] = {}  # By id: a container's kind and address, and itself.
        self.at: dict[int, Any] = {}  # Those containers and the bases of arrays, by address.
        self.outside: dict[int, Any] = {}  # By id: what the code reaches by other ways than through its env.
        self._reads: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._tables: Importer | None = None
        self._has_changed = False

    def read(self, key: Hashable, get: Callable[[], Any]) -> Any:
        """A global, or an attribute of a class or of a shared object."""
        if isinstance(key, tuple) and key[0] in self._fixed:
            return get()
        if key not in self._reads:
            self._reads[key] = get, get()
            self.watch(self._reads[key][1])
        return self._reads[key][1]

    def watch(self, value: Any) -> None:
        """Large arrays are read where they lie, so a change in one needs no new code."""
        if id(value) not in self.outside and not is_immutable(value):
            self.outside[id(value)] = value
            if (copy := copied(value, large_arrays=False)) is not value:
                self._copies[id(value)] = value, copy

    def have_changed(self) -> bool:
        """A number that has changed is from then on read at run time, so that a curriculum compiles only twice."""
        for key, (get, value) in self._reads.items():
            if (now := get()) is value or (key in self.varying and type(now) is type(value)):
                continue
            if type(now) in DTYPES and type(now) is type(value) and now != value:
                self.varying.add(key)
            self._has_changed |= not (is_immutable(now) and are_equal(now, value))
        return self._has_changed or not all(are_equal(copy, value) for value, copy in self._copies.values())

    def locate(self, array: np.ndarray) -> tuple[int, int]:
        """The address of its base, and its own offset from that."""
        base = base_of(array)
        self.at[address_of(base)] = base
        return address_of(base), address_of(array) - address_of(base)

    def freeze(self, container: Any, sources: Sources) -> tuple[Any, int]:
        """The kind and the address of its read-only copy in memory."""
        if id(container) not in self.frozen:
            self._tables = self._tables or Importer(self, Arenas(1, TABLE_BYTES), 0)
            self._tables.sources = sources
            self._tables.write_container(container, Slot(self.inference))
        kind, address, _ = self.frozen[id(container)]
        return kind.find(), address
