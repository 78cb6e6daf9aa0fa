"""Chooses how a nest runs: which axis goes in the vectors, what to copy into that order first, and the tile."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from upswing.compiler.codegen.formulas import FLOAT, FLOAT_BYTES, Apply, Formula, Load, Reduction, moved, parts
from upswing.compiler.codegen.layouts import plain, spread
from upswing.compiler.codegen.pairs import paired
from upswing.compiler.codegen.tiles import REDUCE, Operand, Term, Tile
from upswing.compiler.graph.windows import Shape, Window
from upswing.compiler.kernels.processor import REGISTERS, WIDTH

SUMS = 3 * REGISTERS // 4  # The registers that a tile may fill with running sums.
IN_FLIGHT = 8  # With fewer sums than this, each multiply-add waits for the one before it.
UNROLLED = 4  # A reduction's innermost axis needs no loop up to this length.
CACHED_DEPTH = 1024 // WIDTH  # A longer reduction is cut into pieces where it can be, so that they stay in the cache.
NEAR, CACHED = 2**14, 2**18  # Bytes that stay in the first cache, and in the second, while others stream through.
# Rough costs of one vector's worth, in cycles.
LOAD_COST, LANE_COST, FOLD_COST, TRANSPOSE_COST = 0.25, 1.0, 3.0, 2.0
LIGHT = 4.0
SLOW = "exp", "log", "log1p", "expm1", "tanh", "sigmoid", "erf"
OPERATION_COSTS = {**dict.fromkeys(("add", "multiply", "bf16_multiply", "bf16_dot"), 0.5), **dict.fromkeys(SLOW, 16.0)}


class Packer(NamedTuple):
    """Copies a product's operands, each once, into the order that its kernel reads best.

    It adds to the `calls` of one phase, or for weights to those that `refresh` them. `reserve` gives a buffer.
    """

    calls: list[Any]
    refresh: list[Any]
    reserve: Callable[[Window], int]
    made: dict[Hashable, int]

    def reordered(self, load: Load, sizes: Shape, order: Sequence[int], run: int) -> Load:
        """With its axes in `order`. The last `run` of them make its rows."""
        order, count = [axis for axis in order if axis < len(load.strides) and load.strides[axis]], len(load.lookups)
        axes = [(each.limit, each.stride) for each in load.lookups] + [(sizes[k], load.strides[k]) for k in order]
        shape, strides = zip(*axes, strict=True)
        layout = Window(shape, tuple(spread(shape, run)))
        address = self.stored(load._replace(strides=strides, lookups=()), layout)
        moved = dict(zip(order, layout.strides[count:], strict=True))
        lookups = [each._replace(stride=stride) for each, stride in zip(load.lookups, layout.strides, strict=False)]
        strides = tuple([moved.get(axis, 0) for axis in range(len(load.strides))])
        return Load(address, strides, lookups=tuple(lookups), steady=load.steady)

    def streamed(self, address: int, axes: Sequence[tuple[int, int]]) -> int:
        """The address of weights laid end to end, in the order in which loops of these sizes and strides meet them."""
        read = Window.of(axes)
        return self.stored(Load(address, read.strides, steady=True), plain(read.shape))

    def stored(self, source: Formula, layout: Window) -> int:
        """The address of a formula's values."""
        calls = self.refresh if all(part.steady for part in parts(source) if isinstance(part, Load)) else self.calls
        if (key := (source, layout, id(calls))) not in self.made:
            self.made[key] = self.reserve(layout)
            calls += schedule(layout.shape, source, Load(self.made[key], layout.strides), None)
        return self.made[key]


class TileCall(NamedTuple):
    tile: Tile
    words: list[int]


