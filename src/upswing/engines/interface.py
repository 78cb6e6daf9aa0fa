"""What sources and learners ask of an engine. Rollouts and indexes are NumPy's, and results stay on its device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from upswing.compiler.program import Program
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy
from upswing.objectives.base import Objective

ADAM_BETAS, ADAM_EPS = (0.9, 0.999), 1e-5
SOAP_BETAS, SOAP_EPS = (0.9, 0.99), 1e-6


class Optimizer(NamedTuple):
    """How an engine steps: by Adam or by SOAP, and how much further in the critic's own weights."""

    soap: bool = False
    critic_factor: float = 1.0

    @property
    def betas(self) -> tuple[float, float]:
        return SOAP_BETAS if self.soap else ADAM_BETAS

    @property
    def eps(self) -> float:
        return SOAP_EPS if self.soap else ADAM_EPS

    def factor(self, weight: str) -> float:
        return self.critic_factor if weight.startswith(("critic.", "value_head.")) else 1.0


ADAM = Optimizer()


class Compiled(Protocol):
    """Acting with no Python between the steps. `groups` divide the envs among threads."""

    groups: Sequence[slice]

    def play(self, follows: Sequence[Program] = ()) -> None:
        """Act at every step, and then run that step of the program that follows, for each group."""


class Actor(Protocol):
    """Plays the steps of one rollout. `compiled` is known after `begin`."""

    compiled: Compiled | None

    def begin(self) -> None:
        """Take up the policy's weights and the rollout's `state` as they are now."""

    def act(self, t: int) -> None:
        """Write `action[t]` for row t."""

    def memory(self) -> list[np.ndarray]:
        """A copy of the memory after the last `act`."""

    def set_memory(self, state: Sequence[np.ndarray]) -> None:
        """Go on from another memory, as where players take turns in one row."""

    def end(self) -> list[np.ndarray]:
        """Finish writing `log_prob`, and return the memory after the last step."""


class Acting(Protocol):
    """What a collector asks of an engine."""

    policy: Policy

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> Actor:
        """`noise [T, B, A, action width + symbols]` draws the actions. Without it they are greedy."""


class Engine(Acting, Protocol):
    name: str
    bf16: bool

    def values(self, rollout: Rollout, index: np.ndarray) -> Tensor:
        """The critic's output along `index [steps, B, A]`, from the rollout's first state."""

    def log_probs(self, rollout: Rollout) -> Tensor:
        """`[T, B, A]`: the log-probabilities of the rollout's actions under the weights as they are now."""

    def fit(
        self,
        rollout: Rollout,
        minibatches: Sequence[np.ndarray],
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> Mapping[str, Tensor | float]:
        """Take an optimizer step on each index `[steps, n, A]`, down the mean of the objective's loss.

        `targets` are `[T, B, A, ...]`. It returns the means over all valid samples of `loss`, `entropy`, `kl` and what
        the loss logged, and the mean `grad_norm`. A gradient that is not finite moves nothing, and shows in that.
        """

    def exclusive(self) -> AbstractContextManager[None]:
        """A promise that nothing else changes the policy's modules or weights in the block, so one look will do."""

    def take_up_weights(self) -> None:
        """Call it after changing weights within that block all the same."""

    def snapshot(self) -> Callable[[], None]:
        """A function that puts the weights and the optimizer back as they are now."""

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        """A copy of the optimizer's state, in a form that either engine loads."""

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None: ...
