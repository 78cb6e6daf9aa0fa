"""Checks that a policy can be trained as it stands, and saved so that it loads as the same network."""

import operator
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from upswing.agents.saving import ADVICE, layers_of, require_same_layers
from upswing.base.errors import ConfigError, GuardError
from upswing.base.findings import Finding
from upswing.base.guards import Alerts
from upswing.base.sites import returning_line
from upswing.engines.interface import Engine
from upswing.engines.torch.engine import TorchEngine
from upswing.engines.torch.loss import PolicyScores, TorchLoss
from upswing.envs.rollout import Rollout
from upswing.nn.inputs import UserEncoder
from upswing.nn.protocols import UserMemory
from upswing.objectives import OBJECTIVES, Objective

BF16_SLACK = 200  # How much more two passes may differ by rounding, with 8 bits of mantissa.
_form = operator.attrgetter("dtype", "device")


def check_rescoring(engine: Engine, rollout: Rollout) -> None:
    """Before any update, learning must find the log-probabilities that acting did, or every ratio is noise."""
    acted, rescored = rollout.log_prob, engine.log_probs(rollout).numpy(force=True)
    differs = ~np.isclose(rescored, acted, rtol=1e-3, atol=2e-4) & rollout.counted
    # The native engine rounds alike in both, so there only a rounding that was tipped may show, and in few rows.
    if engine.bf16 and (engine.name == "torch" or 2 * differs.sum() < rollout.counted.sum()):
        differs &= ~np.isclose(rescored, acted, rtol=1e-3 * BF16_SLACK, atol=2e-4 * BF16_SLACK)
    if not differs.any():
        return
    at = tuple(np.argwhere(differs)[0].tolist())
    own = [
        f"{name} ({type(module.module if isinstance(module, UserEncoder) else module.cell).__name__})"
        for name, module in engine.policy.named_modules()
        if isinstance(module, UserEncoder | UserMemory)
    ]
    if engine.policy.network.head:
        own.append(f"the head ({type(engine.policy.action_head.module).__name__})")
    advice = "Was the policy changed while it acted?"
    if own:
        advice = (
            f"Look in {' and '.join(own)} for dropout that ignores eval mode, statistics over the batch, noise, "
            "or state kept outside the state tuple."
        )
    message = (
        f"Acting and learning disagree: an action {rollout.at_step(*at)} had log-probability {acted[at]:.5g}, and "
        f"the same weights now give {rescored[at]:.5g}. {advice}"
    )
    raise GuardError(Finding("train-mode", message))


def check_policy_is_trained(
    engine: Engine,
    rollout: Rollout,
    index: np.ndarray,
    objective: Objective,
    targets: Mapping[str, Tensor],
    alerts: Alerts,
) -> None:
    """A loss whose policy term is detached still has the critic's graph, so it would train on in silence."""
    if type(objective) in OBJECTIVES.values():
        return
    twin = TorchEngine(engine.policy)
    with torch.no_grad():
        scores, slots = twin.scores(rollout, *twin.place(rollout, [index]))
    scores = PolicyScores(*(score.clone().requires_grad_() for score in scores))
    with torch.enable_grad():
        loss = TorchLoss(rollout, objective, targets)(scores, slots)
    if all(slope is None for slope in torch.autograd.grad(loss, [scores.log_prob, scores.outputs], allow_unused=True)):
        alerts.warn(
            "detached-graph",
            f"No gradient of {type(objective).__name__}.loss ({returning_line(type(objective).loss)}) reaches "
            "samples.log_prob or samples.outputs, so rewards cannot change what the policy does. Look for "
            ".detach(), or for old_log_prob in place of log_prob.",
        )


class StructureCheck:
    """An optimizer trains the parameters that it was made with, and a saved run's layers come from its settings."""

    def __init__(self, policy: nn.Module) -> None:
        self._policy, self._weights, self._layers = policy, dict(policy.named_parameters()), layers_of(policy)
        self._forms = list(map(_form, self._weights.values()))
        self._noted_are_savable = False
        self._note_members()

    def require_trainable(self) -> None:
        if list(map(_form, self._weights.values())) != self._forms:
            self._refuse_move()
        if self._members() == self._noted:  # Much quicker than walking the modules.
            return
        now = dict(self._policy.named_parameters())
        for name in self._weights | now:
            if now.get(name) is not self._weights.get(name):
                raise ConfigError(
                    f"The policy's parameter {name} was replaced, added or removed after the trainer was made, and "
                    f"the optimizer cannot follow. {ADVICE}"
                )
        self._note_members()

    def require_savable(self) -> None:
        if (is_as_noted := self._members() == self._noted) and self._noted_are_savable:
            return
        require_same_layers(self._policy, self._layers)
        self._noted_are_savable = is_as_noted

    def _refuse_move(self) -> None:
        for (name, weight), (dtype, device) in zip(self._weights.items(), self._forms, strict=True):
            if _form(weight) != (dtype, device):
                raise ConfigError(
                    f"The policy's {name} was {dtype} on {device}, and is now {weight.dtype} on {weight.device}. "
                    "Move it back to train on, or use a copy. Trainer takes device= and precision=."
                )

    def _note_members(self) -> None:
        self._modules = list(self._policy.modules())  # Kept alive, so that nothing else can take their ids.
        self._tables = [table for module in self._modules for table in (module._modules, module._parameters)]
        self._noted = self._members()
        self._noted_are_savable = False

    def _members(self) -> list[int]:
        return [id(member) for table in self._tables for member in table.values()]
