"""What is known of a node's values before it runs. It shows where float32 holds whole numbers exactly."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from upswing.compiler.graph.nodes import FLAGS, Fill, Leaf, Map, Node, Place, Reduce, Running, View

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
        if isinstance(node, Reduce | Running):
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
