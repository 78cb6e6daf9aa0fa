"""What all objectives share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from upswing.base.errors import ConfigError
from upswing.base.overrides import Overrides
from upswing.base.settings import checked, option
from upswing.objectives.minibatches import Passes, Replayed

if TYPE_CHECKING:
    from torch import Tensor

    from upswing.objectives.samples import Samples, Transitions

ScheduleName = Literal["linear", "cosine", "constant"]
Schedule = ScheduleName | Callable[[float], float]
RewardTransform = Callable[[Any], Any]  # From a rollout's `Transitions` to its new rewards.
FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
    "constant": lambda _: 0,
}
MIN_STD_FALL, SHORTEST_HORIZON = 6, 20
CORRELATED_SHARE = 0.2  # Of the schedule. Noise that lasts finds a way to move, and then only blurs the gradient.
LR_PAST_THE_END = 0.1  # The share of lr for steps beyond a schedule that falls to 0, since they would be wasted.


@dataclass(frozen=True, kw_only=True)
class Objective(Overrides, ABC):
    """Settings, and two methods in plain torch. Subclass it, or any stock objective, as a frozen dataclass.

    It changes only the settings that it names, in the call or as a subclass's defaults. The others come from the
    task's preset, or for PPO from the recipe. A named schedule falls to `anneal_to` of its start. A callable one takes
    the progress, from 0 to 1, and gives the factor.
    """

    default_rollout_steps: ClassVar[int] = 128
    tolerates_lag: ClassVar[bool] = False  # Whether workers may play on, with older weights, while it learns.

    lr: float = option(1e-3, "The step size at the start of training.", above=0)
    gamma: float = option(0.99, "The discount on each later step's reward.", at_least=0, at_most=1)
    epochs: int = option(1, "Passes over each rollout.", at_least=1)
    minibatches: int = option(4, "Parts that a rollout is split into, one optimizer step each.", at_least=1)
    entropy_weight: float = option(0.0, "The weight of the entropy bonus.", at_least=0)
    value_weight: float = option(0.5, "The weight of the critic's squared error.", at_least=0)
    max_grad_norm: float = option(0.5, "A longer gradient is scaled down to this norm.", above=0)
    max_kl: float | None = option(None, "Redo, with a lower lr, an update that moves the policy further.", above=0)
    anneal_to: float = option(0.1, "The share that is left when a schedule ends; 1 keeps it constant.", at_least=0)
    anneal_steps: int | None = option(None, "Steps that schedules take; by default up to the target.", at_least=1)
    lr_schedule: Schedule = option("linear", "How lr falls.")
    entropy_schedule: Schedule = option("constant", "How entropy_weight falls.")
    horizon_growth: float = option(1.0, "The factor by which 1 / (1 - gamma) grows over the schedule.", at_least=1)
    normalize_returns: bool = option(True, "Divide rewards by the running size of the discounted return.")
    first_visit_bonus: float = option(
        0.0, "A reward for rare observations, gone halfway through the schedule.", at_least=0
    )
    sparse_bonus: float = option(
        0.0, "The same, only where all steps pay alike; later, such rollouts take no step.", at_least=0
    )
    team_reward: float = option(0.0, "In a team: 0 trains on own reward, 1 on the mean.", at_least=0, at_most=1)
    magnet_weight: float = option(0.0, "In a game: the pull towards an earlier self, so that play settles.", at_least=0)
    magnet_every: int = option(100, "Updates after which that earlier self is replaced.", at_least=1)
    uniform_weight: float = option(0.0, "A pull towards uniform choices, so that none dies out.", at_least=0)
    reward_transforms: tuple[RewardTransform, ...] = option((), "Your own functions from `steps` to new rewards.")
    optimizer: Literal["adam", "soap"] = option("adam", "SOAP learns more from each sample, and its steps cost more.")
    critic_lr_factor: float = option(1.0, "The critic's own weights step this many times as far.", above=0)
    center_values: bool = option(False, "Solve for the critic's offset, and make its targets' deviation its unit.")
    episodes_in_view: float | None = option(
        None, "Keep the horizon within one mean episode at first, and this many at last.", at_least=1
    )
    bounds_weight: float = option(0.0, "A pull on means that lie past a Box's bounds, where none learns.", at_least=0)
    min_std: float | None = option(None, "The least noise in real actions; it falls to a sixth on schedule.", above=0)
    noise_correlation: float = option(
        0.0, "Of real actions' noise with that of the step before; gone after a fifth.", at_least=0, below=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind in type(self).__mro__:
            if "__dataclass_fields__" not in vars(kind) and (lost := vars(kind).keys() & vars(self).keys()):
                raise ConfigError(
                    f"{kind.__name__} sets {min(lost)}, but is no dataclass, so the default of its base would be used. "
                    "Put @dataclass(frozen=True) above the class, and give the setting a type."
                )

    @abstractmethod
    def targets(self, steps: Transitions) -> dict[str, Tensor]:
        """Tensors `[T, B, A, ...]` for `loss` to use. It runs once a rollout, without gradients."""

    @abstractmethod
    def loss(self, samples: Samples) -> Tensor:
        """`[N]`: the whole loss of each sample. Upswing averages it."""

    def draw(self) -> Passes | Replayed:
        """How the samples of one update are drawn."""
        return Passes(self.epochs, self.minibatches)

    def total(self, samples: Samples, policy_loss: Tensor, value_loss: Tensor | None = None) -> Tensor:
        """The usual sum of three terms, each `[N]`. The critic's is by default its squared error on `"return"`."""
        if value_loss is None:
            value_loss = (samples.value - samples.targets["return"]).square()
        samples.log("policy_loss", policy_loss)
        samples.log("value_loss", value_loss)
        loss = policy_loss + self.value_weight * value_loss - self.entropy_weight * samples.entropy
        return loss + self.bounds_weight * samples.overshoot if self.bounds_weight else loss

    def factor(self, name: Literal["lr_schedule", "entropy_schedule"], progress: float) -> float:
        """What a schedule multiplies its setting by, at a `progress` from 0 to 1."""
        if callable(schedule := getattr(self, name)):
            factor = float(checked(f"What {name} returns for {progress:g}", schedule(progress), float, at_least=0))
        else:
            factor = 1 - FALLS[schedule](progress) * (1 - self.anneal_to)
        if name == "lr_schedule" and progress == 1 and factor == 0:
            return LR_PAST_THE_END
        return factor

    @property
    def scheduled(self) -> tuple[str, ...]:
        """The settings that `targets` and `loss` see change from one update to the next."""
        changes = {
            "entropy_weight": self.entropy_schedule != "constant",
            "gamma": self.horizon_growth > 1 or self.episodes_in_view is not None,
        }
        return tuple(name for name in changes if changes[name])

    def std_floor(self, progress: float) -> float | None:
        return self.min_std and self.min_std / MIN_STD_FALL**progress

    def correlation(self, progress: float) -> float:
        return self.noise_correlation * max(0.0, 1 - progress / CORRELATED_SHARE)

    def at(self, progress: float, episode_length: float = math.inf) -> Self:
        """The objective with its scheduled settings as they are at a `progress` from 0 to 1."""
        if not self.scheduled:
            return self
        in_view = self.episodes_in_view
        longest = max(episode_length, SHORTEST_HORIZON) * in_view**progress if in_view else math.inf
        now = {
            "entropy_weight": self.entropy_weight * self.factor("entropy_schedule", progress),
            "gamma": 1 - max((1 - self.gamma) / self.horizon_growth**progress, 1 / longest),
        }
        return self.with_settings(**{name: now[name] for name in self.scheduled})


def lam_option(default: float) -> float:
    return option(default, "Lambda: 0 trusts the critic at once, 1 waits for real rewards.", at_least=0, at_most=1)
