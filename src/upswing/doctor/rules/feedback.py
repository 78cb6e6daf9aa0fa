"""Finds a state that grows because it is fed back, before the huge gradients that it brings blur the picture."""

from collections import deque
from dataclasses import dataclass

from upswing.doctor.operations import COPIES
from upswing.doctor.provenance import Node, Weight
from upswing.doctor.sites import Site

LONGEST_SEARCH = 512


@dataclass(frozen=True)
class Feedback:
    site: Site  # where the state is made
    key: tuple[Site, str]  # the operation whose sizes are on record


def loop_through(node: Node) -> Feedback | None:
    """The shortest way by which the node comes from an earlier use of the same layer."""
    children: dict[Node, Node] = {}
    queue = deque([node])
    while queue and len(children) < LONGEST_SEARCH:
        step = queue.popleft()
        for parent in step.parents:
            if parent in children or isinstance(parent, Weight):
                continue
            children[parent] = step
            queue.append(parent)
            if (parent.site, parent.op, parent.shape) == (node.site, node.op, node.shape):
                loop = [parent]
                while loop[-1] is not node:
                    loop.append(children[loop[-1]])
                # Layers in a row on one line look alike too, but each has weights of its own.
                if _weights(parent) == _weights(node):
                    last = max((each.site for each in loop if each.op not in COPIES), key=lambda site: site.line)
                    return Feedback(last, (node.site, node.op))
    return None


def _weights(node: Node) -> list[Node]:
    return [parent for parent in node.parents if isinstance(parent, Weight)]
