"""A copy of a rollout, for a user to look at."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from upswing.envs.rollout import Rollout
from upswing.nn.nesting import nested_actions, nested_observations


@dataclass(frozen=True)
class RolloutView:
    """T steps of B envs with A agents, each `[T, B, A, ...]`, named as in `Transitions`. Rewards are the env's own."""

    observation: Any
    action: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    log_prob: Tensor  # When acting.
    fields: dict[str, Tensor]

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        copies = {name: torch.tensor(array[: rollout.steps]) for name, array in rollout.record.items()}
        return cls(
            nested_observations(rollout.observations, copies["obs"], copies["pixels"]),
            nested_actions(rollout.actions, copies["action"]),
            **{name: copies[name] for name in ("reward", "terminated", "truncated", "valid", "log_prob")},
            fields={name: copies[name] for name in rollout.fields},
        )