class Axis(NamedTuple):
    """One or more of a nest's axes, its `members`, that can be walked as one. It has a stride for each operand."""

    size: int
    strides: tuple[int, ...]
    members: tuple[int, ...] = ()

    def in_steps_of(self, length: int) -> "Axis":
        return Axis(self.size // length, tuple([stride * length for stride in self.strides]), self.members)


def best_innermost(shape: tuple[int, ...], formula: Formula, barred: Sequence[int] = ()) -> tuple[int, ...]:
    """The axes that the array for this formula's values should have innermost."""
    return _Scheduler(shape, formula, None, barred).choose()[0].members


def schedule(
    shape: tuple[int, ...],
    formula: Formula,
    target: Load,
    packer: Packer | None,
    *,
    accumulates: bool = False,
    ordered: Sequence[int] = (),
    ahead: int = 0,
) -> list[TileCall]:
    """The calls that write `formula` to `target`, or add it. Along `ordered` axes it may read what it wrote.

    In a loop over time, the next step is `ahead` of this one.
    """
    formula = paired(formula, shape, packer.stored) if packer else formula
    scheduler = _Scheduler(shape, formula, target, ordered, may_pack=packer is not None)
    lanes, dot = scheduler.choose()
    if packer and (copies := scheduler.packed(lanes, dot, packer)):
        formula = moved(formula, lambda load: copies.get(load, load))
        scheduler = _Scheduler(shape, formula, target, ordered, may_pack=False)
        lanes, dot = scheduler.choose()
    return list(scheduler.calls(lanes, dot, accumulates, packer, ahead))


class _Scheduler:
    def __init__(
        self,
        shape: tuple[int, ...],
        formula: Formula,
        target: Load | None,
        ordered: Sequence[int],
        may_pack: bool = True,
    ) -> None:
        self._loads = [target or Load(0, (0,) * len(shape))]
        self._lookups: list[tuple[tuple[int, int, int], ...]] = [()]
        self._is_reduced, self._sizes, self._may_pack = [False], shape, may_pack
        self._lookups[0] = self._number_lookups(self._loads[0], False)
        self._term = self._number(formula, False)
        self._values = [
            k for k, load in enumerate(self._loads) if k and all(k != each[0] for row in self._lookups for each in row)
        ]

        self._inner_cost = sum(_cost(part.operand) + 0.5 for part in parts(formula) if isinstance(part, Reduction))
        self._outer_cost = _cost(formula) - self._inner_cost + 1
        padding = (0,) * len(self._sizes)
        columns = zip(*[(load.strides + padding)[: len(padding)] for load in self._loads], strict=True)
        axes = [Axis(size, strides, (k,)) for k, (size, strides) in enumerate(zip(self._sizes, columns, strict=True))]
        self._ordered = [axes[k] for k in ordered]
        kept = [axis for k, axis in enumerate(axes[: len(shape)]) if k not in ordered]
        self._disordered: set[int] = set()
        self._long = [axis.members[0] for axis in kept if axis.size > 1]
        self._kept = self._coalesced(sorted(kept, key=lambda axis: -self._outer_reach(axis)))
        self._reduced = self._coalesced(sorted(axes[len(shape) :], key=self._reach, reverse=True))
        self._unit = Axis(1, (0,) * len(self._loads))

    def choose(self) -> tuple[Axis, Axis | None]:
        """The axis of the lanes, and the one along which the reduction has its vectors, if that is another."""
        # The last of equals wins, which keeps features innermost.
        options = itertools.product(
            sorted(self._kept, key=lambda axis: axis.members)[::-1] or [self._unit], [None, *self._reduced]
        )
        return min(options, key=lambda option: self._estimate(*option))

    def packed(self, lanes: Axis, dot: Axis | None, packer: Packer) -> dict[Load, Load]:
        """Copies of the reduction's operands that would otherwise be gathered lane by lane, again and again."""
        axis = dot or lanes
        wanted = {k for k in self._values if self._is_scattered(k, axis) and self._packing_cost(k, axis) < 1}
        if self._disordered or dot or wanted - self._streamable(lanes):
            wanted |= self._disordered
        else:
            return {}  # `calls` will stream them from where they are.
        others = [each for each in (*self._kept, *self._reduced) if each is not axis]
        order = [member for each in (*others, axis) for member in each.members]
        runs = {k: len(axis.members) if axis.strides[k] else 0 for k in sorted(wanted)}
        return {self._loads[k]: packer.reordered(self._loads[k], self._sizes, order, run) for k, run in runs.items()}

    def calls(
        self, lanes: Axis, dot: Axis | None, accumulates: bool, packer: Packer | None, ahead: int
    ) -> Iterator[TileCall]:
        around = [axis for axis in self._kept if axis is not lanes]
        reduced = [axis for axis in self._reduced if axis is not dot] + ([dot] if dot else [])
        streams = self._streamable(lanes) if packer and not dot else set()
        streams = {k for k in streams if self._is_scattered(k, lanes) or self._bytes(k) > NEAR}
        outermost = list(self._ordered)
        if accumulates and not (dot or streams) and isinstance(self._term, tuple) and self._term[:2] == (REDUCE, "add"):
            pieces, reduced = _split_reduction(reduced)
            outermost += pieces
        if dot:
            rows, height, length = self._unit, 1, min(WIDTH, SUMS)
            depth_loops = reduced[:-1]
            if dot.size >= WIDTH:
                depth_loops.append(dot.in_steps_of(WIDTH))
            depth = dot._replace(size=dot.size % WIDTH)
        else:
            if reduced:
                rows, height, length = self._tile_shape(lanes, around, streams)
            elif square := self._transposable(lanes):
                rows, height, length = square, WIDTH, WIDTH
            else:
                rows, height, length = self._unit, 1, self._unrolled(lanes)
            is_short = bool(reduced) and reduced[-1].size <= UNROLLED
            depth_loops, depth = (reduced[:-1], reduced[-1]) if is_short else (reduced, self._unit)
        around = [axis for axis in around if axis is not rows]

        fetches: int | None = ahead
        if not ahead and (dot or not depth_loops or self._bytes(0) <= 2 * NEAR):
            fetches = None

        for (first_row, down, tall), (first_lane, across, long) in itertools.product(
            _pieces(rows, height), _pieces(lanes, length)
        ):
            loops = [axis for axis in outermost + self._in_order(lanes, across, around, down) if axis.size > 1]
            axes = [*loops, *depth_loops, depth, rows._replace(size=tall), lanes._replace(size=long)]
            firsts = zip(self._loads, rows.strides, lanes.strides, strict=True)
            addresses = [load.address + first_row * row + first_lane * lane for load, row, lane in firsts]
            for k in sorted(streams):
                assert packer
                addresses[k], axes = _streamed(k, addresses[k], axes, packer)
            words = [
                word for address, load in zip(addresses, self._loads, strict=True) for word in (address, load.step)
            ]
            words += [word for axis in axes[:-3] for word in (axis.size, *axis.strides)]
            form = tall, long, len(loops), len(depth_loops), depth.size, bool(dot), bool(dot and dot.size >= WIDTH)
            yield TileCall(Tile(self._term, self._operands(axes[-3:], bool(dot)), accumulates, *form, fetches), words)

    def _operands(self, tile: Sequence[Axis], dot: bool) -> tuple[Operand, ...]:
        """A stride that is never taken is left out, so that more nests share their code."""
        depth, rows, lanes = tile
        taken = zip((rows, lanes, depth), (rows.size > 1, lanes.size > 1, depth.size > 1 or dot), strict=True)
        strides = zip(
            *[[stride if is_taken else 0 for stride in axis.strides] for axis, is_taken in taken], strict=True
        )
        each = zip(self._loads, strides, self._lookups, self._is_reduced, strict=True)
        return tuple(
            [
                Operand(load.dtype, by, lookups, any(load.strides), inner, bool(load.step))
                for load, by, lookups, inner in each
            ]
        )

    def _in_order(self, lanes: Axis, across: Axis, around: list[Axis], down: Axis) -> list[Axis]:
        """The loops around a tile."""
        if not self._reduced:
            return [*around, down, across]
        if (weights := self._streamable(lanes)) and sum(map(self._bytes, weights)) <= CACHED:
            return sorted([*around, down, across], key=self._reach, reverse=True)  # All else is met once, in order.
        # One strip of the operand that is read as vectors stays in the cache for all of the rows.
        shared = [axis for axis in around if not self._reuses(axis, lanes)]
        return [*shared, across, *[axis for axis in around if axis not in shared], down]

    def _streamable(self, lanes: Axis) -> set[int]:
        """The weights that a reduction reads as vectors."""
        loads = {k: self._loads[k] for k in self._values if self._is_reduced[k] and lanes.strides[k]}
        return {k for k, load in loads.items() if load.steady and load.dtype == FLOAT and not load.lookups}

    def _bytes(self, k: int) -> int:
        sizes = zip(self._sizes, self._loads[k].strides, strict=False)
        return FLOAT_BYTES * math.prod(size for size, stride in sizes if stride)

    def _transposable(self, lanes: Axis) -> Axis | None:
        """In a nest with no reduction, the rows of a square that is better transposed in registers than gathered."""
        if not self._reduced and self._outer_cost <= LIGHT and lanes.size >= WIDTH:
            scattered = [k for k in self._values if self._is_scattered(k, lanes) and not self._lookups[k]]
            for k, rows in itertools.product(scattered, self._kept):
                if rows.size >= WIDTH and rows.strides[k] and rows.strides[0] and not self._is_scattered(k, rows):
                    return rows
        return None

    def _unrolled(self, lanes: Axis) -> int:
        """The lanes of a tile with no reduction. One vector of light work would cost less than the loop around it."""
        is_light = self._outer_cost <= LIGHT and not any(self._is_scattered(k, lanes) for k in (0, *self._values))
        return math.gcd(lanes.size // WIDTH, UNROLLED) * WIDTH if is_light and lanes.size % WIDTH == 0 else WIDTH

    def _number(self, formula: Formula, is_reduced: bool) -> Term:
        """The formula with its loads replaced by their places among the operands."""
        if isinstance(formula, Apply):
            return formula.name, *[self._number(operand, is_reduced) for operand in formula.operands]
        if isinstance(formula, Reduction):
            self._sizes = self._sizes[: len(self._loads[0].strides)] + formula.sizes
            return REDUCE, formula.name, self._number(formula.operand, True)
        if not isinstance(formula, Load):
            return repr(float(formula))
        for k, load in enumerate(self._loads):
            if k and load == formula and self._is_reduced[k] == is_reduced:
                return k
        lookups = self._number_lookups(formula, is_reduced)
        self._loads.append(formula)
        self._lookups.append(lookups)
        self._is_reduced.append(is_reduced)
        return len(self._loads) - 1

    def _number_lookups(self, load: Load, is_reduced: bool) -> tuple[tuple[int, int, int], ...]:
        return tuple([(self._number(each.at, is_reduced), each.stride, each.limit) for each in load.lookups])

    def _coalesced(self, axes: Sequence[Axis]) -> list[Axis]:
        """Without axes of one point, and with neighbours made one where every operand runs on from one to the next.

        Weights need not yet, since they can be packed.
        """
        result: list[Axis] = []
        for axis in (axis for axis in axes if axis.size > 1):
            strides = enumerate(zip(result[-1].strides, axis.strides, strict=True)) if result else ()
            breaks = {k: outer and inner for k, (outer, inner) in strides if outer != inner * axis.size}
            is_long = axis.size % (4 * WIDTH) == 0  # Then there is too little to gain.
            if result and all(moves and self._is_free(k) and not is_long for k, moves in breaks.items()):
                self._disordered.update(breaks)
                outer = result.pop()
                axis = Axis(outer.size * axis.size, axis.strides, outer.members + axis.members)
            result.append(axis)
        return result

    def _is_free(self, k: int) -> bool:
        return self._may_pack and self._loads[k].steady and self._is_reduced[k] and k in self._values

    def _outer_reach(self, axis: Axis) -> int:
        """How far a step along `axis` goes in the target, or without one in the other operands of the last sum."""
        if self._loads[0].address:
            return axis.strides[0]
        outer = [
            k
            for k in self._values
            if not self._is_reduced[k] and all(self._loads[k].strides[each] for each in self._long)
        ]
        return axis.strides[outer[0]] if outer else 0

    def _reach(self, axis: Axis) -> int:
        """How far a step along `axis` goes in the operands whose order is fixed."""
        return sum(abs(stride) for stride, load in zip(axis.strides, self._loads, strict=True) if not load.steady)

    def _jumps(self, k: int, axis: Axis) -> bool:
        return any(axis.strides[index] for index, _, _ in self._lookups[k])

    def _is_scattered(self, k: int, axis: Axis) -> bool:
        return axis.strides[k] not in (0, int(self._loads[k].dtype[1])) or self._jumps(k, axis)

    def _packing_cost(self, k: int, axis: Axis) -> float:
        """Of copying an operand so that `axis` is contiguous, as a share of gathering it at every use."""
        load = self._loads[k]
        if not self._may_pack or load.dtype != FLOAT or self._jumps(k, axis):
            return 1.0
        if load.steady and (self._is_reduced[k] or load.lookups):
            return 0.0
        if load.lookups or not self._is_reduced[k]:
            return 1.0
        return 1 / math.prod(size for size, stride in zip(self._sizes, load.strides, strict=True) if not stride)

    def _access_cost(self, k: int, axis: Axis) -> float:
        if not self._is_scattered(k, axis):
            return LOAD_COST
        if k and (rows := self._transposable(axis)) and not (self._is_scattered(k, rows) or self._lookups[k]):
            return LOAD_COST + TRANSPOSE_COST
        accesses = 2.0 if self._jumps(k, axis) else 1.0  # A lookup reads its index too.
        if k == 0:
            accesses += 0.1  # Scattered writes are a little dearer than scattered reads.
        lanes = min(axis.size, WIDTH) * accesses
        return LOAD_COST + LANE_COST * lanes * self._packing_cost(k, axis)

    def _estimate(self, lanes: Axis, dot: Axis | None) -> float:
        """Cycles for each value of the result."""
        along = dot or lanes
        inner = self._inner_cost + sum(self._access_cost(k, along) for k in self._values if self._is_reduced[k])
        outer = self._outer_cost + sum(
            self._access_cost(k, lanes) for k in (0, *self._values) if not self._is_reduced[k]
        )
        if dot:
            inner *= max(1, min(WIDTH, IN_FLIGHT) / lanes.size)  # Each lane has one running sum.
        depth = math.prod(axis.size for axis in self._reduced)
        cycles = outer * _vectors_each(lanes) + depth * inner * _vectors_each(along)
        if dot:
            cycles += FOLD_COST
        if self._loads[0].address or set(self._long[-1:]) <= set(lanes.members):
            return cycles
        # Arrays that meet later are the likelier to agree in layout if each keeps its last axis innermost.
        # If they do not, it costs a gather at most.
        return cycles + min(0.08 * cycles, LANE_COST)

    def _reuses(self, axis: Axis, lanes: Axis) -> bool:
        """Whether a vector that the reduction loads serves every point along `axis`."""
        return any(
            self._is_reduced[k] and lanes.strides[k] and not axis.strides[k] and not self._jumps(k, axis)
            for k in self._values
        )

    def _tile_shape(self, lanes: Axis, around: Sequence[Axis], streams: set[int]) -> tuple[Axis, int, int]:
        """The axis of the rows, their number, and the number of lanes."""
        vectors = math.ceil(lanes.size / WIDTH)
        is_plain = self._inner_cost <= 1 and not any(
            self._is_scattered(k, lanes) for k in self._values if self._is_reduced[k] and k not in streams
        )
        if not is_plain:
            return self._unit, 1, WIDTH
        # Rows that are left over are a call of their own, which fetches all the weights again.
        edge = 1.1 if sum(map(self._bytes, streams)) > 4 * CACHED else 1.02
        best, most = (math.inf, self._unit, 1, 1), SUMS
        for rows in [*around[::-1], self._unit]:
            reuses = self._reuses(rows, lanes)
            for wide in range(min(vectors, IN_FLIGHT), 0, -1):
                tallest = (
                    min(rows.size, most // wide, (REGISTERS - 1 - wide) // wide, 12)
                    if reuses
                    else min(rows.size, IN_FLIGHT // wide)
                )
                for tall in range(tallest, tallest // 2, -1):
                    cost = _tiling_cost(rows.size, tall, vectors, wide, edge) / rows.size * (1 if reuses else 1.5)
                    best = min(best, (cost, rows, tall, wide), key=lambda option: option[0])
        return best[1], best[2], best[3] * WIDTH


def _streamed(k: int, address: int, axes: Sequence[Axis], packer: Packer) -> tuple[int, list[Axis]]:
    """Operand k's address and the axes, once it is a copy that these axes read straight through."""
    address = packer.streamed(address, [(axis.size, axis.strides[k]) for axis in axes if axis.strides[k]])
    result, stride = [], FLOAT_BYTES
    for axis in reversed(axes):
        own = stride if axis.strides[k] else 0
        result.append(axis._replace(strides=(*axis.strides[:k], own, *axis.strides[k + 1 :])))
        stride = own * axis.size or stride
    return address, result[::-1]


def _tiling_cost(rows: int, tall: int, vectors: int, wide: int, edge: float) -> float:
    """Cycles for one turn of the reduction in all tiles. Rows that are left over make it `edge` times as much."""
    heights = _tile_counts(rows, tall)
    widths = _tile_counts(vectors, wide)
    cost = sum(m * n * (max(h * w, IN_FLIGHT + 0.5) + 0.3 * h + 0.5 * w) for m, h in heights for n, w in widths)
    if vectors % wide:
        return cost * 1.1
    return cost * edge if rows % tall else cost


def _tile_counts(size: int, length: int) -> list[tuple[int, int]]:
    """How many tiles of each length cover `size`: the whole ones, and one for what is left."""
    whole, left = divmod(size, length)
    return [(whole, length), (1, left)] if left else [(whole, length)]


def _cost(formula: Formula) -> float:
    return sum(OPERATION_COSTS.get(part.name, 1.0) for part in parts(formula) if isinstance(part, Apply))


def _vectors_each(axis: Axis) -> float:
    return math.ceil(axis.size / WIDTH) / axis.size


def _split_reduction(reduced: Sequence[Axis]) -> tuple[list[Axis], list[Axis]]:
    """A long reduction as the axes that count its pieces, and the axes of one piece."""
    depth = 1
    for k in reversed(range(len(reduced))):
        axis = reduced[k]
        if depth * axis.size > CACHED_DEPTH:
            fitting = (n for n in range(CACHED_DEPTH // depth, 0, -1) if axis.size % n == 0)
            length = next(fitting)
            if length * depth < CACHED_DEPTH // 8:
                return list(reduced[:k]), list(reduced[k:])
            inner = [Axis(length, axis.strides)] if length > 1 else []
            return [*reduced[:k], axis.in_steps_of(length)], [*inner, *reduced[k + 1 :]]
        depth *= axis.size
    return [], list(reduced)


def _pieces(axis: Axis, length: int) -> list[tuple[int, Axis, int]]:
    """Where they start, their loop and their length: for the whole tiles along an axis, and for what is left."""
    whole, left = divmod(axis.size, length)
    tiles = [(0, axis.in_steps_of(length), length)] if whole else []
    return tiles + ([(whole * length, Axis(1, axis.strides), left)] if left else [])
