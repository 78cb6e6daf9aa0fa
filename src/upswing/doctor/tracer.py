"""Sees every operation, enters it in the history, and tells the rules that care about it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from upswing.base.sites import Site, caller_at, current_site
from upswing.doctor.rules import RuleSet
from upswing.doctor.rules.rule import Rule
from upswing.doctor.tracing import operations as ops
from upswing.doctor.tracing.operations import tensors_in
from upswing.doctor.tracing.provenance import Call, Node, Role, Weight, lineage
from upswing.doctor.tracing.tape import Tape
from upswing.doctor.updates import Updates

PARAMETERS = {"probs": Role.PROBABILITIES, "logits": Role.LOG_PROBABILITIES, "loc": None, "scale": None}
SOURCELESS = ops.CONSTANTS | ops.RANDOM
BOOKKEEPING = ops.VIEWS | ops.EXPORTS | SOURCELESS | {"grad", "set_grad", "clone", "deepcopy"}


@dataclass(slots=True)
class Handler:
    """How calls of one function are handled."""

    op: str
    in_place: bool
    run: Callable[..., Any] | None
    before: list[Rule]
    after: list[Rule]


class Tracer(TorchFunctionMode):
    def __init__(self, rule_set: RuleSet, on_update: Callable[[Updates], None], *, throughout: bool) -> None:
        super().__init__()
        self.rule_set, self.history, self.rules = rule_set, rule_set.history, rule_set.rules
        self.updates = Updates(rule_set, self, on_update, throughout=throughout)
        self._tape = Tape(self.history)
        self._handlers: dict[Any, Handler] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A compiler or a dispatch mode would take our looks at the values for part of the program.
        if is_compiling() or torch._C._len_torch_dispatch_stack():
            return func(*args, **kwargs)
        handler = self._handlers.get(func)
        if handler is None:
            handler = self._handlers[func] = self.make_handler(*ops.identify(func))
        if handler.run is None or self.updates.stepping is not None:
            return func(*args, **kwargs)
        return handler.run(handler, func, args, kwargs)

    def make_handler(self, op: str, in_place: bool = False) -> Handler:
        special = {"backward": self._backward, "set_grad_enabled": self._switch_grad}
        run = None if op in ops.UNTRACED else special.get(op, self.trace)
        before = [rule for rule in self.rules if op in rule.before_ops]
        return Handler(op, in_place, run, before, [rule for rule in self.rules if op in rule.after_ops])

    def trace(self, handler: Handler, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        call = Call(handler.op, handler.in_place, func, args, kwargs, current_site(3))
        afterwards: Sequence[Callable[[], None]] = ()
        try:
            call.inputs = self._inputs(call)
            for rule in handler.before:
                rule.before(call)
            if handler.in_place:
                afterwards = self._announce_write(call)
        except Exception as error:
            self.rule_set.note_error(error)
        try:
            result = caller_at(call.site)(func, args, kwargs)
        except Exception as error:
            self.rule_set.notify("failed", call, error)
            raise
        try:
            for action in afterwards:
                action()
            self._record(handler, call, result)
        except Exception as error:
            self.rule_set.note_error(error)
        return result

    def _inputs(self, call: Call) -> tuple[Node, ...]:
        op = call.op
        if op in SOURCELESS:
            return ()
        if op in ops.FIRST_ONLY:
            values = call.args[:1]
        elif op in ops.CONVERSIONS:
            values = (call.argument(1 if op == "new_tensor" else 0, "data"),)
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
        history = self.history
        for value in values:
            if isinstance(value, Tensor):
                node = history.node(value, call.site)
                nodes.append(node)
                if type(node) is Weight and not node.used and not (call.in_place or call.op in BOOKKEEPING):
                    history.name_weights(node)
            elif isinstance(value, list | tuple):
                self._collect(value, call, nodes)
            elif type(value) is float:
                if (exported := history.exported_number(value)) is not None:
                    nodes.append(exported)
            elif isinstance(value, Distribution):
                if (known := history.find(value)) is not None:
                    nodes.append(known)
                else:
                    self._collect(vars(value).values(), call, nodes)
            elif isinstance(value, torch.nn.Module):
                weights = [history.node(parameter, call.site) for parameter in value.parameters()]
                nodes += weights
                if weights and type(weights[0]) is Weight and not weights[0].used:
                    history.name_weights(weights[0], value)

    def _record(self, handler: Handler, call: Call, result: Any) -> None:
        op, args = call.op, call.args
        if op in ops.EXPORTS:
            if op not in ("format", "repr"):
                self.history.export(call.inputs[0], args[0], op, call.site)
            for rule in handler.after:
                rule.after(call, call.inputs[0], args[0])
        elif op in ops.DISTRIBUTIONS:
            self._record_one(handler, call, args[0])
        elif handler.in_place:
            self._record_write(handler, call)
        elif isinstance(result, Tensor):
            # `to`, `float` and the like hand back their input when there is nothing to do.
            if not args or result is not args[0] or call.kwargs.get("inplace"):
                self._record_one(handler, call, result)
        elif op == "fused_scores":  # Upswing's own, which gives log-probabilities and entropies
            self._record_one(handler, call, result[0])
            self._record_one(handler, replace(call, op="entropy"), result[1])
        elif isinstance(result, list | tuple):
            for tensor in tensors_in(result):
                self._record_one(handler, call, tensor)
        if args and isinstance(args[0], Distribution):
            self._record_parameters(args[0], call.site)

    def _record_one(self, handler: Handler, call: Call, result: Any) -> Node:
        op, parents = call.op, call.inputs
        if op in ops.CONVERSIONS and not parents:
            parents = self.history.exported_values(result)
        node = self.history.record(op, call.site, parents, result, call.args)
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
        for rule in handler.after:
            rule.after(call, node, result)
        return node

    def _record_parameters(self, distribution: Distribution, site: Site) -> None:
        """A distribution works out `probs` and `logits` when they are first needed, out of our sight."""
        history = self.history
        for name, value in vars(distribution).items():
            if name in PARAMETERS and history.find(value) is None and (node := history.find(distribution)):
                made = history.record(name, site, (node,), value, ())
                made.non_finite = node.non_finite
                if node.op == "Categorical":
                    made.role = PARAMETERS[name]

    def _announce_write(self, call: Call) -> list[Callable[[], None]]:
        targets = call.argument(0, "tensor")
        afterwards = []
        for target in tensors_in([targets]):
            weight = _written_weight(self.history.node(target, call.site), target)
            if weight is not None and (tensor := weight.tensor()) is not None:
                afterwards += [action for rule in self.rules if (action := rule.write(call, weight, tensor))]
        return afterwards

    def _record_write(self, handler: Handler, call: Call) -> None:
        target = call.argument(0, "tensor")
        if not isinstance(target, Tensor) or isinstance(before := call.inputs[0], Weight):
            return
        if lineage(before)[-1].op == "grad":
            return
        node = self._record_one(handler, call, target)
        node.weight, base = _written_weight(before, target), target._base
        if base is not None and node.weight is None and (whole := self.history.find(base)):
            self.history.record("copy", call.site, (whole, node), base, ()).non_finite = (
                node.non_finite or whole.non_finite
            )

    def _backward(self, handler: Handler, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        return self.updates.backward(func, args, kwargs, current_site(3))

    def _switch_grad(self, handler: Handler, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if args[0]:
            self.history.no_grad_site = None
        elif torch.is_grad_enabled():
            self.history.no_grad_site = current_site(3)
        return func(*args, **kwargs)


def _written_weight(node: Node, target: Tensor) -> Weight | None:
    """The weight that a write to `target` changes. Indexing or reshaping one may have made a copy."""
    weight = node if isinstance(node, Weight) else node.weight
    tensor = weight.tensor() if weight is not None else None
    if tensor is None or tensor is target:
        return weight
    return weight if tensor.untyped_storage().data_ptr() == target.untyped_storage().data_ptr() else None
