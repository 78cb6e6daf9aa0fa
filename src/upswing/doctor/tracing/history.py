"""The record of a watched run: a node for each tensor and a history for each weight, in bounded memory."""

import inspect
import math
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim import Optimizer

from upswing.base.sites import Site, frames, is_library
from upswing.doctor.tracing import roles
from upswing.doctor.tracing.operations import COPIES, VIEWS
from upswing.doctor.tracing.provenance import Node, OptimizerRecord, Role, Weight

REMEMBERED_OPERATIONS = 100_000
REMEMBERED_EXPORTS = 8192
REMEMBERED_WEIGHTS = 4096
LARGEST_CONTAINER = 64
# In operations, each of which costs some 15 microseconds. A rule that has more to see gets up to the second.
ENOUGH_WORK, MOST_WORK = 250_000, 600_000


class History:
    def __init__(self, on_adopt: Callable[[Node, Tensor], None]) -> None:
        self.time = 0  # goes up after each backward pass and each step
        self.acted_at = -1  # the time of an env's latest step
        self.work = 0  # what watching has cost so far, in operations
        self.is_away = False  # the doctor has stood back, and sees only the envs and the optimizers
        self.stood_back_at = 0  # the step after which it first did
        self.rewards_differ = False  # between the episodes of an env, or the steps of its only one
        self.falling_with_reward: list[Site] = []  # losses whose weights fall as the env's rewards rise
        self.has_descended = self.has_ascended = False  # in some optimizer's step
        self.gradient_negated = False  # the script changes a gradient's sign by hand
        self.no_grad_site: Site | None = None
        self.last_exports: dict[tuple[Site, Role | None], Node] = {}
        self.optimizers: WeakKeyDictionary[Optimizer, OptimizerRecord] = WeakKeyDictionary()
        self.on_new_weight: Callable[[], None] = lambda: None
        self._on_adopt = on_adopt
        # Keyed by id, since a tensor's own attributes would be pickled and copied along with it.
        self._nodes: dict[int, tuple[ref[Any], Node]] = {}
        self._prune_at = 1024
        self._recent: deque[ref[Node]] = deque()
        self._exports: OrderedDict[float, Node] = OrderedDict()
        self._weights: list[Weight] = []
        self._collected: deque[Weight] = deque(maxlen=REMEMBERED_WEIGHTS)

    @property
    def may_ascend(self) -> bool:
        """Whether the script may be climbing its loss, so that no sign in that can be called wrong."""
        return self.has_ascended or self.gradient_negated

    def find(self, thing: object) -> Node | None:
        entry = self._nodes.get(id(thing))
        return entry[1] if entry is not None and entry[0]() is thing else None

    def node(self, tensor: Tensor, site: Site) -> Node:
        """The tensor's node. One that was made out of sight is adopted here, at its first use."""
        entry = self._nodes.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return self._adopt(tensor, site, None)
        node = entry[1]
        if node.tracked == tensor.requires_grad:
            return node
        if isinstance(node, Weight):
            node.tracked = node.live = tensor.requires_grad
            node.derived = True
            return node
        return self._adopt(tensor, site, node)

    def weight(self, tensor: Tensor, site: Site) -> Weight:
        node = self.find(tensor)
        if not isinstance(node, Weight):
            node = Weight(tensor, site)
            self._weights.append(node)
            self.bind(tensor, node)
            self.on_new_weight()
        return node

    def weights(self) -> list[Weight]:
        """Every weight on record, including parameters of models that no longer exist."""
        return [*self._collected, *self._weights]

    def living_weights(self) -> list[tuple[Weight, Tensor]]:
        pairs = [(weight, weight.tensor()) for weight in self._weights]
        living = [(weight, tensor) for weight, tensor in pairs if tensor is not None]
        if len(living) < len(pairs):
            self._collected += (w for w, tensor in pairs if tensor is None and (w.is_parameter or w.backwards > 1))
            self._weights = [weight for weight, _ in living]
        return living

    def record(self, op: str, site: Site, parents: tuple[Node, ...], result: Any, args: tuple[Any, ...]) -> Node:
        """Note that `op` made `result`, a tensor or a distribution, out of `parents`."""
        node, fed = Node(op, site, parents, self.time), False
        self.work += 1
        for parent in parents:
            if parent.derived:
                node.derived = True
                fed = fed or parent.live
                rows = parent.input_rows
                if rows is not None and (node.input_rows is None or rows.rank > node.input_rows.rank):
                    node.input_rows = rows
            if parent.noise is not None and node.noise is None:
                node.noise = parent.noise
        if isinstance(result, Tensor):
            _require_values(result)
            node.shape = () if result.is_nested else result.shape
            node.tracked = result.requires_grad
            # A tensor can require grad and yet be a new leaf, from which gradient goes nowhere.
            node.live = fed and node.tracked and (op not in COPIES or not result.is_leaf)
        else:
            node.shape = result.batch_shape
            node.tracked = node.live = fed and torch.is_grad_enabled()
        if fed and not node.live:
            node.detached_at = self.no_grad_site or site
        if parents:
            if op in VIEWS:
                first = parents[0]
                weight = first if isinstance(first, Weight) else first.weight
                if weight is not None:
                    node.weight = weight
            if op in roles.OPERATIONS and node.derived:
                roles.assign(node, args)
        if node.tracked and not node.derived and result.is_leaf:
            return self.weight(result, site)
        self.bind(result, node)
        self._recent.append(ref(node))
        if len(self._recent) > REMEMBERED_OPERATIONS and (oldest := self._recent.popleft()()):
            oldest.parents = ()
        return node

    def bind(self, thing: object, node: Node) -> None:
        """Once a tensor is gone its node leaves the tape, or the two would hold each other until a full collection."""
        if (former := self._nodes.get(id(thing))) and former[0]() is None:
            former[1].entry = None
        self._nodes[id(thing)] = (ref(thing), node)
        if len(self._nodes) > self._prune_at:
            for key in [key for key, (held, _) in self._nodes.items() if held() is None]:
                self._nodes.pop(key)[1].entry = None
            self._prune_at = 2 * len(self._nodes) + 1024
            self.living_weights()

    def export(self, node: Node, tensor: Tensor, op: str, site: Site) -> None:
        """Note that values leave PyTorch. Should they come back unchanged, their digits give them away."""
        if not node.derived or not tensor.is_floating_point() or not tensor.numel():
            return
        exported = Node(op, site, (node,), self.time)
        exported.derived, exported.role, exported.shape = True, node.role, node.shape
        exported.detached_at = site if node.live else None
        self.last_exports[site, node.role] = exported
        for value in _ends(tensor):
            if math.isfinite(value) and value * 64 != round(value * 64):
                self._exports[value] = exported
        while len(self._exports) > REMEMBERED_EXPORTS:
            self._exports.popitem(last=False)

    def exported_number(self, number: float) -> Node | None:
        return self._exports.get(number)

    def exported_values(self, tensor: Tensor) -> tuple[Node, ...]:
        if not self._exports or not tensor.is_floating_point() or not tensor.numel():
            return ()
        found = [self._exports.get(value) for value in _ends(tensor)]
        return () if None in found else tuple({node: None for node in found if node is not None})

    def name_weights(self, weight: Weight, layer: nn.Module | None = None) -> None:
        """At a weight's first use, name it and the rest of its model."""
        weight.used = True
        if weight.is_parameter and (tensor := weight.tensor()) is not None:
            for name, parameter in _parameter_paths(tensor, layer):
                sibling = self.weight(parameter, weight.site)
                sibling.name, sibling.used = name, True

    def _adopt(self, tensor: Tensor, site: Site, former: Node | None) -> Node:
        _require_values(tensor)
        if isinstance(tensor, nn.Parameter):
            return self.weight(tensor, site)
        if tensor.grad_fn is not None:
            # A custom Function or compiled code made it: gradient flows, but we cannot see where to.
            node = Node("unseen", site, (), self.time)
            node.shape, node.tracked, node.live, node.derived = tensor.shape, True, True, True
            self.bind(tensor, node)
        else:
            parents = (former,) if former is not None else self.exported_values(tensor)
            node = self.record("adopted", site, parents, tensor, ())
        self._on_adopt(node, tensor)
        return node


