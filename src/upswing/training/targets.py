"""What an objective's `targets` is given, and what it may give back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ShapeError
from upswing.base.sites import returning_line
from upswing.base.tensors import is_constant_array
from upswing.compiler.kernels.samples import scaled_steps, share_explained
from upswing.compiler.torch_frontend.scan import is_recording
from upswing.engines.interface import Engine
from upswing.engines.torch.loss import read_slots
from upswing.envs.rollout import Rollout
from upswing.objectives import Objective
from upswing.objectives.samples import Transitions

OTHER_FLOATS = torch.float64, torch.float16, torch.bfloat16


class Estimates(NamedTuple):
    """An objective's `targets`, and the `metrics` that come with them."""

    targets: Mapping[str, Tensor]
    metrics: Mapping[str, Tensor | float]


def transitions(engine: Engine, rollout: Rollout, progress: float = 0.0, updates: int = 0) -> Transitions:
    """The rollout as the critic sees it now, on the engine's device."""
    scale, counted = engine.policy.return_scale, rollout.counted
    device, (index, place) = scale.device, rollout.with_final_observations()
    values = engine.values(rollout, index)
    if values.dtype == torch.float32 and is_constant_array(values):
        unit, out = scale.numpy().copy(), np.empty((3, *counted.shape), np.float32)
        scaled_steps(rollout.reward, counted, float(unit), values.numpy(), place, out)
        reward, value, next_value, scale, valid = map(torch.from_numpy, (*out, unit, counted))
    else:
        rows = torch.from_numpy(place[..., None]).to(device).expand(counted.shape)
        reward = torch.from_numpy(np.where(counted, rollout.reward, 0).astype(np.float32)).to(device) / scale
        value, next_value = values.gather(0, rows), values[1:].gather(0, rows)
        scale, valid = scale.clone(), rollout.tensor(rollout.valid, device)[: rollout.steps]

    def read(name: Any) -> Any:
        if isinstance(name, tuple):
            return torch.from_numpy(measured(rollout, name[1])).to(device)
        if name == "log_prob":
            return engine.log_probs(rollout)
        return read_slots(rollout, name, rollout.tensor(rollout.slots, device)[: rollout.steps])

    return Transitions(
        reward,
        value,
        next_value,
        rollout.tensor(rollout.terminated, device),
        rollout.tensor(rollout.truncated, device),
        valid,
        rollout.tensor(rollout.log_prob, device),
        {name: rollout.tensor(array, device) for name, array in rollout.fields.items()},
        scale,
        progress,
        updates,
        rollout,
        np.count_nonzero(counted) == counted.size,
        read=read,
    )


def measured(rollout: Rollout, name: str) -> np.ndarray:
    """`[T, B, A]`, in float32."""
    return np.where(rollout.counted, rollout.measures.of(name), 0).astype(np.float32)


def estimates(objective: Objective, steps: Transitions) -> Estimates:
    targets = _targets_of(objective, steps)
    metrics: dict[str, Tensor | float] = dict(steps.logged)
    if (returns := targets.get("return")) is not None and returns.shape == steps.value.shape:
        metrics["explained_variance"] = explained_variance(steps, returns)
    return Estimates(targets, metrics)


def _targets_of(objective: Objective, steps: Transitions) -> dict[str, Tensor]:
    with torch.no_grad():
        targets = objective.targets(steps)
    if not isinstance(targets, Mapping):
        raise ShapeError(f"{_method(objective)} returns a {type(targets).__name__}, but must return a dict of tensors.")
    for name, target in targets.items():
        if not isinstance(target, Tensor) or target.shape[:3] != steps.valid.shape:
            found = f"has the shape {list(target.shape)}" if isinstance(target, Tensor) else f"is {type(target)}"
            raise ShapeError(
                f"The target {name!r} that {_method(objective)} returns {found}, but must be a tensor whose shape "
                f"begins as [T, B, A], which is {list(steps.valid.shape)}."
            )
    return {name: each.float() if each.dtype in OTHER_FLOATS else each for name, each in targets.items()}


def explained_variance(steps: Transitions, returns: Tensor) -> Tensor | float:
    """1 for a critic that foresaw the returns, and 0 for one no better than their mean."""
    if returns.dtype == torch.float32 and is_constant_array(returns) and not is_recording():
        target, value, counted = (each.numpy(force=True).ravel() for each in (returns, steps.value, steps.valid))
        return share_explained(target, target - value, counted)
    pair = torch.stack([returns, returns - steps.value]).flatten(1)
    if not steps.all_valid:
        valid = steps.valid.flatten()
        pair = pair.where(valid, pair.where(valid, 0).sum(1, keepdim=True) / valid.sum())
    spread, missed = (pair - pair.mean(1, keepdim=True)).square().sum(1)
    return (1 - missed / spread).nan_to_num(0.0, 0.0, 0.0)


def _method(objective: Objective) -> str:
    return f"{type(objective).__name__}.targets ({returning_line(type(objective).targets)})"
