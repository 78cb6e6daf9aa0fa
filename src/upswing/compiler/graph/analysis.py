"""What is known of a graph before it runs.

The bounds of its values show where float32 holds whole numbers exactly. And only a graph that keeps its rows apart may
be run a block of rows at a time.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from upswing.compiler.graph.nodes import FLAGS, CumSum, Fill, Leaf, Map, Node, Pick, Place, Reduce, View, walk
from upswing.compiler.graph.windows import TangledError, Window, follow

FLOAT_MAX = 3.4028234663852886e38


class Bounds(NamedTuple):
    low: float
    high: float
    may_be_nan: bool = False

    @property
    def reach(self) -> float:
        """No value is further from 0."""
        return math.inf if self.may_be_nan else max(-self.low, self.high)


ANY, FLAG, WHOLE = Bounds(-math.inf, math.inf, True), Bounds(0, 1), Bounds(-(2.0**63), 2.0**63)
LEAVES = {"b1": FLAG, "u1": Bounds(0, 255)}
ROUNDINGS = {"floor": np.floor, "trunc": np.trunc, "round": np.rint}
EXTREMES = {"maximum": max, "at_least": max, "minimum": min, "at_most": min}
ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
}


class Intervals:
    """Interval arithmetic over a graph, done only for the nodes that are asked about."""

    def __init__(self) -> None:
        self._known: dict[Node, Bounds] = {}

    def declare(self, node: Node, bounds: Bounds) -> None:
        self._known[node] = bounds

    def of(self, node: Node) -> Bounds:
        new, waiting = set(), [node]
        while waiting:
            if (each := waiting.pop()) not in self._known and each not in new:
                new.add(each)
                waiting += each.inputs
        for each in sorted(new, key=lambda each: each.serial):
            self._known[each] = self._derived(each)
        return self._known[node]

    def _derived(self, node: Node) -> Bounds:
        if isinstance(node, Fill):
            return around(np.array(node.value))
        if isinstance(node, Leaf):
            return LEAVES.get(node.dtype, ANY)
        if isinstance(node, Map):
            return _mapped(node, *(self._known[each] for each in node.inputs))
        if isinstance(node, View) or (isinstance(node, Reduce) and node.name == "maximum"):
            return self._known[node.source]
        if isinstance(node, Reduce | CumSum):
            count = node.source.size // node.size if isinstance(node, Reduce) else node.shape[-1]
            return _combined("multiply", self._known[node.source], Bounds(1, count))
        if isinstance(node, Place):
            parts = [self._known[piece.value] for piece in node.pieces]
            if node.tiled:
                return _either(*parts)
            # At worst they all meet in one entry, which without picks or overlaps each piece does only once.
            count = sum(p.value.size if p.picks or p.window.overlapping() else 1 for p in node.pieces)
            return _combined("multiply", _either(*parts), Bounds(0, count))
        return ANY


def around(values: np.ndarray) -> Bounds:
    return ANY if np.isnan(values).any() else Bounds(float(values.min()), float(values.max()))


def _mapped(node: Map, a: Bounds, b: Bounds = ANY, c: Bounds = ANY) -> Bounds:
    name = node.name
    if name in FLAGS:
        return FLAG
    if name == "where":
        return _either(_tested(node, b), c)
    if name in ROUNDINGS:
        return Bounds(float(ROUNDINGS[name](a.low)), float(ROUNDINGS[name](a.high)), a.may_be_nan)
    if name in EXTREMES:
        return Bounds(EXTREMES[name](a.low, b.low), EXTREMES[name](a.high, b.high), a.may_be_nan or b.may_be_nan)
    if name == "abs":
        return Bounds(max(a.low, -a.high, 0), max(-a.low, a.high), a.may_be_nan)
    if name == "relu":
        return Bounds(max(a.low, 0), max(a.high, 0), a.may_be_nan)
    if name in ("remainder", "fmod") and a.reach < math.inf and b.low > 0 and not b.may_be_nan:
        return Bounds(-b.high if name == "fmod" and a.low < 0 else 0, b.high)
    return _combined(name, a, b) if name in ARITHMETIC else ANY


def _tested(choice: Map, then: Bounds) -> Bounds:
    """`where(abs(x) < limit, x, ...)`, as in `nan_to_num`, passes on neither a NaN nor an infinity."""
    test, chosen, _ = choice.inputs
    size = test.inputs[0] if isinstance(test, Map) and test.name == "less" else None
    if isinstance(size, Map) and size.name == "abs" and size.inputs[0] is chosen:
        return Bounds(max(then.low, -FLOAT_MAX), min(then.high, FLOAT_MAX))
    return then


def _combined(name: str, a: Bounds, b: Bounds) -> Bounds:
    if math.inf in (a.reach, b.reach) or ("divide" in name and b.low <= 0 <= b.high):
        return ANY
    corners = [ARITHMETIC[name](x, y) for x in a[:2] for y in b[:2]]
    with np.errstate(over="ignore"):
        return around(np.array(corners, np.float32))


def _either(*options: Bounds) -> Bounds:
    lows, highs, nans = zip(*options, strict=True)
    return Bounds(min(lows), max(highs), any(nans))


def keeps_rows_apart(results: Sequence[Node], inputs: Collection[Node], rows: int) -> bool:
    """The first axis of `inputs` and of `results` has `rows` entries."""
    strides: dict[Node, int] = {}  # How far apart a node's rows are, in row-major order.
    for node in walk(results):
        if isinstance(node, Leaf):
            found = {node.size // rows} if node in inputs else set()
        elif isinstance(node, Place):
            pieces = [piece for piece in node.pieces if {piece.value, *(at for at, *_ in piece.picks)} & strides.keys()]
            found = {_placed(node, piece.window, strides.get(piece.value), rows) for piece in pieces}
        else:
            aligned = [pick.at for pick in node.picks] if isinstance(node, View) else node.inputs
            found = {strides[each] for each in aligned if each in strides}
        if isinstance(node, View) and node.source in strides:
            found.add(_viewed(node.window, node.picks, node.source.size, strides[node.source], rows))
        if isinstance(node, Reduce | CumSum):
            depth = node.source.size // node.size if isinstance(node, Reduce) else node.shape[-1]
            found = {0 if stride % depth else stride * node.size // node.source.size for stride in found}
        if len(found) > 1 or 0 in found:
            return False
        if found:
            strides[node] = found.pop()
    return all(strides[node] == node.size // rows for node in results if node in strides)


def _viewed(window: Window, picks: Sequence[Pick], size: int, stride: int, rows: int) -> int:
    """The rows' stride in a view, or 0 if it does not show each row once, in order."""
    if not picks and window == Window.whole(window.shape) and window.size == size:
        return stride
    walked = Window.of(window.axes + [(pick.limit, pick.stride) for pick in picks], window.offset)
    try:
        row = follow(walked, Window.of([(size // (rows * stride), 0), (rows, 1), (stride, 0)]))
    except TangledError:
        return 0
    moving = [axis for axis, step in enumerate(row.strides) if step]
    is_one_axis = len(moving) == 1 and moving[0] < len(window.shape) and row.axes[moving[0]] == (rows, 1)
    return Window.whole(window.shape).strides[moving[0]] if is_one_axis and not row.offset else 0


def _placed(node: Place, window: Window, stride: int | None, rows: int) -> int:
    axes = Window.whole(window.shape).axes
    if (axis := (rows, stride or window.size // rows)) not in axes:
        return 0
    placed = window.strides[axes.index(axis)]
    return placed if placed and node.size % (rows * placed) == 0 and window.offset // placed % rows == 0 else 0