def _require_values(tensor: Tensor) -> None:
    """Asking a fake tensor for a value does not fail, but changes the program that is being exported."""
    if type(tensor) is FakeTensor:
        raise TypeError("tensors that are being exported hold no values")


def _ends(tensor: Tensor) -> tuple[float, ...]:
    """The first and last values, which stay first and last when arrays are stacked or reshaped."""
    if tensor.numel() == 1:
        return (tensor.item(),)
    if tensor.numel() > 64:
        return tensor[(0,) * tensor.dim()].item(), tensor[(-1,) * tensor.dim()].item()
    first: Any = tensor.tolist()
    last = first
    for _ in range(tensor.dim()):
        first, last = first[0], last[-1]
    return first, last


def _parameter_paths(parameter: Tensor, layer: nn.Module | None = None) -> list[tuple[str, Tensor]]:
    """The path of each parameter in the largest model that holds this one."""
    holders = [(name, held) for name, held in _named_things(layer) if _holds(held, parameter)]
    if not holders:
        return []
    name, holder = max(holders, key=lambda pair: _size(pair[1]))
    if isinstance(holder, Tensor):
        return [(name, holder)]
    return [(f"{name}.{path}", each) for path, each in holder.named_parameters()]


def _named_things(layer: nn.Module | None) -> Iterator[tuple[str, Any]]:
    """Globals, then locals from the outside in, and last whatever is running, under its class's name."""
    stack = [*frames()][::-1]
    own = [frame for frame in stack if not is_library(frame.f_code.co_filename)]
    for scope in (*(frame.f_globals for frame in own[::-1]), *map(_locals, own)):
        for name, value in list(scope.items()):
            name = type(value).__name__ if name == "self" else name
            yield name, value
            yield from _members(name, value)
    running = (frame.f_locals["self"] for frame in stack if frame.f_code is nn.Module._call_impl.__code__)
    for module in (*running, layer):
        yield type(module).__name__, module


def _locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, asking leaves a copy in the frame, which would keep the script's tensors alive."""
    scope = frame.f_locals
    found = dict(scope)
    # With one more reference, the script has kept its own `locals()`.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(scope) is dict and sys.getrefcount(scope) == 3:
        scope.clear()
    return found


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Models are also kept in lists, in dicts and in agents that are no modules themselves."""
    kind = type(value)
    if kind in (list, tuple, dict) and not name.startswith("__"):
        items = value.items() if kind is dict else enumerate(value)
        modules = ((key, item) for key, item in islice(items, LARGEST_CONTAINER) if issubclass(type(item), nn.Module))
        yield from ((f"{name}[{key!r}]", item) for key, item in modules)
    elif kind.__dictoffset__ and not issubclass(kind, nn.Module | Tensor | type | type(nn)):
        yield from ((f"{name}.{key}", item) for key, item in islice(vars(value).items(), LARGEST_CONTAINER))


def _holds(thing: Any, parameter: Tensor) -> bool:
    is_model = issubclass(type(thing), nn.Module) and hasattr(thing, "_parameters")
    return thing is parameter or (is_model and any(each is parameter for each in thing.parameters()))


def _size(thing: Any) -> int:
    return 0 if isinstance(thing, Tensor) else sum(1 for _ in thing.modules())
