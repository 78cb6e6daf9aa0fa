"""Which nodes get an array of their own. Each of the others is computed inside the loops of whatever uses it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from upswing.compiler.graph.nodes import Delay, Fill, Leaf, Map, Node, Place, Reduce, View
from upswing.compiler.graph.recurrence import Loop

STEADY = "steady"
Phase = Loop | str | None  # When a node is computed: in a loop over time, when the weights change, or once a block.


def phase_of(node: Node, loops: Mapping[Node, Loop]) -> Phase:
    return STEADY if node.steady else loops.get(node)


def stored(nodes: Sequence[Node], results: Iterable[Node], loops: Mapping[Node, Loop]) -> dict[Node, bool]:
    """The nodes to store, and whether any is read at another phase than its own.

    A node is stored if it would otherwise be computed more than once over, or at another phase.
    """
    # For each node, how many of its values are asked for by each nest along each path of views.
    asked: dict[Node, dict[tuple[Any, ...], int]] = defaultdict(dict)
    phases: dict[Any, Phase] = {}
    looked_up: set[Node] = set()
    for number, node in enumerate(results):
        asked[node][(number,)], phases[number] = node.size, None
    for node in nodes:
        phases[node] = phase_of(node, loops)
        if isinstance(node, Delay):
            asked[node.source][(node,)], asked[node.first][(-1, node)], phases[-1] = node.size, node.first.size, None
        elif isinstance(node, View) and node.picks:
            looked_up.update(map(_viewed, node.inputs))
        elif isinstance(node, Place):
            looked_up.update(_viewed(pick.at) for piece in node.pieces for pick in piece.picks)

    found = {}
    for node in reversed(nodes):
        uses = asked[node]
        if isinstance(node, Leaf | Fill):
            continue
        escapes = any(phases[path[0]] is not phases[node] for path in uses)
        if (
            isinstance(node, Map)
            and phases[node] is None
            and not any(isinstance(_viewed(each), Reduce) for each in node.inputs)
        ):
            escapes = False  # A loop that asks for each value once may as well compute it, unless a product can.
        if isinstance(node, Map | Reduce | View):
            is_kept = _viewed(node) is node and (escapes or node in looked_up or sum(uses.values()) > node.size)
        else:
            is_kept = True
        if is_kept:
            found[node], uses = escapes, {(node,): node.size}
        if isinstance(node, Delay):
            continue  # Its uses of its inputs were counted above.
        for number, each in enumerate(node.inputs):
            if isinstance(node, Place):
                asked[each][node, number] = each.size
            elif isinstance(node, Map):
                asked[each] |= uses
            else:
                depth = each.size // node.size if isinstance(node, Reduce) else 1
                asked[each] |= {(*path, node): count * depth for path, count in uses.items()}
    return found


def _viewed(node: Node) -> Node:
    while isinstance(node, View) and not node.picks:
        node = node.source
    return node
