"""From some Python envs and a function that plays one of them, to machine code and the heaps that it plays on."""

import gc
import hashlib
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np

from upswing.compiler.codegen.machine import link_optimised
from upswing.compiler.env_frontend import library
from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.ir import UnreachableError, code
from upswing.compiler.env_frontend.emit.values import Value
from upswing.compiler.env_frontend.emit.walk import MOST_SECONDS, walk
from upswing.compiler.env_frontend.language import calls
from upswing.compiler.env_frontend.state.constants import Constants
from upswing.compiler.env_frontend.state.exporter import Exporter
from upswing.compiler.env_frontend.state.heap import Arenas, Importer
from upswing.compiler.env_frontend.state.kinds import CannotCompileError, Inference, Slot
from upswing.compiler.env_frontend.state.objects import reachable_from, survey
from upswing.compiler.env_frontend.state.saving import Reader, Writer, generator_state, set_generator_state
from upswing.compiler.env_frontend.state.snapshots import ASIDE, LIVE, SAVED, Snapshots
from upswing.compiler.env_frontend.state.streams import Stream
from upswing.compiler.kernels import heaps
from upswing.compiler.program import Program

__all__ = ["CompiledStep", "calls", "library"]

MOST_WALKS, MOST_COMPILES, SAMPLES = 60, 12, 2
ALL_HEAPS, LEAST_HEAP, MOST_HEAP = 2**30, 2**19, 2**25  # Bytes of address space, of which few are ever touched.
Play = Callable[[Value], None]  # Compiles one step of the env that it is given.
_lock = threading.Lock()


