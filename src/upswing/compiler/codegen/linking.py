"""A lowered graph, which can be linked to any arrays of the right shapes: once for each thread, say."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from upswing.compiler.codegen import machine, tiles
from upswing.compiler.codegen.layouts import SYMBOL
from upswing.compiler.codegen.scheduling import TileCall
from upswing.compiler.graph.nodes import Leaf
from upswing.compiler.kernels.jit import Array, aligned
from upswing.compiler.program import PerStep, Program


class Repeat(NamedTuple):
    calls: Sequence[Any]
    steps: range


class Linked(NamedTuple):
    """Run `refresh` when the weights have changed. `opening` starts the sums, and `closing` writes them out."""

    refresh: Program
    opening: Program
    body: Program
    closing: Program
    arena: Array


class Plan:
    def __init__(self, symbols: Sequence[int | Leaf], *phases: Sequence[TileCall | Repeat]) -> None:
        self._symbols, self._phases = symbols, phases
        self.names = [symbol.name for symbol in symbols if isinstance(symbol, Leaf)]
        self._entries = machine.link([call.tile for phase in phases for call in _calls(phase)], tiles.source)
        self._offsets, self._size = _share_memory(symbols, phases)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without this process's addresses, or the graph that its leaves lead to."""
        symbols = [
            Leaf(each.name, each.shape, each.dtype) if isinstance(each, Leaf) else each for each in self._symbols
        ]
        return Plan, (symbols, *self._phases)

    def link(self, arrays: Mapping[Hashable, Array | PerStep], arena: Array | None = None) -> Linked:
        """It keeps `arrays` alive. Its buffers are its own, unless it is given the `arena` of another."""
        arena, places = aligned(self._size // 4) if arena is None else arena, []
        for number, symbol in enumerate(self._symbols):
            if isinstance(symbol, Leaf):
                places.append(_place(symbol, arrays[symbol.name]))
            else:
                places.append((_address(arena) + self._offsets.get(number, 0), 0))
        owners = arena, dict(arrays)
        refresh, opening, body, closing = (self._program(phase, places, owners) for phase in self._phases)
        return Linked(refresh, opening, body, closing, arena)

    def _program(
        self, phase: Sequence[TileCall | Repeat], places: Sequence[tuple[int, int]], owners: Any, nested: bool = False
    ) -> Program:
        program = Program()
        for call in phase:
            if isinstance(call, Repeat):
                program.repeat(self._program(call.calls, places, owners, nested=True), call.steps)
                continue
            words = list(call.words)
            for k in range(0, 2 * len(call.tile.operands), 2):
                address, step = places[words[k] // SYMBOL]
                assert not (step and nested), "A loop over time cannot see the step of the program around it."
                words[k], words[k + 1] = address + words[k] % SYMBOL, words[k + 1] + step
            program.add_words(self._entries[call.tile], words, owners)
        return program


def _calls(phase: Sequence[TileCall | Repeat]) -> Iterator[TileCall]:
    for call in phase:
        yield from call.calls if isinstance(call, Repeat) else [call]


def _used(phase: Sequence[TileCall | Repeat]) -> set[int]:
    return {word // SYMBOL for call in _calls(phase) for word in call.words[: 2 * len(call.tile.operands) : 2]}


def _share_memory(
    symbols: Sequence[int | Leaf], phases: Sequence[Sequence[TileCall | Repeat]]
) -> tuple[dict[int, int], int]:
    """Each buffer's offset, and the size of them all. A new buffer takes the place of the last to fall out of use."""
    refresh, opening, body, closing = phases
    lasting = _used([*refresh, *opening, *closing])
    uses = [sorted(lasting), *(sorted(_used([call])) for call in body)]
    last = {number: moment for moment, used in enumerate(uses) for number in used if number not in lasting}
    offsets: dict[int, int] = {}
    free, end = defaultdict[int, list[int]](list), 0
    for moment, used in enumerate(uses):
        buffers = {number: size for number in used if isinstance(size := symbols[number], int)}
        for number, size in buffers.items():
            if number in offsets:
                continue
            if free[size]:
                offsets[number] = free[size].pop()
            else:
                offsets[number] = end
                end += size
        for number, size in buffers.items():
            if last.get(number) == moment:
                free[size].append(offsets[number])
    return offsets, end


def _place(leaf: Leaf, given: Array | PerStep) -> tuple[int, int]:
    array = given.array[0, ...] if isinstance(given, PerStep) else given
    if array.size != leaf.size or array.dtype != np.dtype(leaf.dtype) or not array.flags.c_contiguous:
        raise ValueError(f"{leaf.name} must be a contiguous {np.dtype(leaf.dtype)} array of shape {list(leaf.shape)}.")
    return _address(array), given.array.strides[0] if isinstance(given, PerStep) else 0


def _address(array: Array) -> int:
    return array.__array_interface__["data"][0]
