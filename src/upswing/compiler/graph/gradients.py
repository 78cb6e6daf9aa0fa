"""Reverse-mode differentiation: one rule for each operation, and one walk over the graph."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from upswing.compiler.graph.arrays import (
    among_largest,
    equal,
    place,
    reshape,
    running,
    select,
    total,
    unsqueeze,
    where,
)
from upswing.compiler.graph.nodes import (
    CumSum,
    Delay,
    Fill,
    Leaf,
    Map,
    Node,
    Place,
    Reduce,
    Segment,
    View,
    apply,
    broadcast,
    is_filled,
    view,
    walk,
)
from upswing.compiler.graph.windows import Window

# From the gradient `g` of the result `y`, and the operands, to the gradient of each operand.
DERIVATIVES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (None if is_filled(b, 0) else g * b, None if is_filled(a, 0) else g * a),
    "bf16_multiply": lambda g, y, a, b: (apply("bf16_multiply", g, b), apply("bf16_multiply", g, a)),
    "divide": lambda g, y, a, b: (g / b, -(g / b * y)),
    "fmod": lambda g, y, a, b: (g, -(g * apply("trunc", a / b))),
    "remainder": lambda g, y, a, b: (g, -(g * apply("floor_divide", a, b))),
    "power": lambda g, y, a, b: (
        where(b, g * b * apply("power", a, b - 1), 0),
        where(a, g * y * apply("log", a), 0),
    ),
    "maximum": lambda g, y, a, b: (_if_larger(g, a, b), _if_larger(g, b, a)),
    "minimum": lambda g, y, a, b: (_if_larger(g, b, a), _if_larger(g, a, b)),
    "at_least": lambda g, y, x, low: (where(apply("less_equal", low, x), g, 0), where(x < low, g, 0)),
    "at_most": lambda g, y, x, high: (where(apply("less_equal", x, high), g, 0), where(x > high, g, 0)),
    "lerp": lambda g, y, a, b, weight: (g * (1 - weight), g * weight, g * (b - a)),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    "relu": lambda g, y, x: (where(apply("less_equal", y, 0), 0, g),),
    "abs": lambda g, y, x: (g * ((x > 0) - (x < 0)),),
    "sqrt": lambda g, y, x: (g / (y + y),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log10": lambda g, y, x: (g / (x * math.log(10)),),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "erf": lambda g, y, x: (g * apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-(g * apply("sin", x)),),
}


def gradients(result: Node, seed: Node) -> dict[Leaf, Place]:
    """The gradient of `sum(result * seed)` in each leaf that learns."""
    nodes, parts = [node for node in walk([result]) if node.learns], defaultdict(list)
    parts[result].append(_whole(seed))
    # What the next step sends back is named now, and defined when the walk has come round to the delay.
    returning = {node: _reversed(node) for node in nodes if isinstance(node, Delay)}
    for delay, back in returning.items():
        parts[delay.source].append(_whole(back))

    found = {}
    for node in reversed(nodes):
        pieces = parts.pop(node, [])
        if isinstance(node, Delay):
            returning[node].source = gradient = place(node.shape, pieces)
            parts[node.first].append(_whole(select(gradient, 0)))
        elif isinstance(node, Leaf) and pieces:
            found[node] = Place(node.shape, pieces)
        elif isinstance(node, View):
            # One by one, so that each use of a weight stays a plain product.
            apart = [piece for piece in pieces if not piece.picks and piece.window.covers(node.size)]
            groups = [[piece] for piece in apart] + [[piece for piece in pieces if piece not in apart]]
            parts[node.source] += [_unview(node, place(node.shape, group)) for group in groups if group]
        elif pieces:
            for source, part in _input_gradients(node, place(node.shape, pieces)):
                if source.learns and part is not None:
                    parts[source].append(_whole(part))
    return found


def _input_gradients(node: Node, g: Node) -> Iterator[tuple[Node, Node | None]]:
    if isinstance(node, Map):
        yield from zip(node.inputs, DERIVATIVES[node.name](g, node, *node.inputs), strict=True)
    elif isinstance(node, Place):
        yield from ((piece.value, view(g, piece.window, piece.picks)) for piece in node.pieces)
    elif isinstance(node, CumSum):
        yield node.source, unsqueeze(total(g, -1), -1) - running(g, -1) + g
    elif isinstance(node, Reduce):
        kept = node.shape + (1,) * node.count
        g = reshape(g, kept)
        if node.name == "maximum":
            is_peak = among_largest(node.source, reshape(node, kept))
            g = is_peak * (g / total(is_peak, range(-node.count, 0), True))
        yield node.source, broadcast(g, node.source.shape)


def _unview(node: View, g: Node) -> Segment:
    """What a view repeats, its gradient sums."""
    axes = node.window.axes
    if node.picks:
        return Segment(g, node.window, node.picks)
    repeated = [axis for axis, (_, stride) in enumerate(axes) if not stride]
    window = Window.of((axis for axis in axes if axis[1]), node.window.offset)
    return Segment(total(g, repeated) if repeated else g, window)


def _reversed(delay: Delay) -> Delay:
    return Delay(Fill(0, delay.first.shape), delay.shape[0], learns=False, backward=True)


def _whole(value: Node) -> Segment:
    return Segment(value, Window.whole(value.shape))


def _if_larger(g: Node, a: Node, b: Node) -> Node:
    """Equals share it, as in torch."""
    return where(a < b, 0, where(equal(a, b), g * 0.5, g))
