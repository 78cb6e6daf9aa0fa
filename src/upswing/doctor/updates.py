"""Follows backward passes and optimizer steps, keeps each weight's history, and stands back once enough is seen."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from upswing.base.sites import Site, caller_at, current_site
from upswing.doctor.rules import RuleSet
from upswing.doctor.rules.rule import Backward, Step
from upswing.doctor.tracing.env_calls import EnvCall
from upswing.doctor.tracing.history import ENOUGH_WORK
from upswing.doctor.tracing.operations import tensors_in
from upswing.doctor.tracing.provenance import Node, OptimizerRecord, Weight

ALWAYS_EXAMINED = 8  # the first passes from each line; after those, one in EXAMINE_EVERY
EXAMINE_EVERY = 31  # a prime, so as not to keep step with a loop's own rhythm


class Updates:
    """`on_update` is called before each backward pass and after each step, and may raise to end the run."""

    def __init__(
        self, rule_set: RuleSet, mode: TorchFunctionMode, on_update: Callable[["Updates"], None], *, throughout: bool
    ) -> None:
        self.steps = 0  # of the busiest optimizer
        self.backwards: Counter[Site] = Counter()
        self.stepping: Optimizer | None = None
        self._rule_set, self._history, self._mode, self._on_update = rule_set, rule_set.history, mode, on_update
        self._popped_mode, self._throughout, self._depth = False, throughout, 0
        self._thread = threading.get_ident()

    def backward(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, site: Site) -> Any:
        self._on_update(self)
        begun = self._rule_set.guarded(self._begin_backward, args, kwargs, site)
        if begun is None:
            return func(*args, **kwargs)
        backward, gradients = begun
        try:
            result = caller_at(site)(func, args, kwargs)
        except Exception as error:
            self._rule_set.notify("backward_failed", backward, error)
            raise
        self._rule_set.guarded(self._end_backward, backward, gradients)
        return result

    def _begin_backward(self, args: tuple[Any, ...], kwargs: Any, site: Site) -> tuple[Backward, list[Any]]:
        loss, *others = (self._history.node(tensor, site) for tensor in tensors_in(args[:1]))
        if others:
            loss = Node("add", site, (loss, *others), self._history.time)
            loss.live = loss.derived = any(parent.live for parent in loss.parents)
        self.backwards[site] += 1
        count = self.backwards[site]
        seeded = any(kwargs.get(name) is not None for name in ("gradient", "grad_tensors", "inputs"))
        backward = Backward(
            loss,
            site,
            self._history.time,
            examined=count <= ALWAYS_EXAMINED or count % EXAMINE_EVERY == 0,
            retains_graph=bool(kwargs.get("retain_graph")),
            is_plain=not (seeded or kwargs.get("create_graph")),
        )
        self._rule_set.notify("backward", backward)
        gradients = []
        for weight, tensor in self._history.living_weights():
            gradient = tensor.grad
            if weight.is_applied and (gradient is None or weight.cleared or not gradient.to_dense().any()):
                weight.is_applied = False
            gradients.append((weight, tensor, _version_of(gradient)))
        return backward, gradients

    def _end_backward(self, backward: Backward, gradients: list[Any]) -> None:
        self._history.time += 1
        for weight, tensor, version in gradients:
            if _version_of(tensor.grad) != version:
                weight.receive_gradient(backward.site, backward.time)

    def register(self, optimizer: Optimizer) -> None:
        """The optimizer has just been given parameters."""
        if threading.get_ident() == self._thread:
            site = current_site()
            self._rule_set.guarded(self._weights_of, optimizer, site, built=True)

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread or self.stepping is not None:
            return None
        if self._history.is_away:
            self._count_step(optimizer)
            return None
        site, closure = current_site(), args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._rule_set.guarded(self._step, optimizer, site)
            self._pause(optimizer)
            return None
        unrecorded = [optimizer]

        def watched_closure() -> Any:
            """The gradient is made inside the step, so the step is judged once the closure has run."""
            self.resume()
            loss = closure()
            if unrecorded:
                self._rule_set.guarded(self._step, unrecorded.pop(), site)
            self._pause(optimizer)
            return loss

        self._pause(optimizer)
        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched_closure}

    def after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == self._thread and self.stepping in (optimizer, None):
            if not self._history.is_away:
                self.resume()
            self._on_update(self)
            self._attend()

    def env_call(self, call: EnvCall) -> bool:
        """Whether later ones are of any interest."""
        self._rule_set.notify_env_call(call)
        self._attend()
        return not self._history.is_away or self._rule_set.may_want_more()

    def _attend(self) -> None:
        """Stand back, or come back. With no mode on the stack, the script runs at its own speed."""
        history = self._history
        if history.work < ENOUGH_WORK or self._throughout or not self.steps or self.stepping:
            return
        is_wanted = self._rule_set.wants_more()
        if history.is_away and is_wanted and torch._C._len_torch_function_stack() == self._depth:
            self.resume()
        elif not (history.is_away or is_wanted) and _get_current_function_mode() is self._mode:
            _pop_mode()
            self._popped_mode = history.is_away = True
            self._depth = torch._C._len_torch_function_stack()
            history.stood_back_at = history.stood_back_at or self.steps

    def _pause(self, optimizer: Optimizer) -> None:
        """An optimizer's own arithmetic is of no interest, and runs fastest with no mode at all."""
        self.stepping, self._popped_mode = optimizer, _get_current_function_mode() is self._mode
        if self._popped_mode:
            _pop_mode()

    def resume(self) -> None:
        if self._popped_mode:
            _push_mode(self._mode)
        self.stepping, self._popped_mode, self._history.is_away = None, False, False

    def _weights_of(self, optimizer: Optimizer, site: Site, *, built: bool = False) -> list[tuple[Weight, Tensor]]:
        record = self._history.optimizers.setdefault(
            optimizer, OptimizerRecord(type(optimizer).__name__, site if built else None)
        )
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        pairs = [(self._history.weight(t, site), t) for t in tensors if not torch.nn.parameter.is_lazy(t)]
        for weight, _ in pairs:
            if record not in weight.optimizers:
                weight.optimizers = [*weight.optimizers[-3:], record]
        return pairs

    def _count_step(self, optimizer: Optimizer) -> None:
        record = self._history.optimizers.setdefault(optimizer, OptimizerRecord(type(optimizer).__name__, None))
        record.steps += 1
        self.steps = max(self.steps, record.steps)

    def _step(self, optimizer: Optimizer, site: Site) -> None:
        history = self._history
        pairs = [pair for pair in self._weights_of(optimizer, site) if pair[1].requires_grad]
        self._count_step(optimizer)
        history.time += 1
        for weight, tensor in pairs:
            if tensor.grad is None or weight.cleared:
                weight.idle_steps += 1
            else:
                weight.step(history.time)
        step = Step(optimizer, site, pairs)
        if step.ascends:
            history.has_ascended = True
        else:
            history.has_descended = True
        self._rule_set.notify("step", step)


def _version_of(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), gradient._version)
