"""From a graph to calls of generated kernels: one nest of loops for each array that is stored.

A nest's formula is found by following its points down through maps and views, as far as stored arrays. So a product
takes in its bias and activation, and no view is ever copied unless strides cannot describe it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from upswing.compiler.codegen import formulas, scheduling
from upswing.compiler.codegen.formulas import FLOAT, FLOAT_BYTES, Apply, Formula, Load, Lookup
from upswing.compiler.codegen.layouts import SYMBOL, arrange, plain, span
from upswing.compiler.codegen.linking import Plan, Repeat
from upswing.compiler.codegen.scheduling import Packer, TileCall
from upswing.compiler.graph.fusion import STEADY, Phase, phase_of, stored
from upswing.compiler.graph.nodes import (
    CumSum,
    Delay,
    Fill,
    Leaf,
    Map,
    Node,
    Pick,
    Place,
    Reduce,
    Segment,
    View,
    needs,
    walk,
)
from upswing.compiler.graph.recurrence import loops
from upswing.compiler.graph.windows import Shape, TangledError, Window, follow, split_axis

LONGEST_FORMULA = 96  # Operations in one nest, past which the code would only grow.
OPENING, CLOSING = "opening", "closing"
Found = TypeVar("Found")


class Buffer(NamedTuple):
    """An array in memory. Its layout is in bytes, over any factors of its size."""

    address: int
    layout: Window
    dtype: str = FLOAT
    steady: bool = False

    def at(self, points: Window) -> Load:
        found = follow(points, self.layout)
        return Load(self.address + found.offset, found.strides, self.dtype, steady=self.steady)


class Nest:
    """The one that is being built. It has room for one reduction."""

    def __init__(self, phase: Phase) -> None:
        self.phase, self.reduces, self.length = phase, False, 0
        self.whole = range(0)  # Axes that may not be split.


def lower(writes: Mapping[Hashable, Node], sums: Mapping[Hashable, Place]) -> Plan:
    """A plan whose body writes each of `writes` to the array of that name, and adds up each of `sums`."""
    return _Lowering(writes, sums).plan


class _Lowering:
    def __init__(self, writes: Mapping[Hashable, Node], sums: Mapping[Hashable, Place]) -> None:
        results = [*writes.values(), *(each for total in sums.values() for each in total.inputs)]
        nodes = walk(results)
        self._loops = loops(nodes)
        self._stored = stored(nodes, results, self._loops)
        self._symbols: list[int | Leaf] = [0]  # A buffer's size, or the array that will be given.
        self._calls: dict[Phase, list[TileCall | Repeat]] = defaultdict(list)
        self._buffers: dict[Node, Buffer] = {node: self._given(node) for node in nodes if isinstance(node, Leaf)}
        self._reserved: dict[Node, Buffer] = {}
        self._copies: dict[Hashable, Buffer] = {}
        self._packs: dict[Hashable, int] = {}
        self._done: set[Node] = set()

        # Each piece of a sum is added as soon as it can be, while its operands are still in the cache.
        totals: dict[Hashable, Buffer] = {}
        due = defaultdict(list)
        for name, total in sums.items():
            for piece in total.pieces:
                newest = max([piece.value, *(pick.at for pick in piece.picks)], key=lambda node: node.serial)
                due[newest].append((name, piece))
        for node in nodes:
            self._compute(node)
            for name, piece in due[node]:
                if name not in totals:
                    totals[name] = self._allocate(self._layout(sums[name].shape, piece, sums[name].pieces, None))
                self._put(piece, totals[name], None, accumulates=True)

        for name, buffer in totals.items():
            self._clear(buffer, OPENING)
            self._buffers[sums[name]] = buffer
            self._write(sums[name], self._given(Leaf(name, sums[name].shape)), CLOSING)
        self._write_results(writes, {node.name for node in nodes if isinstance(node, Leaf)})
        self.plan = Plan(self._symbols, *(self._calls[phase] for phase in (STEADY, OPENING, None, CLOSING)))

    def _write_results(self, writes: Mapping[Hashable, Node], read: set[Hashable]) -> None:
        """An array that is also read, as a memory is, is written last, and only from buffers."""
        later = {}
        for name, node in writes.items():
            target = self._given(Leaf(name, node.shape))
            if name not in read:
                self._write(node, target, None)
                continue
            source = node
            while isinstance(source, View) and not source.picks:
                source = source.source
            if source not in self._stored:
                self._buffers[node] = self._copy(node, None)
            later[node, name] = target
        for (node, _), target in later.items():
            self._write(node, target, None)

    def _compute(self, node: Node) -> None:
        if node in self._done:
            return
        group = self._loops.get(node, (node,))
        self._done.update(group)
        for each in (each for member in group for each in needs(member)):
            self._compute(each)
        delays = [member for member in group if isinstance(member, Delay)]
        phase = phase_of(node, self._loops)
        followers = [self._open_delay(delay) for delay in delays]
        for member in group:
            if member in self._stored and member not in self._buffers:
                self._store(member, phase)
        for delay, buffer in zip(delays, followers, strict=True):
            if self._buffers.get(delay.source) is not buffer:
                self._write(delay.source, buffer, phase)
        if isinstance(phase, tuple):
            steps = range((node if node in delays else delays[0]).shape[0])
            self._calls[None].append(Repeat(self._calls[phase], steps[::-1] if delays[0].backward else steps))

    def _open_delay(self, delay: Delay) -> Buffer:
        """A delay and its source share one buffer, a step apart. Gives the source's part."""
        steps, row = delay.shape[0], FLOAT_BYTES * delay.first.size
        address = self._allocate(plain((steps + 1, delay.first.size))).address
        early, late = (Buffer(address + offset, plain(delay.shape)) for offset in (0, row))
        self._buffers[delay], following = (late, early) if delay.backward else (early, late)
        first = address + steps * row if delay.backward else address
        self._write(delay.first, Buffer(first, plain(delay.first.shape)), None)
        self._reserved.setdefault(delay.source, following)
        return following

    def _store(self, node: Node, phase: Phase) -> None:
        pieces = node.pieces if isinstance(node, Place) else [Segment(node, Window.whole(node.shape))]
        if isinstance(node, CumSum):
            pieces = [Segment(node.source, Window.whole(node.shape))]
        if (buffer := self._reserved.get(node)) is None:
            largest = max(pieces, key=lambda piece: piece.value.size)
            layout = self._layout(node.shape, largest, pieces, phase, along=isinstance(node, CumSum))
            buffer = self._allocate(layout, phase, whole=self._stored.get(node, False), steps=node.shape[:1])
        accumulates = isinstance(node, Place) and not node.tiled
        if accumulates:
            self._clear(buffer, phase)
        for piece in pieces:
            self._put(piece, buffer, phase, accumulates=accumulates)
        if isinstance(node, CumSum):
            axes = Window.whole(node.shape).axes
            before = buffer.at(Window.of([*axes[:-1], (node.shape[-1] - 1, 1)]))
            after = buffer.at(Window.of([*axes[:-1], (node.shape[-1] - 1, 1)], 1))
            shape = (*node.shape[:-1], node.shape[-1] - 1)
            self._emit(shape, Apply("add", (before, after)), after, phase, ordered=[len(shape) - 1])
        self._buffers[node] = buffer

    def _layout(
        self, shape: Shape, lead: Segment, pieces: Sequence[Segment], phase: Phase, along: bool = False
    ) -> Window:
        """The one in which `lead` is the quickest to write, if every piece can be written to it."""

        def innermost(points: Window, nest: Nest) -> tuple[Window, tuple[int, ...]]:
            formula, written = self._formula(lead.value, points, nest), follow(points, lead.window)
            barred = written.overlapping()
            if isinstance(phase, tuple):
                barred.add(0)  # The axis of time.
            return written, scheduling.best_innermost(points.shape, formula, sorted(barred))

        try:
            layout = arrange(shape, *self._untangled(lead.value.shape, phase, innermost))
            for piece in pieces:
                if along:
                    follow(Window.whole(shape), layout)
                self._untangled(piece.value.shape, phase, lambda points, _: _reached(points, piece, layout))  # noqa: B023
        except TangledError:
            return plain(shape)
        return layout

    def _write(self, node: Node, buffer: Buffer, phase: Phase) -> None:
        self._put(Segment(node, Window.whole(node.shape)), buffer, phase)

    def _put(self, piece: Segment, buffer: Buffer, phase: Phase, *, accumulates: bool = False) -> None:
        def both(points: Window, nest: Nest) -> tuple[Shape, Formula, Load]:
            target = self._picked(buffer.at, points, piece.window, piece.picks, nest)
            return points.shape, self._formula(piece.value, points, nest), target

        self._emit(*self._untangled(piece.value.shape, phase, both), phase, accumulates=accumulates)

    def _clear(self, buffer: Buffer, phase: Phase) -> None:
        self._emit(buffer.layout.shape, 0.0, Load(buffer.address, buffer.layout.strides), phase)

    def _untangled(self, shape: Shape, phase: Phase, build: Callable[[Window, Nest], Found]) -> Found:
        """What `build` makes of all points of `shape`, with its axes split wherever a view asks for it."""
        while True:
            try:
                return build(Window.whole(shape), Nest(phase))
            except TangledError as error:
                if error.split is None or (error.split[0] == 0 and isinstance(phase, tuple)):
                    raise
                shape = split_axis(shape, *error.split)

    def _formula(self, node: Node, points: Window, nest: Nest) -> Formula:
        """`node` at `points`, a window on it."""
        if isinstance(node, Fill):
            return node.value
        nest.length += 1
        if node in self._buffers or (isinstance(node, Reduce) and nest.reduces):
            return self._load(node, points, nest)
        if isinstance(node, View):
            if (inner := self._followed(points, node.window, nest)) is None:
                return self._copy(node, nest.phase).at(points)
            if node.picks:
                return self._picked(lambda at: self._load(node.source, at, nest), points, node.window, node.picks, nest)
            return self._formula(node.source, inner, nest)
        if isinstance(node, Reduce):
            return self._reduction(node, points, nest)
        assert isinstance(node, Map)
        if nest.length > LONGEST_FORMULA:
            return self._load(node, points, nest)
        return Apply(node.name, tuple([self._formula(each, points, nest) for each in node.inputs]))

    def _reduction(self, node: Reduce, points: Window, nest: Nest) -> Formula:
        depth, sizes, nest.reduces = node.source.size // node.size, node.source.shape[-node.count :], True
        kept = [(size, stride * depth) for size, stride in points.axes]
        while True:
            try:
                inner = Window.of(kept + Window.whole(sizes).axes, points.offset * depth)
                return formulas.Reduction(node.name, self._formula(node.source, inner, nest), sizes)
            except TangledError as error:
                if error.split is None or error.split[0] < len(kept):
                    raise
                sizes = split_axis(sizes, error.split[0] - len(kept), error.split[1])

    def _load(self, node: Node, points: Window, nest: Nest) -> Load:
        """The same, from memory."""
        if isinstance(node, Leaf) and not node.steady and isinstance(nest.phase, tuple):
            # It may move with the step of the program, which a loop over time cannot see.
            return self._copy(node, None).at(points)
        if node not in self._buffers and isinstance(node, View) and not node.picks:
            if inner := self._followed(points, node.window, nest):
                return self._load(node.source, inner, nest)
        else:
            if node not in self._buffers:
                self._store(node, phase_of(node, self._loops))
            if self._followed(points, self._buffers[node].layout, nest):
                return self._buffers[node].at(points)
        return self._copy(node, nest.phase).at(points)

    def _picked(
        self, load: Callable[[Window], Load], points: Window, window: Window, picks: Sequence[Pick], nest: Nest
    ) -> Load:
        """An index counts as one more axis, until its stride in memory is known."""
        rank, inner = len(points.shape), follow(points, window)
        before, nest.whole = nest.whole, range(rank, rank + len(picks))
        found = load(Window.of(inner.axes + [(pick.limit, pick.stride) for pick in picks], inner.offset))
        nest.whole, strides = before, zip(picks, found.strides[rank:], strict=True)
        lookups = [Lookup(self._load(pick.at, points, nest), stride, pick.limit) for pick, stride in strides]
        return found._replace(strides=found.strides[:rank], lookups=tuple(lookups))

    def _followed(self, points: Window, window: Window, nest: Nest) -> Window | None:
        """None if no split of the nest's axes would let strides describe it."""
        try:
            return follow(points, window)
        except TangledError as error:
            axis = error.split and error.split[0]
            if axis is None or axis in nest.whole or (axis == 0 and isinstance(nest.phase, tuple)):
                return None
            raise

    def _copy(self, node: Node, phase: Phase) -> Buffer:
        """`node` in row-major order, which any window can follow."""
        own = phase_of(node, self._loops)
        phase = own if own is phase or own == STEADY else None
        if (key := (node, phase)) not in self._copies:
            buffer = self._allocate(plain(node.shape), phase, whole=False, steps=node.shape[:1])
            self._write(node, buffer, phase)
            self._copies[key] = buffer
        return self._copies[key]

    def _emit(
        self,
        shape: Shape,
        formula: Formula,
        target: Load,
        phase: Phase,
        *,
        accumulates: bool = False,
        ordered: Sequence[int] = (),
    ) -> None:
        ahead = 0
        if isinstance(phase, tuple):  # The first axis is time, which the loop around the call walks.
            formula, target = formulas.moved(formula, _stepped), formulas.moved_load(target, _stepped)
            shape, ordered = shape[1:], [axis - 1 for axis in ordered]
            ahead = -1 if any(isinstance(node, Delay) and node.backward for node in phase) else 1

        packer = Packer(self._calls[phase], self._calls[STEADY], self._reserve, self._packs)
        self._calls[phase] += scheduling.schedule(
            shape, formula, target, packer, accumulates=accumulates, ordered=ordered, ahead=ahead
        )

    def _reserve(self, layout: Window) -> int:
        self._symbols.append(span(layout))
        return (len(self._symbols) - 1) * SYMBOL

    def _allocate(self, layout: Window, phase: Phase = None, *, whole: bool = True, steps: Shape = ()) -> Buffer:
        """In a loop it holds one step at a time, unless it must be there `whole` afterwards."""
        if isinstance(phase, tuple) and not whole:
            assert layout.shape[:1] == steps
            layout = layout._replace(strides=(0, *layout.strides[1:]))
        return Buffer(self._reserve(layout), layout, steady=phase == STEADY)

    def _given(self, leaf: Leaf) -> Buffer:
        self._symbols.append(Leaf(leaf.name, leaf.shape, leaf.dtype))
        layout = Window((leaf.size,), (int(leaf.dtype[1]),))
        return Buffer((len(self._symbols) - 1) * SYMBOL, layout, leaf.dtype, leaf.steady)


def _reached(points: Window, piece: Segment, layout: Window) -> None:
    """Raises unless `piece` can be written to `layout` at these points."""
    inner = follow(points, piece.window)
    try:
        follow(Window.of(inner.axes + [(pick.limit, pick.stride) for pick in piece.picks], inner.offset), layout)
    except TangledError as error:
        raise TangledError(error.split if error.split and error.split[0] < len(points.shape) else None) from None


def _stepped(load: Load) -> Load:
    return load._replace(strides=load.strides[1:], step=load.strides[0], steady=load.steady and not load.strides[0])
