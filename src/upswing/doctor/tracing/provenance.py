"""Where each tensor came from.

Autograd's graph ends wherever gradient does. This one goes on through `detach`, `no_grad` and NumPy, keeps the
user's line for each step, and holds no tensor.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any
from weakref import ref

from torch import Tensor, nn

from upswing.base.sites import Site
from upswing.doctor.tracing.operations import CONVERSIONS, COPIES, DIFFERENCES, JOINS, LAYERS, SUMS


class Role(Enum):
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    CHOSEN = "the probability of one action"
    SCORE = "the log-probability of one action, or what was made of it"


class Node:
    """One value, and the operation that made it."""

    # Facts that few nodes have are class defaults, which cost the others nothing.
    role: Role | None = None
    is_source = False  # the first node of its line to be a score
    detached_at: Site | None = None  # where gradient was lost, if this operation lost it
    weight: "Weight | None" = None  # the weight that this is a view of
    number: float | None = None  # a Python number among the operands
    odd_axis: int | None = None  # the axis of a softmax, if it is not the last
    non_finite: Any = None  # set by the non-finite rule on values that hold an inf or a NaN
    is_column = False  # the last output of a wider layer
    entry: Any = None  # its place on the tape
    raw_keys: Any = ()  # of the observations that this is a rescaling of
    input_rows: Any = None  # the latest inputs of a network that this depends on
    noise: "Node | None" = None  # the latest dropout or batch norm that this depends on

    def __init__(self, op: str, site: Site, parents: tuple["Node", ...], time: int) -> None:
        self.op, self.site, self.parents, self.time = op, site, parents, time
        self.shape: tuple[int, ...] = ()
        self.tracked = False  # the tensor requires grad
        self.live = False  # gradient flows from here to a weight
        self.derived = False  # the value depends on a weight, with or without gradient


@dataclass(eq=False)
class OptimizerRecord:
    """An optimizer's class, the line that built it, and how often it has stepped."""

    name: str
    site: Site | None
    steps: int = 0


class Weight(Node):
    """A parameter, or any other leaf that collects gradient, and its history."""

    def __init__(self, tensor: Tensor, site: Site) -> None:
        super().__init__("weight", site, (), 0)
        self.tensor = ref(tensor)
        self.shape = () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        self.is_parameter = isinstance(tensor, nn.Parameter)
        self.tracked = self.live = self.derived = tensor.requires_grad
        self.name = f"a parameter of shape {list(self.shape)}"
        self.used = False  # in a forward pass
        self.optimizers: list[OptimizerRecord] = []
        self.managed = False  # the script itself copies values into it or updates it
        self.backwards = 0  # passes that reached it
        self.backward_site: Site | None = None
        self.first_backward = -1
        self.fresh = False  # a pass has reached it since its last step
        self.cleared: Site | None = None  # where that gradient was then thrown away
        self.is_applied = False  # `.grad` still holds what a step has already applied
        self.steps = self.stale_steps = self.idle_steps = 0
        self.stepped_at = -1

    def receive_gradient(self, site: Site, time: int) -> None:
        if not self.backwards:
            self.first_backward = time
        self.backwards += 1
        self.backward_site, self.fresh, self.cleared = site, True, None

    def step(self, time: int) -> None:
        self.steps += 1
        if self.is_applied and self.fresh:
            self.stale_steps += 1
        self.is_applied, self.fresh, self.stepped_at = True, False, time

    @property
    def lacks_gradient(self) -> bool:
        """Its optimizer has stepped, but never with a gradient for it."""
        return self.idle_steps > 0 and not (self.backwards or self.steps or self.managed)


def describe(weights: Iterable[Weight]) -> str:
    listed = list(dict.fromkeys(weight.name for weight in weights))
    more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
    return ", ".join(listed[:3]) + more


def ancestors(roots: Iterable[Node], through: Callable[[Node], object] = bool) -> Iterator[Node]:
    """The roots and what they came from, nearest first, going past only the nodes that `through` accepts."""
    seen = dict.fromkeys(roots)
    queue = deque(seen)
    while queue:
        node = queue.popleft()
        yield node
        if through(node):
            for parent in node.parents:
                if parent not in seen:
                    seen[parent] = None
                    queue.append(parent)


def graph(root: Node, through: Callable[[Node], object] = bool) -> list[Node]:
    """The ancestors that gradient reaches."""
    return [node for node in ancestors([root], lambda node: node.live and through(node)) if node.live]


def weights_behind(node: Node) -> list[Weight]:
    return [found for found in ancestors([node], lambda node: node.derived) if isinstance(found, Weight)]


def lineage(node: Node, through: frozenset[str] = COPIES) -> list[Node]:
    """`node` and its first parents, up to the first whose operation is not in `through`."""
    line = [node]
    while node.op in through and node.parents:
        node = node.parents[0]
        line.append(node)
    return line


LINEAR = COPIES | JOINS | SUMS | DIFFERENCES | {"add", "neg", "div"}


def terms(loss: Node) -> Iterator[tuple[Node, int]]:
    """What `loss` adds up, each with its sign, down to where gradient ends or the sum does."""
    seen, stack = set(), [(loss, 1)]
    while stack:
        node, sign = entry = stack.pop()
        if entry in seen:
            continue
        seen.add(entry)
        yield entry
        scaled = node.op == "mul" and len(node.parents) == 1
        if node.is_source or not node.live or not (scaled or node.op in LINEAR):
            continue
        if node.op in ("neg", "rsub") or (node.op in ("mul", "div") and (node.number or 0) < 0):
            sign = -sign
        for place, parent in reversed(list(enumerate(node.parents[: 1 if node.op == "div" else None]))):
            stack.append((parent, -sign if place and node.op in DIFFERENCES else sign))


@dataclass(slots=True)
class Call:
    """One operation of the watched program. `inputs` has a node for each tensor among the arguments, in order."""

    op: str
    in_place: bool
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    inputs: tuple[Node, ...] = ()
    results: int = 0  # how many of its results are on the tape so far

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def tensors(self) -> list[Tensor]:
        return [value.detach() for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)]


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
