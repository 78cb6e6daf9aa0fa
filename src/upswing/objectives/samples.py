"""What an objective is given: a rollout's transitions for its targets, and a minibatch's samples for its loss."""

import difflib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, ShapeError
from upswing.base.sites import users_line
from upswing.base.tensors import is_constant_array
from upswing.compiler.kernels.samples import standardize
from upswing.compiler.kernels.scan import MAX_LOG_RATIO
from upswing.compiler.torch_frontend.scan import is_recording
from upswing.envs.rollout import Rollout
from upswing.losses.weights import ROUNDING, standardized

RULED_OUT = -1000.0  # An illegal choice's logit. Its probability is exactly 0, and its square is still finite.


class Targets(dict[str, Tensor]):
    """A dict that names the line which asks for what it does not have."""

    def __missing__(self, name: str) -> NoReturn:
        close = difflib.get_close_matches(str(name), self, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "Return it from the objective's `targets`."
        raise ConfigError(
            f"The loss asks for the target {name!r} ({users_line()}), but the targets are "
            f"{', '.join(map(repr, self)) or 'none'}. {hint}"
        )


@dataclass(kw_only=True)
class _Steps:
    """`read` gives what is computed only if it is asked for, by name."""

    read: Callable[[Any], Any] = field(repr=False)
    logged: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @cached_property
    def observation(self) -> Any:
        """As the env gave it and nested as its space is: float32 for a Box, int64 for the rest."""
        return self.read("observation")

    @cached_property
    def action(self) -> Any:
        """As the policy drew it: a choice is an int64 from 0, and a bounded Box counts as [-1, 1], unclipped."""
        return self.read("action")

    @cached_property
    def legal(self) -> Tensor:
        """`[..., logits]`: true for each choice that the env allowed."""
        return self.read("legal")

    def log(self, name: str, value: Tensor | float) -> None:
        """Add the mean of `value` to the update's metrics."""
        try:
            self.logged[str(name)] = torch.as_tensor(value).detach().float()
        except (TypeError, ValueError, RuntimeError):
            raise ShapeError(f"log takes a tensor or a number, not {value!r:.80} ({users_line()}).") from None


@dataclass
class Transitions(_Steps):
    """T steps of B envs with A agents, each `[T, B, A]`. `*steps` gives the first five, as the estimators take them.

    Rewards and values are in the critic's units. `next_value` is that of the observation which the step really led
    to. Where `valid` is false there was no step, as for an absent agent, and the reward is 0.
    """

    reward: Tensor
    value: Tensor
    next_value: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    old_log_prob: Tensor  # When acting.
    fields: dict[str, Tensor]  # Whatever else the source recorded.
    reward_unit: Tensor  # What a reward of 1 here is in the env's own units.
    progress: float  # Of the schedules, from 0 to 1.
    updates: int  # Before this one.
    rollout: Rollout = field(repr=False)
    all_valid: bool = field(repr=False)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.reward, self.value, self.next_value, self.terminated, self.truncated))

    @cached_property
    def log_prob(self) -> Tensor:
        """Under the weights as they are now. It costs a pass over the rollout."""
        return self.read("log_prob")

    def info(self, name: str) -> Tensor:
        """The number of this name in each step's info, in the env's units, and 0 where there was none."""
        return cast(Tensor, self.read(("info", name)))

    def mean(self, x: Tensor) -> Tensor:
        """The mean of `x [T, B, A]` over the valid steps."""
        return x.mean() if self.all_valid else x.where(self.valid, 0).sum() / self.valid.sum()

    def standardize(self, x: Tensor) -> Tensor:
        """`x [T, B, A]` with mean 0 and deviation 1 over the valid steps, and 0 elsewhere."""
        if is_recording() or not (x.dtype == torch.float32 and x.shape == self.valid.shape and is_constant_array(x)):
            return standardized(x, None if self.all_valid else self.valid)
        out = np.empty(x.shape, np.float32)
        standardize(x.numpy(force=True).ravel(), self.valid.numpy().ravel(), ROUNDING, out.ravel())
        return torch.from_numpy(out)

    def log(self, name: str, value: Tensor | float) -> None:
        """Add the mean of `value` to the update's metrics: over the valid steps, if it is `[T, B, A]`."""
        super().log(name, value)
        value = self.logged[str(name)]
        self.logged[str(name)] = self.mean(value) if value.shape == self.valid.shape else value.mean()


@dataclass
class Samples(_Steps):
    """N valid steps, in any order. The first three are `[N]`, and carry gradients, as `outputs` does."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    outputs: Tensor  # [N, logits + means]. An illegal choice's logit is the constant -1000.
    old_log_prob: Tensor  # [N], when acting.
    targets: Targets  # Each [N, ...].

    @property
    def overshoot(self) -> Tensor:
        """`[N]`: the sum of the squared distances by which means lie past their Box's bounds."""
        parts = ((self.outputs[:, means].abs() - 1).clamp(min=0).square().sum(-1) for means in self.read("bounded"))
        return sum(parts, torch.zeros_like(self.value))

    @property
    def ratio(self) -> Tensor:
        """`[N]`: the action's probability now over that when acting, capped so that it cannot overflow."""
        return (self.log_prob - self.old_log_prob).clamp(max=MAX_LOG_RATIO).exp()