class CompiledStep:
    """The envs' state lies in heaps, which `load` fills from their objects and `store` copies back into them.

    Each heap has a saved copy, and so have the generators. `holders` are all that Upswing refers to the envs from.
    Nothing ever changes the objects that are `fixed`, or their parts.
    """

    def __init__(self, envs: Sequence[Any], holders: Sequence[Any], play: Play, *, fixed: Sequence[Any] = ()) -> None:
        self._envs, self._play, self.compiles, self._fixed = envs, play, 0.0, reachable_from(fixed)
        self._shared, self.is_private = survey(envs, holders)
        self._varying: set[Hashable] = set()
        capacity = min(MOST_HEAP, max(LEAST_HEAP, ALL_HEAPS // len(envs) // 64 * 64))
        self._homes, self._copies = Arenas(len(envs), capacity), Arenas(len(envs), capacity)
        self.heaps, self.capacity = self._homes.addresses, capacity
        self._start_over()

    def __reduce__(self) -> NoReturn:
        Program().__reduce__()

    @property
    def shared_streams(self) -> list[Stream]:
        return list(self._constants.streams.by_id.values())

    @property
    def every(self) -> range:
        return range(len(self._envs))

    def is_outdated(self) -> bool:
        """Whether a global, a class or a shared object is no longer as the code takes it to be."""
        return self._constants.have_changed()

    def recompile(self) -> None:
        """Start again from the envs' objects, which must be up to date."""
        self._start_over()

    def read_links(self) -> None:
        self.links[:] = [read() for read in self._links]

    def load(self, numbers: Sequence[int]) -> bool:
        """False if an object holds something that the code has not foreseen. Then call `widen`."""
        for number in numbers:
            self._importers[number] = Importer(self._constants, self._homes, number)
            self._importers[number].write_root(self._envs[number], self._root)
            self._snapshots.follow(number, self._importers[number].streams)
        return self._version == self._inference.version

    def store(self, numbers: Sequence[int], *, saved: bool = False) -> None:
        """With `saved`, the objects get the state that `save` kept."""
        arenas = self._copies if saved else self._homes
        for number in numbers:
            importer = self._importers[number]
            Exporter(self._constants, arenas, number, int(self.heaps[number]), importer.originals).read_root(self._root)
            for stream in importer.streams:
                stream.take_back()

    def save(self, numbers: range) -> None:
        own = slice(numbers.start, numbers.stop)
        heaps.copy_heaps(self.heaps[own], self.heaps[own], self._copies.addresses[own])
        self._snapshots.copy(numbers, LIVE, SAVED)

    def restore(self, numbers: range) -> None:
        own = slice(numbers.start, numbers.stop)
        heaps.copy_heaps(self.heaps[own], self._copies.addresses[own], self.heaps[own])
        self._snapshots.copy(numbers, SAVED, LIVE)

    def in_heaps(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Views of the copies that the heaps have of these, one of each env's. They hold until the next step."""
        numbers = [
            next((k for k, each in enumerate(self._importers[b].originals) if each is array), 0)
            for b, array in enumerate(arrays)
        ]
        heaps.find_blocks(self.heaps, np.array(numbers), addresses := np.zeros_like(self.heaps))
        if not (all(numbers) and addresses.all()):
            return None
        offsets = (addresses - self._homes.first).tolist()
        return [
            np.ndarray(each.shape, each.dtype, self._homes.bytes, at) for each, at in zip(arrays, offsets, strict=True)
        ]

    def state(self) -> dict[str, Any]:
        """Of the envs' objects, which must be up to date and loaded."""
        envs = [Writer(self._inference, self._importers[k]).write(env) for k, env in enumerate(self._envs)]
        return {"envs": envs, "generators": [generator_state(stream.generator) for stream in self.shared_streams]}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Into the envs' objects."""
        for env, saved in zip(self._envs, state["envs"], strict=True):
            Reader(self._inference).read(saved, env)
        for stream, saved in zip(self.shared_streams, state["generators"], strict=True):
            set_generator_state(stream.generator, saved)

    @contextmanager
    def objects_as_saved(self, numbers: range) -> Iterator[None]:
        """Inside the block Python may play these envs from where they were saved. Their heaps are left as they are."""
        self._snapshots.copy(numbers, LIVE, ASIDE)
        self._snapshots.copy(numbers, SAVED, LIVE)
        for stream in self.shared_streams:
            stream.take_back()
        self.store(numbers, saved=True)
        try:
            yield
        finally:
            self._snapshots.copy(numbers, ASIDE, LIVE)

    def widen(self) -> None:
        """Compile for all that the slots may now hold, and load every env, whose objects must be up to date."""
        self.compiles += 1
        if self.compiles > MOST_COMPILES:
            raise CannotCompileError("changes to its code, its constants or the form of its state, again and again")
        deadline = time.process_time() + MOST_SECONDS
        while True:
            samples = [Importer(self._constants, self._copies, k, is_sample=True) for k in self.every[:SAMPLES]]
            for importer, env in zip(samples, self._envs, strict=False):
                importer.write_root(env, self._root)
            text = self._walk_until_settled(deadline)
            self._version = self._inference.version
            is_settled = self.load(self.every)
            if reached_twice := self._constants.outside.keys() & self._own_objects() - self._shared:
                self._shared |= reached_twice  # The env's own, but also a global: it cannot be copied after all.
                self.compiles -= 1
                self._start_over()
                return
            if is_settled:
                break
        name = f"env_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        self.entry = link_optimised(name, text.replace("@step(", f"@{name}(", 1))
        self._snapshots.follow(-1, self.shared_streams)
        self.links = np.zeros(len(self._links), np.int64)

    def _start_over(self) -> None:
        self._inference = Inference()
        self._constants = Constants(self._inference, self._shared, self._varying, self._fixed)
        self._root = Slot(self._inference)
        self._importers: dict[int, Importer] = {}
        self._snapshots = Snapshots(len(self._envs))
        self.widen()

    def _own_objects(self) -> set[int]:
        found = set[int]()
        for importer in self._importers.values():
            found.update(map(id, importer.originals[1:]), importer.tables)
        return found

    def _walk_until_settled(self, deadline: float) -> str:
        with _lock, _room_to_walk():
            for _ in range(MOST_WALKS):
                ends = self._walk(deadline)
                if not self._inference.is_stale:
                    break
            else:
                raise CannotCompileError("the forms that its state takes never settle")
            if not ends:
                raise CannotCompileError(_likeliest(code.dead_ends))
            self.reasons, self._links = [*code.reasons], code.links
            return code.text("step")

    def _walk(self, deadline: float) -> bool:
        """Whether any path gets to the end."""
        walk.begin(self._inference, self._constants, deadline)
        heap = code.load(code.words + 8 * heaps.HEAP)
        walk.top.set(code.load(heap + heaps.TOP))
        walk.limit = code.load(heap + heaps.LIMIT)
        with suppress(UnreachableError):
            self._play(cells.load(heap + heaps.ROOT, self._root))
            code.store(heap + heaps.TOP, walk.top.get())
            code.block.end = "ret void"
            return True
        return False


@contextmanager
def _room_to_walk() -> Iterator[None]:
    """Each call that is inlined takes some twenty of ours, and Python's collector would take longer than the walk."""
    limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, 20_000))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()


def _likeliest(dead_ends: Sequence[str]) -> str:
    """A `raise` is as a rule on a path that is never taken, so it explains little."""
    return next((each for each in reversed(dead_ends) if not each.startswith("an exception")), dead_ends[-1])
