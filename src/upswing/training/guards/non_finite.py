"""Finds where an inf or a NaN arose. An update only sees that something is not finite, and asks here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.base.guards import first_non_finite, require_finite
from upswing.base.sites import returning_line, users_line
from upswing.engines.interface import Engine
from upswing.engines.torch.engine import TorchEngine
from upswing.engines.torch.loss import TorchLoss
from upswing.engines.torch.optimizer import blame_gradient
from upswing.envs.rollout import Rollout
from upswing.objectives import OBJECTIVES, Objective
from upswing.objectives.samples import Transitions


def explain_non_finite(
    engine: Engine,
    steps: Transitions,
    minibatches: Sequence[np.ndarray],
    objective: Objective,
    targets: Mapping[str, Tensor],
    lr: float,
) -> NoReturn:
    """Go through the update again from its first weights, with every number checked. The weights are left moved."""
    rollout = steps.rollout
    index, method = rollout.with_final_observations()[0], type(objective).__name__
    values = engine.values(rollout, index).cpu()
    require_finite(values, lambda value, at: f"The critic's output is {value} {_locate(rollout, index[at])}.")
    if objective.reward_transforms and (at := first_non_finite(steps.reward.cpu())):
        _stop(f"The reward is {steps.reward[at].item()} {rollout.at_step(*at)}, after your reward_transforms.")
    for name, target in targets.items():
        counted = np.expand_dims(rollout.counted, tuple(range(3, target.ndim)))
        numbers = np.where(counted, target.numpy(force=True), 0.0)
        if at := first_non_finite(numbers):
            source = f"The target {name!r} of {method}.targets ({returning_line(type(objective).targets)})"
            _stop(f"{source} is {float(numbers[at])} {rollout.at_step(*at[:3])}.")

    twin = TorchEngine(engine.policy)
    weights = {name: weight for name, weight in engine.policy.named_parameters() if weight.requires_grad}
    for index in minibatches:
        with torch.enable_grad():
            scores, slots = twin.scores(rollout, *twin.place(rollout, [index]))
            with _FirstNonFinite(type(objective) not in OBJECTIVES.values()) as watch:
                loss = TorchLoss(rollout, objective, targets)(scores, slots)
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        if not loss.isfinite():
            cause = watch.forward or "Lower the learning rate, or look for a very large reward or observation."
            _stop(f"{method}.loss ({returning_line(type(objective).loss)}) is {loss.item()}. {cause}")
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            if watch.backward:
                _stop(f"{method}.loss is finite, but its gradient is not. {watch.backward}")
            blame_gradient(zip(weights, (gradient.cpu() for gradient in gradients), strict=True))
        engine.fit(rollout, [index], objective, targets, lr)
    _stop(f"{method}.loss or its gradient was not finite, but is when computed again. Does it draw random numbers?")


class _FirstNonFinite(TorchFunctionMode):
    """Notes the first operation in a user's code that makes inf or NaN of finite numbers, forward and backward."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self._enabled, self.forward, self.backward = enabled, "", ""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._enabled and isinstance(result, Tensor):
            where = f"{func.__name__.strip('_')} ({users_line()})"
            if not self.forward and _finite(args) and not _finite([result]):
                self.forward = f"It first goes wrong in {where}."
            if result.grad_fn:
                result.grad_fn.register_hook(lambda given, taken: self._see_gradient(where, given, taken))
        return result

    def _see_gradient(self, where: str, given: Sequence[Any], taken: Sequence[Any]) -> None:
        if not self.backward and _finite(taken) and not _finite(given):
            self.backward = f"It first goes wrong in {where}. Keep its input away from where its slope is infinite."


def _finite(values: Sequence[Any]) -> bool:
    return all(value.isfinite().all() for value in values if isinstance(value, Tensor))


def _locate(rollout: Rollout, slot: np.ndarray) -> str:
    row, b, a = map(int, np.unravel_index(slot, rollout.slots.shape))
    return rollout.at_row(row, b, a) if row <= rollout.steps else rollout.at_step(row - rollout.final(0), b, a)


def _stop(message: str) -> NoReturn:
    raise GuardError(Finding("non-finite", message))
