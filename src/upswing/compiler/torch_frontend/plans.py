"""From a recorded graph to its plan, which is lowered once and then kept in memory and in the cache on disk.

A plan is found by the whole graph, and not by the code that was recorded. So it is as safe to keep for a user's own
modules as for stock ones: whatever they read, a change in what they compute is a change in the graph.
"""

import pickle
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple

from upswing.compiler import cache
from upswing.compiler.codegen.linking import Plan
from upswing.compiler.codegen.lowering import lower
from upswing.compiler.graph.gradients import gradients
from upswing.compiler.graph.nodes import Fill, Leaf, Node, Place, Segment, signature, walk
from upswing.compiler.graph.precision import round_products
from upswing.compiler.graph.windows import TangledError, Window
from upswing.compiler.kernels import processor
from upswing.compiler.torch_frontend.rules import UnsupportedError

MOST_PLANS = 64
MOST_NODES = 20_000  # Lowering more would take minutes.

_STAMP = (
    cache.source_digest("graph/*.py", "codegen/*.py", "kernels/processor.py", "torch_frontend/plans.py"),
    *(processor.NAME, processor.FEATURES, processor.WIDTH, processor.REGISTERS, processor.BF16_DOT),
)
_plans: dict[str, Plan] = {}  # Agents, and recordings that differ only in their numbers, share these.


class Work(NamedTuple):
    """Each block `writes` arrays, and adds to the numbers in `sums`, and to the gradient of `sum(loss * weight)`."""

    writes: Mapping[Hashable, Node]
    sums: Mapping[Hashable, Node] = {}
    loss: Node | None = None
    weight: Node | None = None


def planned(work: Work, bf16: bool) -> Plan:
    roots = [*work.writes.values(), *work.sums.values(), *filter(None, (work.loss, work.weight))]
    if bf16:
        named = [*work.writes.items(), *((node.name, node) for node in walk(roots) if isinstance(node, Leaf))]
        round_products(roots, {node for name, node in named if isinstance(name, tuple) and name[0] == "state"})
    if len(graph := signature(roots)) > MOST_NODES:
        raise UnsupportedError(f"a graph of over {MOST_NODES:,} nodes, as a long loop in Python makes")
    name = f"plan_{cache.digest(_STAMP, [*work.writes], [*work.sums], graph)}"
    if (plan := _plans.pop(name, None)) is None:
        if (saved := cache.read(name)) is not None:
            plan = pickle.loads(saved)
        else:
            plan = _lowered(work)
            with suppress(RecursionError):  # A formula may be nested too deeply to be written.
                cache.keep(name, pickle.dumps(plan))
    _plans[name] = plan
    if len(_plans) > MOST_PLANS:
        del _plans[next(iter(_plans))]
    return plan


def _lowered(work: Work) -> Plan:
    sums: dict[Hashable, Place] = {name: Place((), [Segment(node, Window((), ()))]) for name, node in work.sums.items()}
    if work.loss:
        found = gradients(work.loss, work.weight or Fill(1, work.loss.shape))
        sums |= {("gradient", leaf.name[1]): gradient for leaf, gradient in found.items()}
    try:
        return lower(work.writes, sums)
    except (TangledError, RecursionError) as error:
        raise UnsupportedError("views that it cannot lay out in memory") from error
