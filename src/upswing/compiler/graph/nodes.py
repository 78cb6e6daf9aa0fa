"""The eight kinds of node, in which every operation is written. All numbers are float32, flags and indexes too.

A matrix product is a `Reduce` of a `Map` of two `View`s, and a convolution differs only in its views.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from upswing.compiler.graph.windows import Shape, TangledError, Window, follow

FLAGS = frozenset({"less", "less_equal", "equal", "unequal", "and", "or"})
FLAT = FLAGS | {"floor", "trunc", "round", "floor_divide"}  # No gradient.
Kind = TypeVar("Kind", bound="Node")
_serials = itertools.count()


class Node:
    """An array. It `learns` if a gradient passes through it, and is `steady` if it changes only as weights do.

    `form` is all that describes it besides its kind, shape and inputs.
    """

    def __init__(self, shape: Shape, inputs: Sequence["Node"], form: Hashable = None) -> None:
        self.shape, self.size, self.inputs, self.form = shape, math.prod(shape), tuple(inputs), form
        self.learns: bool = any(each.learns for each in inputs)
        self.steady: bool = all(each.steady for each in inputs)
        self.serial = next(_serials)
        self.derived: dict[Any, Any] = {}

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("divide", other, self)

    def __neg__(self) -> "Node":
        return self * -1

    def __lt__(self, other: "Operand") -> "Node":
        return apply("less", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("less", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float


class Leaf(Node):
    """A contiguous array that is given by name when the program is linked."""

    def __init__(
        self, name: Hashable, shape: Shape, dtype: str = "f4", *, learns: bool = False, steady: bool = False
    ) -> None:
        super().__init__(shape, (), (name, dtype, learns, steady))
        self.name: Any = name
        self.dtype, self.learns, self.steady = dtype, learns, steady


class Fill(Node):
    """One number everywhere."""

    def __init__(self, value: float, shape: Shape = ()) -> None:
        super().__init__(shape, (), float(value).hex())
        self.value = float(value)


class Map(Node):
    """An operation of `codegen.arithmetic`, entry by entry, on inputs of one shape."""

    def __init__(self, name: str, *operands: Node) -> None:
        super().__init__(operands[0].shape, operands, name)
        self.name, self.learns = name, self.learns and name not in FLAT


class Pick(NamedTuple):
    """Moves each point of a window on by `stride` times its own entry of `index`, which is below `limit`."""

    at: Node
    stride: int
    limit: int


class View(Node):
    """A window on `source`: a slice, a transpose, a broadcast or, with `picks`, a gather."""

    def __init__(self, source: Node, window: Window, picks: tuple[Pick, ...], detached: bool) -> None:
        form = window, tuple([pick[1:] for pick in picks]), detached
        super().__init__(window.shape, (source, *(pick.at for pick in picks)), form)
        self.source, self.window, self.picks, self.detached = source, window, picks, detached
        self.learns = source.learns and not detached


class Segment(NamedTuple):
    value: Node
    window: Window
    picks: tuple[Pick, ...] = ()


class Place(Node):
    """Zeros, with each piece added through its window: a concatenation, padding, a scatter, or a view's gradient.

    If it is `tiled`, the pieces meet each entry exactly once.
    """

    def __init__(self, shape: Shape, pieces: Sequence[Segment], *, tiled: bool = False) -> None:
        inputs = [node for piece in pieces for node in (piece.value, *(pick.at for pick in piece.picks))]
        form = tuple([(piece.window, tuple([pick[1:] for pick in piece.picks])) for piece in pieces])
        super().__init__(shape, inputs, (form, tiled))
        self.pieces, self.tiled = tuple(pieces), tiled


class Reduce(Node):
    """Folds the last `count` axes with `add` or `maximum`."""

    def __init__(self, name: str, source: Node, count: int) -> None:
        super().__init__(source.shape[:-count], (source,), (name, count))
        self.name, self.source, self.count = name, source, count


class CumSum(Node):
    """The running sum along the last axis."""

    def __init__(self, source: Node) -> None:
        super().__init__(source.shape, (source,))
        self.source = source


class Delay(Node):
    """`source [T, ...]` one step later, after `first`; or one step earlier, if it runs `backward`.

    The source is set afterwards and may depend on this node. Such a cycle is a recurrence.
    """

    source: Node

    def __init__(self, first: Node, steps: int, *, learns: bool, backward: bool = False) -> None:
        super().__init__((steps, *first.shape), (first,), backward)
        self.first, self.backward, self.learns, self.steady = first, backward, learns, False


def needs(node: Node) -> tuple[Node, ...]:
    return (node.first, node.source) if isinstance(node, Delay) else node.inputs


def walk(roots: Iterable[Node]) -> list[Node]:
    """All that `roots` depend on, oldest first. Only a delay comes before something that it needs."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += needs(node)
    return sorted(seen, key=lambda node: node.serial)


def signature(roots: Sequence[Node]) -> tuple[Any, ...]:
    """Equal for two graphs that compute the same from the same leaves."""
    places = {node: place for place, node in enumerate(walk(roots))}
    rows: list[Any] = [
        (type(node), node.shape, node.form, node.learns, *[places[each] for each in needs(node)]) for node in places
    ]
    return *rows, *[places[root] for root in roots]


def once(kind: type[Kind], *arguments: Any) -> Kind:
    """The one node with these arguments, so that nothing is computed twice."""
    key = kind, *[(each.form,) if isinstance(each, Fill) else each for each in arguments]
    nodes = [each for each in arguments if isinstance(each, Node)]
    known = next((each for each in nodes if not isinstance(each, Fill)), nodes[0]).derived
    if key not in known:
        known[key] = kind(*arguments)
    return known[key]


def is_filled(node: Operand, value: float) -> bool:
    return node.value == value if isinstance(node, Fill) else not isinstance(node, Node) and node == value


def apply(name: str, *operands: Operand) -> Node:
    """With broadcasting."""
    shapes = [each.shape[::-1] for each in operands if isinstance(each, Node)]
    shape = tuple([min(sizes) and max(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1)])[::-1]
    nodes = [broadcast(each, shape) for each in operands]
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(name)
    if neutral is not None and is_filled(nodes[1], neutral):
        return nodes[0]
    if name in ("add", "multiply") and neutral is not None and is_filled(nodes[0], neutral):
        return nodes[1]
    if name == "where" and isinstance(nodes[0], Fill):
        return nodes[1 if nodes[0].value else 2]
    return once(Map, name, *nodes)


def view(source: Node, window: Window, picks: Sequence[Pick] = (), *, detached: bool = False) -> Node:
    detached = detached and source.learns
    if isinstance(source, Fill) or not window.size:
        return Fill(source.value if isinstance(source, Fill) else 0, window.shape)
    if isinstance(source, View) and not source.picks and not picks:
        with suppress(TangledError):
            return view(source.source, follow(window, source.window), detached=detached or source.detached)
    if not picks and not detached and window == Window.whole(source.shape):
        return source
    return once(View, source, window, tuple(picks), detached)


def broadcast(x: Operand, shape: Shape) -> Node:
    if not isinstance(x, Node):
        return Fill(x, shape)
    if x.shape == shape:
        return x
    strides = (0,) * (len(shape) - len(x.shape)) + Window.whole(x.shape).strides
    return view(x, Window.of(zip(shape, strides, strict=True)))
