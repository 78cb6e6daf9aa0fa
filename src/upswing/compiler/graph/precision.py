"""Which products are taken in bf16: those of hidden layers that are wide enough to gain by it.

The choice rests on the layer alone, and not on the batch, the processor or what else is computed. So acting and
learning round the same numbers. A layer's two backward products follow from the rule for its gradient.
"""

from collections.abc import Collection, Iterable, Sequence

from upswing.compiler.graph.arrays import unbroadcast
from upswing.compiler.graph.nodes import FLAGS, FLAT, Delay, Leaf, Map, Node, Place, Reduce, View, needs, walk

LEAST_INPUTS, LEAST_OUTPUTS = 32, 16  # In a thinner layer, rounding the operands costs what the product saves.
FEW_BITS = "b1", "u1"  # bf16 holds every flag and every byte.


def round_products(results: Sequence[Node], memory: Collection[Node]) -> None:
    """Make those products `bf16_multiply`, in place. `memory` is the state that the graph reads, and what it leaves.

    Two kinds of layer stay as they are. One reads raw inputs, where 1,000 and 1,001 may mean different things. The
    other is followed by no further layer, and so gives values or actions.
    """
    layers: dict[Node, tuple[Map, Node]] = {}
    matrices, raw = set[Node](), set[Node]()
    for node in walk(results):
        if node.steady:
            if len(node.shape) > 1 if isinstance(node, Leaf) else not matrices.isdisjoint(node.inputs):
                matrices.add(node)
        elif isinstance(node, Leaf):
            if node.dtype not in FEW_BITS and node not in memory:
                raw.add(node)
        elif layer := _layer(node, matrices):
            layers[node] = layer
        elif not isinstance(node, Delay) and not raw.isdisjoint(_sources(node, FLAGS)):
            raw.add(node)

    hidden = _leading_to([*memory, *(x for _, x in layers.values())])
    for node, (terms, x) in layers.items():
        inputs, outputs = terms.size // node.size, terms.size // unbroadcast(x).size
        if node in hidden and x not in raw and inputs >= LEAST_INPUTS and inputs % 2 == 0 and outputs >= LEAST_OUTPUTS:
            terms.name = terms.form = "bf16_multiply"


def _layer(node: Node, matrices: Collection[Node]) -> tuple[Map, Node] | None:
    """If it is a product with a matrix of weights, the terms of its sum and its other operand."""
    if not (isinstance(node, Reduce) and node.name == "add" and isinstance(terms := node.source, Map)):
        return None
    others = [each for each in terms.inputs if each not in matrices]
    return (terms, others[0]) if terms.name in ("multiply", "bf16_multiply") and len(others) == 1 else None


def _sources(node: Node, opaque: Collection[str]) -> Sequence[Node]:
    """Those whose digits pass into it. An index's do not, nor do they through an `opaque` operation."""
    if isinstance(node, View):
        return [node.source]
    if isinstance(node, Place):
        return [piece.value for piece in node.pieces]
    return [] if isinstance(node, Map) and node.name in opaque else needs(node)


def _leading_to(ends: Iterable[Node]) -> set[Node]:
    seen, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += _sources(node, FLAT)
    return seen
