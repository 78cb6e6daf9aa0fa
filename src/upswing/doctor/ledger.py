"""The record of a watched run: a node for each tensor and a history for each weight, in bounded memory."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim import Optimizer

from upswing.base.sites import Site
from upswing.doctor import roles
from upswing.doctor.naming import paths
from upswing.doctor.operations import COPIES, VIEWS
from upswing.doctor.provenance import Node, Owner, Role, Weight

REMEMBERED_OPERATIONS = 100_000
REMEMBERED_EXPORTS = 8192
REMEMBERED_WEIGHTS = 4096


class Ledger:
    def __init__(self, on_adopt: Callable[[Node, Tensor], None]) -> None:
        self.time = 0  # goes up after each backward pass and each step
        self.acted_at = -1  # the time of an env's latest step
        self.is_resting = False  # the loop acts, in a round that is like those already seen
        self.has_rested = False  # so that what was computed without gradient may have no history
        self.rewards_differ = False  # between the episodes of an env, or the steps of its only one
        self.gradient_turned = False  # the script changes a gradient's sign by hand
        self.no_grad_site: Site | None = None
        self.last_exports: dict[tuple[Site, Role | None], Node] = {}
        self.owners: WeakKeyDictionary[Optimizer, Owner] = WeakKeyDictionary()
        self.on_new_weight: Callable[[], None] = lambda: None
        self._on_adopt = on_adopt
        # Keyed by id, since a tensor's own attributes would be pickled and copied along with it.
        self._nodes: dict[int, tuple[ref[Any], Node]] = {}
        self._sweep_at = 1024
        self._recent: deque[Node] = deque()
        self._exports: OrderedDict[float, Node] = OrderedDict()
        self._weights: list[Weight] = []
        self._retired: deque[Weight] = deque(maxlen=REMEMBERED_WEIGHTS)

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
        return [*self._retired, *self._weights]

    def living_weights(self) -> list[tuple[Weight, Tensor]]:
        pairs = [(weight, weight.tensor()) for weight in self._weights]
        living = [(weight, tensor) for weight, tensor in pairs if tensor is not None]
        if len(living) < len(pairs):
            self._retired += (w for w, tensor in pairs if tensor is None and (w.is_parameter or w.backwards > 1))
            self._weights = [weight for weight, _ in living]
        return living

    def record(self, op: str, site: Site, parents: tuple[Node, ...], result: Any, args: tuple[Any, ...]) -> Node:
        """Note that `op` made `result`, a tensor or a distribution, out of `parents`."""
        node = Node(op, site, parents, self.time)
        fed = False
        for parent in parents:
            if parent.derived:
                node.derived = True
                fed = fed or parent.live
                if (reading := parent.reading) is not None and (
                    node.reading is None or reading.rank > node.reading.rank
                ):
                    node.reading = reading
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
            node.cut = self.no_grad_site or site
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
        self._recent.append(node)
        if len(self._recent) > REMEMBERED_OPERATIONS:
            self._recent.popleft().parents = ()
        return node

    def bind(self, thing: object, node: Node) -> None:
        self._nodes[id(thing)] = (ref(thing), node)
        if len(self._nodes) > self._sweep_at:
            self._nodes = {key: entry for key, entry in self._nodes.items() if entry[0]() is not None}
            self._sweep_at = 2 * len(self._nodes) + 1024
            self.living_weights()

    def export(self, node: Node, tensor: Tensor, op: str, site: Site) -> None:
        """Note that values leave PyTorch. Should they come back unchanged, their digits give them away."""
        if not node.derived or not tensor.is_floating_point() or not tensor.numel():
            return
        exported = Node(op, site, (node,), self.time)
        exported.derived, exported.role, exported.shape = True, node.role, node.shape
        exported.cut = site if node.live else None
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
            for name, parameter in paths(tensor, layer):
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
    first = last = tensor.tolist()
    for _ in range(tensor.dim()):
        first, last = first[0], last[-1]
    return first, last  # type: ignore[return-value]
