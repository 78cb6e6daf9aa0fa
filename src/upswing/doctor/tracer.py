"""Sees every operation, enters it in the ledger, and tells the rules that care about it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from upswing.base.sites import Site, current_site
from upswing.doctor import operations as ops
from upswing.doctor.calls import Call
from upswing.doctor.operations import tensors_in
from upswing.doctor.panel import Panel
from upswing.doctor.provenance import Node, Role, Weight, lineage
from upswing.doctor.rules.non_finite import SAFE, is_alarming
from upswing.doctor.rules.rule import Rule
from upswing.doctor.tape import Tape
from upswing.doctor.updates import Updates

PARAMETERS = {"probs": Role.PROBABILITIES, "logits": Role.LOG_PROBABILITIES, "loc": None, "scale": None}
SOURCELESS = ops.CONSTANTS | ops.RANDOM
ACTING = ops.LAYERS | ops.names("layer_norm exp expand expand_as softplus")  # what a policy does with its weights
BOOKKEEPING = ops.VIEWS | ops.EXPORTS | SOURCELESS | {"grad", "set_grad", "clone", "deepcopy"}


@dataclass(slots=True)
class Handling:
    """How calls of one function are handled."""

    op: str
    in_place: bool
    run: Callable[..., Any] | None
    before: list[Rule]
    after: list[Rule]


class Tracer(TorchFunctionMode):
    def __init__(self, panel: Panel, on_update: Callable[[Updates], None]) -> None:
        super().__init__()
        self.panel, self.ledger, self.rules = panel, panel.ledger, panel.rules
        self.updates = Updates(panel, self, on_update)
        self._tape = Tape(self.ledger)
        self._plans: dict[Any, Handling] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A compiler or a dispatch mode would take our looks at the values for part of the program.
        if is_compiling() or torch._C._len_torch_dispatch_stack():
            return func(*args, **kwargs)
        plan = self._plans.get(func)
        if plan is None:
            plan = self._plans[func] = self.plan(*ops.identify(func))
        if plan.run is None or self.updates.stepping is not None:
            return func(*args, **kwargs)
        return plan.run(plan, func, args, kwargs)

    def plan(self, op: str, in_place: bool = False) -> Handling:
        special = {"backward": self._backward, "set_grad_enabled": self._switch_grad}
        run = None if op in ops.UNTRACED else special.get(op, self.trace)
        before = [rule for rule in self.rules if op in rule.before_ops]
        return Handling(op, in_place, run, before, [rule for rule in self.rules if op in rule.after_ops])

    def trace(self, plan: Handling, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if self.ledger.is_resting and not torch.is_grad_enabled():
            # What is done to a weight's values must be seen whole, since it may be written back.
            if plan.op not in ACTING and any(isinstance(value, Parameter) for value in tensors_in(args[:2])):
                self.ledger.is_resting = False
            elif not plan.in_place:
                return self._glance(plan, func, args, kwargs)
        call = Call(plan.op, plan.in_place, func, args, kwargs, current_site(3))
        afterwards: Sequence[Callable[[], None]] = ()
        try:
            call.inputs = self._inputs(call)
            for rule in plan.before:
                rule.before(call)
            if plan.in_place:
                afterwards = self._announce_write(call)
        except Exception as lapse:
            self.panel.note(lapse)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.panel.tell("failed", call, error)
            raise
        try:
            for action in afterwards:
                action()
            self._record(plan, call, result)
        except Exception as lapse:
            self.panel.note(lapse)
        return result

    def _glance(self, plan: Handling, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """Record the operation only if it raises, or if its result is on the way to an overflow."""
        self.ledger.has_rested = True
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.panel.tell("failed", self._wake(plan, func, args, kwargs), error)
            raise
        try:
            if plan.op not in SAFE and plan.op not in ops.EXPORTS and is_alarming(result):
                self._record(plan, self._wake(plan, func, args, kwargs), result)
        except Exception as lapse:
            self.panel.note(lapse)
        return result

    def _wake(self, plan: Handling, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Call:
        self.ledger.is_resting = False
        call = Call(plan.op, False, func, args, kwargs, current_site(3))
        call.inputs = self.panel.guarded(self._inputs, call) or ()
        return call

    def _inputs(self, call: Call) -> tuple[Node, ...]:
        op = call.op
        if op in SOURCELESS:
            return ()
        if op in ops.FIRST_ONLY:
            values = call.args[:1]
        elif op in ops.CONVERSIONS:
            values = (call.argument(op == "new_tensor", "data"),)
            # Long lists of plain numbers are common here, and hold no tensor.
            first = values[0]
            while isinstance(first, list | tuple) and first:
                first = first[0]
            if not isinstance(first, Tensor):
                return ()
        else:
            values = (*call.args, *call.kwargs.values()) if call.kwargs else call.args
        nodes: list[Node] = []
        self._collect(values, call, nodes)
        return tuple(nodes)

    def _collect(self, values: Iterable[Any], call: Call, nodes: list[Node]) -> None:
        ledger = self.ledger
        for value in values:
            if isinstance(value, Tensor):
                node = ledger.node(value, call.site)
                nodes.append(node)
                if type(node) is Weight and not node.used and not (call.in_place or call.op in BOOKKEEPING):
                    ledger.name_weights(node)
            elif isinstance(value, list | tuple):
                self._collect(value, call, nodes)
            elif type(value) is float:
                if (exported := ledger.exported_number(value)) is not None:
                    nodes.append(exported)
            elif isinstance(value, Distribution):
                if (known := ledger.find(value)) is not None:
                    nodes.append(known)
                else:
                    self._collect(vars(value).values(), call, nodes)
            elif isinstance(value, torch.nn.Module):
                weights = [ledger.node(parameter, call.site) for parameter in value.parameters()]
                nodes += weights
                if weights and type(weights[0]) is Weight and not weights[0].used:
                    ledger.name_weights(weights[0], value)

    def _record(self, plan: Handling, call: Call, result: Any) -> None:
        op, args = call.op, call.args
        if op in ops.EXPORTS:
            if op not in ("format", "repr"):
                self.ledger.export(call.inputs[0], args[0], op, call.site)
            for rule in plan.after:
                rule.after(call, call.inputs[0], args[0])
        elif op in ops.DISTRIBUTIONS:
            self._record_one(plan, call, args[0])
        elif plan.in_place:
            self._record_write(plan, call)
        elif isinstance(result, Tensor):
            # `to`, `float` and the like hand back their input when there is nothing to do.
            if not args or result is not args[0] or call.kwargs.get("inplace"):
                self._record_one(plan, call, result)
        elif op == "fused_scores":  # Upswing's own, which gives log-probabilities and entropies
            self._record_one(plan, call, result[0])
            self._record_one(plan, replace(call, op="entropy"), result[1])
        elif isinstance(result, list | tuple):
            for tensor in tensors_in(result):
                self._record_one(plan, call, tensor)
        if args and isinstance(args[0], Distribution):
            self._record_parameters(args[0], call.site)

    def _record_one(self, plan: Handling, call: Call, result: Any) -> Node:
        op, parents = call.op, call.inputs
        if op in ops.CONVERSIONS and not parents:
            parents = self.ledger.exported_values(result)
        node = self.ledger.record(op, call.site, parents, result, call.args)
        if op in ("mul", "div"):
            for operand in call.args:
                if not isinstance(operand, Tensor):
                    node.number = float(operand)
        if node.derived:
            for parent in parents:
                if parent.entry is not None:
                    self._tape.extend(call, node, result)
                    break
            else:
                if node.live and (node.role is not None or op in ("entropy", "mul")):
                    self._tape.begin(call, node, result)
        for rule in plan.after:
            rule.after(call, node, result)
        return node

    def _record_parameters(self, distribution: Distribution, site: Site) -> None:
        """A distribution works out `probs` and `logits` when they are first needed, out of our sight."""
        ledger = self.ledger
        for name, value in vars(distribution).items():
            if name in PARAMETERS and ledger.find(value) is None and (node := ledger.find(distribution)):
                made = ledger.record(name, site, (node,), value, ())
                made.poison = node.poison
                if node.op == "Categorical":
                    made.role = PARAMETERS[name]

    def _announce_write(self, call: Call) -> list[Callable[[], None]]:
        targets = call.argument(0, "tensor")
        afterwards = []
        for target in tensors_in([targets]):
            weight = _written_weight(self.ledger.node(target, call.site), target)
            if weight is not None and (tensor := weight.tensor()) is not None:
                afterwards += [action for rule in self.rules if (action := rule.write(call, weight, tensor))]
        return afterwards

    def _record_write(self, plan: Handling, call: Call) -> None:
        target = call.argument(0, "tensor")
        if not isinstance(target, Tensor) or isinstance(before := call.inputs[0], Weight):
            return
        if lineage(before)[-1].op == "grad":
            return
        node = self._record_one(plan, call, target)
        node.weight, base = _written_weight(before, target), target._base
        if base is not None and node.weight is None and (whole := self.ledger.find(base)):
            self.ledger.record("copy", call.site, (whole, node), base, ()).poison = node.poison or whole.poison

    def _backward(self, plan: Handling, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        return self.updates.backward(func, args, kwargs, current_site(3))

    def _switch_grad(self, plan: Handling, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if args[0]:
            self.ledger.no_grad_site = None
        elif torch.is_grad_enabled():
            self.ledger.no_grad_site = current_site(3)
        return func(*args, **kwargs)


def _written_weight(node: Node, target: Tensor) -> Weight | None:
    """The weight that a write to `target` changes. Indexing or reshaping one may have made a copy."""
    weight = node if isinstance(node, Weight) else node.weight
    tensor = weight.tensor() if weight is not None else None
    if tensor is None or tensor is target:
        return weight
    return weight if tensor.untyped_storage().data_ptr() == target.untyped_storage().data_ptr() else None
