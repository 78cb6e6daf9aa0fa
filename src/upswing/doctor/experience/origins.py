"""The line that is nearest to where advantages or targets are made."""

from itertools import islice

from upswing.base.sites import Site
from upswing.doctor.operations import CONVERSIONS, LAYERS
from upswing.doctor.provenance import Node, ancestors


def where_made(node: Node | None, fallback: Site) -> Site:
    """The line of a running sum, or else where the numbers came into PyTorch, or else of the nearest sum."""

    def is_open(step: Node) -> bool:
        return step.op not in LAYERS and step.op not in CONVERSIONS and step.role is None

    nearby = list(islice(ancestors([node] if node else [], is_open), 600))
    sums = [step for step in nearby if step.op == "add" and len(step.parents) > 0]
    for step in sums:
        earlier = islice(ancestors(step.parents, is_open), 12)
        if (
            any(other.op == "add" and other.site == step.site for other in earlier)
            and sum(s.site == step.site for s in sums) > 3
        ):
            return step.site
    discounted = (step for step in sums if any(other.op == "mul" for other in step.parents))
    arrivals = (step for step in nearby if step.op in CONVERSIONS or step.op == "adopted")
    return next((step.site for found in (discounted, arrivals, sums) for step in found), fallback)
