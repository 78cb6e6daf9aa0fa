"""Sees every operation, backward pass and optimizer step, keeps the ledger, and tells the rules."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from upswing.doctor import operations as ops
from upswing.doctor.ledger import Ledger
from upswing.doctor.provenance import Node, Owner, Role, Weight, lineage
from upswing.doctor.report import Casebook
from upswing.doctor.rules import RULES
from upswing.doctor.rules.non_finite import inspect_adopted
from upswing.doctor.rules.rule import Backward, Call, Rule, Step
from upswing.doctor.sites import Site, current_site

ALWAYS_EXAMINED = 8  # the first passes from each line; after those, one in EXAMINE_EVERY
EXAMINE_EVERY = 31  # a prime, so as not to keep step with a loop's own rhythm
PARAMETERS = {"probs": Role.PROBABILITIES, "logits": Role.LOG_PROBABILITIES, "loc": None, "scale": None}
SOURCELESS = ops.CONSTANTS | ops.RANDOM
BOOKKEEPING = ops.VIEWS | ops.EXPORTS | SOURCELESS | {"grad", "set_grad", "clone", "deepcopy"}


@dataclass(slots=True)
class Plan:
    """How calls of one function are handled."""

    op: str
    in_place: bool
    run: Callable[..., Any] | None
    before: list[Rule]
    after: list[Rule]


class Tracer(TorchFunctionMode):
    """`on_update` is called when the count of updates or of backward passes has gone up, and may raise."""

    def __init__(self, casebook: Casebook, on_update: Callable[["Tracer"], None]) -> None:
        super().__init__()
        self.ledger = Ledger(inspect_adopted)
        self.rules = [rule(self.ledger, casebook) for rule in RULES]
        self.updates = 0
        self.backwards: Counter[Site] = Counter()
        self.lapse: str | None = None
        self._on_update = on_update
        self._plans: dict[Any, Plan] = {}
        self._stepping: Optimizer | None = None
        self._stood_aside = False
        self._thread = threading.get_ident()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        plan = self._plans.get(func)
        if plan is None:
            plan = self._plans[func] = self.plan(*ops.identify(func))
        if plan.run is None or self._stepping is not None:
            return func(*args, **kwargs)
        return plan.run(plan, func, args, kwargs)

    def plan(self, op: str, in_place: bool = False) -> Plan:
        special = {"backward": self._backward, "set_grad_enabled": self._switch_grad}
        run = None if op in ops.UNTRACED else special.get(op, self.trace)
        before = [rule for rule in self.rules if op in rule.before_ops]
        return Plan(op, in_place, run, before, [rule for rule in self.rules if op in rule.after_ops])

    def trace(self, plan: Plan, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        call = Call(plan.op, plan.in_place, args, kwargs, current_site(3))
        afterwards: Sequence[Callable[[], None]] = ()
        try:
            call.inputs = self._inputs(call)
            for rule in plan.before:
                rule.before(call)
            if plan.in_place:
                afterwards = self._announce_write(call)
        except Exception as lapse:
            self._note(lapse)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.tell("failed", call, error)
            raise
        try:
            for action in afterwards:
                action()
            self._record(plan, call, result)
        except Exception as lapse:
            self._note(lapse)
        return result

    def tell(self, event: str, *details: Any, **options: Any) -> None:
        for rule in self.rules:
            self._guarded(getattr(rule, event), *details, **options)

    def _guarded(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A value that cannot be inspected, as under `vmap`, must not stop the user's program."""
        try:
            with torch._C.DisableTorchFunction():
                return action(*args, **kwargs)
        except Exception as lapse:
            return self._note(lapse)

    def _note(self, lapse: Exception) -> None:
        self.lapse = self.lapse or f"{type(lapse).__name__}: {lapse}".splitlines()[0]

    # Operations

    def _inputs(self, call: Call) -> tuple[Node, ...]:
        op = call.op
        if op in SOURCELESS:
            return ()
        if op in ops.FIRST_ONLY:
            values = call.args[:1]
        elif op in ops.CONVERSIONS:
            values = (call.argument(op == "new_tensor", "data"),)
            # Long lists of plain numbers are common here, and hold no tensor.
            if isinstance(values[0], list | tuple) and values[0] and not isinstance(values[0][0], Tensor):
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
                self._collect(value.parameters(), call, nodes)

    def _record(self, plan: Plan, call: Call, result: Any) -> None:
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
        elif isinstance(result, list | tuple):
            for tensor in _tensors(result):
                self._record_one(plan, call, tensor)
        if args and isinstance(args[0], Distribution):
            self._record_parameters(args[0], call.site)

    def _record_one(self, plan: Plan, call: Call, result: Any) -> Node:
        op, parents = call.op, call.inputs
        if op in ops.CONVERSIONS and not parents:
            parents = self.ledger.exported_values(result)
        node = self.ledger.record(op, call.site, parents, result, call.args)
        if op in ("mul", "div"):
            for operand in call.args:
                if not isinstance(operand, Tensor):
                    node.number = float(operand)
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
        for target in _tensors([targets]):
            node = self.ledger.node(target, call.site)
            weight = node if isinstance(node, Weight) else node.weight
            tensor = weight.tensor() if weight is not None else None
            if weight is not None and tensor is not None and _share_memory(target, tensor):
                afterwards += [action for rule in self.rules if (action := rule.write(call, weight, tensor))]
        return afterwards

    def _record_write(self, plan: Plan, call: Call) -> None:
        target = call.argument(0, "tensor")
        if not isinstance(target, Tensor) or isinstance(before := call.inputs[0], Weight):
            return
        if lineage(before)[-1].op == "grad":
            return
        node = self._record_one(plan, call, target)
        node.weight, base = before.weight, target._base
        if base is not None and node.weight is None and (whole := self.ledger.find(base)):
            self.ledger.record("copy", call.site, (whole, node), base, ()).poison = node.poison or whole.poison

    def _switch_grad(self, plan: Plan, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if args[0]:
            self.ledger.no_grad_site = None
        elif torch.is_grad_enabled():
            self.ledger.no_grad_site = current_site(3)
        return func(*args, **kwargs)

    # Backward passes

    def _backward(self, plan: Plan, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        self._on_update(self)
        begun = self._guarded(self._begin_backward, args, kwargs, current_site(3))
        if begun is None:
            return func(*args, **kwargs)
        backward, gradients = begun
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.tell("backward_failed", backward, error)
            raise
        self._guarded(self._end_backward, backward, gradients)
        return result

    def _begin_backward(self, args: tuple[Any, ...], kwargs: Any, site: Site) -> tuple[Backward, list[Any]]:
        loss, *others = (self.ledger.node(tensor, site) for tensor in _tensors(args[:1]))
        if others:
            loss = Node("add", site, (loss, *others), self.ledger.time)
            loss.live = loss.derived = any(parent.live for parent in loss.parents)
        self.backwards[site] += 1
        count = self.backwards[site]
        seeded = any(kwargs.get(name) is not None for name in ("gradient", "grad_tensors", "inputs"))
        backward = Backward(
            loss,
            site,
            self.ledger.time,
            examined=count <= ALWAYS_EXAMINED or count % EXAMINE_EVERY == 0,
            retains_graph=bool(kwargs.get("retain_graph")),
            is_plain=not (seeded or kwargs.get("create_graph")),
        )
        self.tell("backward", backward)
        gradients = []
        for weight, tensor in self.ledger.living_weights():
            gradient = tensor.grad
            if weight.spent and (gradient is None or weight.cleared or not gradient.to_dense().any()):
                weight.spent = False
            gradients.append((weight, tensor, _stamp(gradient)))
        return backward, gradients

    def _end_backward(self, backward: Backward, gradients: list[Any]) -> None:
        self.ledger.time += 1
        for weight, tensor, stamp in gradients:
            if _stamp(tensor.grad) != stamp:
                weight.receive_gradient(backward.site, backward.time)

    # Optimizers

    def enrol(self, optimizer: Optimizer) -> None:
        """The optimizer has just been given parameters."""
        if threading.get_ident() == self._thread:
            site = current_site()
            self._guarded(self._weights_of, optimizer, site, built=True)

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread or self._stepping is not None:
            return None
        site, closure = current_site(), args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._guarded(self._step, optimizer, site)
            self._pause(optimizer)
            return None
        unjudged = [optimizer]

        def watched_closure() -> Any:
            """The gradient is made inside the step, so the step is judged once the closure has run."""
            self.resume()
            loss = closure()
            if unjudged:
                self._guarded(self._step, unjudged.pop(), site)
            self._pause(optimizer)
            return loss

        self._pause(optimizer)
        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched_closure}

    def after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == self._thread and self._stepping in (optimizer, None):
            self.resume()
            self._on_update(self)

    def _pause(self, optimizer: Optimizer) -> None:
        """An optimizer's own arithmetic is of no interest, and runs fastest with no mode at all."""
        self._stepping, self._stood_aside = optimizer, _get_current_function_mode() is self
        if self._stood_aside:
            _pop_mode()

    def resume(self) -> None:
        if self._stood_aside:
            _push_mode(self)
        self._stepping, self._stood_aside = None, False

    def _weights_of(self, optimizer: Optimizer, site: Site, *, built: bool = False) -> list[tuple[Weight, Tensor]]:
        owner = self.ledger.owners.setdefault(optimizer, Owner(type(optimizer).__name__, site if built else None))
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        pairs = [(self.ledger.weight(t, site), t) for t in tensors if not torch.nn.parameter.is_lazy(t)]
        for weight, _ in pairs:
            if owner not in weight.owners:
                weight.owners = [*weight.owners[-3:], owner]
        return pairs

    def _step(self, optimizer: Optimizer, site: Site) -> None:
        ledger = self.ledger
        pairs = [pair for pair in self._weights_of(optimizer, site) if pair[1].requires_grad]
        owner = ledger.owners[optimizer]
        owner.steps += 1
        self.updates = max(self.updates, owner.steps)
        ledger.time += 1
        for weight, tensor in pairs:
            if tensor.grad is None or weight.cleared:
                weight.idle_steps += 1
            else:
                weight.step(ledger.time)
        self.tell("step", Step(optimizer, site, pairs))


def _tensors(values: Iterable[Any]) -> Iterable[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one is other or one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), gradient._version)
