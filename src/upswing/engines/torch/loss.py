"""An objective's loss under autograd, for whichever engine gave the scores."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from upswing.base.errors import GuardError, ShapeError
from upswing.base.findings import Finding
from upswing.base.sites import returning_line
from upswing.compiler.kernels.scan import MAX_LOG_RATIO
from upswing.envs.rollout import Rollout, flat
from upswing.nn.nesting import nested_actions, nested_observations
from upswing.objectives.base import Objective
from upswing.objectives.samples import RULED_OUT, Samples, Targets


class PolicyScores(NamedTuple):
    """What the policy makes of N samples."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    outputs: Tensor


class TorchLoss:
    """The loss of any minibatch of one rollout. It keeps what was logged on the device, until `means`."""

    def __init__(self, rollout: Rollout, objective: Objective, targets: Mapping[str, Tensor]) -> None:
        self._rollout, self._objective = rollout, objective
        self._targets = {name: flat(target) for name, target in targets.items()}
        self._logged: dict[str, list[Tensor]] = defaultdict(list)
        self._log_ratios: list[Tensor] = []

    def __call__(self, scores: PolicyScores, slots: Tensor) -> Tensor:
        """The mean over the samples at `slots [N]`, which are all valid."""
        rollout = self._rollout
        samples = Samples(
            *scores._replace(outputs=scores.outputs.clamp(min=RULED_OUT) if rollout.masked else scores.outputs),
            old_log_prob=flat(rollout.tensor(rollout.log_prob, slots.device))[slots],
            targets=Targets({name: target[slots] for name, target in self._targets.items()}),
            read=lambda name: read_slots(rollout, name, slots),
        )
        self._log_ratios.append(scores.log_prob.detach() - samples.old_log_prob)
        each = self._checked(self._objective.loss(samples), len(slots))
        for name, value in ({"entropy": scores.entropy} | samples.logged | {"loss": each}).items():
            value = value.detach() if value.shape == slots.shape else value.detach().mean().expand(slots.shape)
            self._logged[name].append(value.to(slots.device))
        return each.mean()

    def means(self) -> dict[str, Tensor]:
        """Over all samples so far."""
        log_ratio = torch.cat(self._log_ratios).clamp(max=MAX_LOG_RATIO)
        kl = (log_ratio.expm1() - log_ratio).mean()
        return {"kl": kl} | {name: torch.cat(parts).mean() for name, parts in self._logged.items()}

    def _checked(self, each: Any, count: int) -> Tensor:
        if isinstance(each, Tensor) and each.shape == (count,) and each.requires_grad:
            return each
        method = f"{type(self._objective).__name__}.loss"
        where = returning_line(type(self._objective).loss)
        if not isinstance(each, Tensor):
            raise ShapeError(f"{method} returns a {type(each).__name__} ({where}), but must return a tensor [N].")
        if each.shape != (count,):
            advice = "Sum any further axis away, and look for an [N, 1] that met an [N]."
            raise ShapeError(
                f"{method} returns the shape {list(each.shape)} ({where}), but must give one loss for each sample, "
                f"[{count}]. {advice if each.ndim else 'Leave out the mean: Upswing takes it.'}"
            )
        message = (
            f"What {method} returns ({where}) carries no graph, so it cannot train the policy. Look for .detach(), "
            ".item(), NumPy or torch.no_grad(), or for old_log_prob in place of log_prob."
        )
        raise GuardError(Finding("detached-graph", message))


def read_slots(rollout: Rollout, name: str, slots: Tensor) -> Any:
    """The `observation`, the `action` or the `legal` choices at `slots [...]`, as an objective sees them."""
    return read_field(rollout, name, lambda field: flat(rollout.tensor(getattr(rollout, field), slots.device))[slots])


def read_field(rollout: Rollout, name: str, rows: Callable[[str], Tensor]) -> Any:
    """The same from `rows(field)`, the samples' rows of the rollout's array of that name."""

    def take(field: str) -> Tensor:
        taken = rows(field)
        return taken.nan_to_num(0.0, 0.0, 0.0) if taken.is_floating_point() else taken

    if name == "bounded":
        return rollout.actions.bounded
    if name == "observation":
        return nested_observations(rollout.observations, take("obs"), take("pixels"))
    return nested_actions(rollout.actions, take("action")) if name == "action" else take("legal")
