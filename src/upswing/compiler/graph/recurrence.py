"""Loops over time, which are recorded for one step and kept as cycles in the graph.

Every node of the step gets an axis of time, and the state becomes a `Delay` of its own next value. Only the nodes on
a cycle must then wait for the loop. All else, such as the weights' gradients, is done for all steps at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from upswing.compiler.graph.nodes import (
    CumSum,
    Delay,
    Map,
    Node,
    Pick,
    Place,
    Reduce,
    Segment,
    View,
    apply,
    broadcast,
    needs,
    once,
    view,
    walk,
)
from upswing.compiler.graph.windows import Window

Loop = tuple[Node, ...]


def over_time(results: Sequence[Node], sequences: Mapping[Node, Node], steps: int) -> list[Node]:
    """`results` at every step, `[steps, ...]`, when each key of `sequences` takes the rows of its value in turn."""
    timed = dict(sequences)

    def lifted(node: Node) -> Node:
        return timed.get(node) or broadcast(node, (steps, *node.shape))

    def widened(window: Window, picks: Sequence[Pick], stride: int) -> tuple[Window, tuple[Pick, ...]]:
        picks = [pick._replace(at=lifted(pick.at)) for pick in picks]
        return Window.of([(steps, stride), *window.axes], window.offset), tuple(picks)

    for node in walk(results):
        if not any(each in timed for each in node.inputs):
            continue
        if isinstance(node, Map):
            timed[node] = apply(node.name, *map(lifted, node.inputs))
        elif isinstance(node, View):
            window = widened(node.window, node.picks, node.source.size if node.source in timed else 0)
            timed[node] = view(timed.get(node.source, node.source), *window, detached=node.detached)
        elif isinstance(node, Place):
            pieces = [
                Segment(lifted(value), *widened(window, picks, node.size)) for value, window, picks in node.pieces
            ]
            timed[node] = Place((steps, *node.shape), pieces, tiled=node.tiled)
        elif isinstance(node, Reduce):
            timed[node] = once(Reduce, node.name, timed[node.source], node.count)
        elif isinstance(node, CumSum):
            timed[node] = once(CumSum, timed[node.source])
    return [lifted(result) for result in results]


def loops(nodes: Sequence[Node]) -> dict[Node, Loop]:
    """The loop of each node that lies on a cycle."""
    users, found = defaultdict(list), dict[Node, Loop]()
    for node in nodes:
        for each in needs(node):
            users[each].append(node)
    for delay in nodes:
        if isinstance(delay, Delay) and delay not in found:
            members = _reached(delay, needs) & _reached(delay, users.__getitem__)
            found |= dict.fromkeys(members, tuple([node for node in nodes if node in members]))
    return found


def _reached(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    seen, waiting = set(), list(neighbours(start))
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += neighbours(node)
    return seen
