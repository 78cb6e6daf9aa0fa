"""The objectives' settings. What each one does with them is in `upswing.objectives`."""

from dataclasses import dataclass
from typing import ClassVar

from upswing.config.fields import option, validate


def _lr(default: float) -> float:
    return option(default, "Adam's step size at the start of training.", above=0)


def _gamma() -> float:
    return option(0.99, "The discount on each later step's reward.", at_least=0, at_most=1)


def _lam(default: float) -> float:
    return option(default, "Lambda: 0 trusts the critic at once, 1 waits for real rewards.", at_least=0, at_most=1)


def _minibatches(default: int) -> int:
    return option(default, "Parts that a rollout is split into, one optimizer step each.", at_least=1)


def _entropy_weight(default: float) -> float:
    return option(default, "The weight of the entropy bonus.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class _Shared:
    default_rollout_steps: ClassVar[int] = 128

    value_weight: float = option(0.5, "The weight of the critic's squared error.", at_least=0)
    max_grad_norm: float = option(0.5, "A longer gradient is scaled down to this norm.", above=0)
    anneal_to: float = option(0.1, "The share of lr left when annealing ends; 1 keeps lr constant.", at_least=0)
    anneal_steps: int | None = option(None, "Steps that annealing takes; by default the first target.", at_least=1)
    normalize_returns: bool = option(True, "Divide rewards by the running size of the discounted return.")
    team_reward: float = option(0.0, "In a team: 0 trains on own reward, 1 on the mean.", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True)
class PPO(_Shared):
    """Proximal policy optimisation: several passes over each rollout, with a clipped probability ratio."""

    lr: float = _lr(1e-3)
    gamma: float = _gamma()
    lam: float = _lam(0.95)
    epochs: int = option(10, "Passes over each rollout.", at_least=1)
    minibatches: int = _minibatches(8)
    clip: float = option(0.2, "How far a probability ratio may move from 1 and still earn more.", above=0)
    entropy_weight: float = _entropy_weight(0.0)


@dataclass(frozen=True)
class IMPALA(_Shared):
    """One pass over each rollout with V-trace, which corrects for a policy that has moved since it acted."""

    default_rollout_steps: ClassVar[int] = 16

    lr: float = _lr(2e-3)
    gamma: float = _gamma()
    upgo_weight: float = option(0.0, "The weight of the UPGO term, added to V-trace's policy loss.", at_least=0)
    lam: float = _lam(1.0)
    rho_max: float = option(1.0, "The cap on the probability ratio that weighs a step's error.", above=0)
    c_max: float = option(1.0, "The cap on the probability ratio that carries the trace.", at_least=0)
    minibatches: int = _minibatches(1)
    standardize: bool = option(True, "Give each rollout's advantages mean 0 and deviation 1.")
    entropy_weight: float = _entropy_weight(0.003)


@dataclass(frozen=True)
class AWR(_Shared):
    """Advantage-weighted regression: imitate replayed actions, the more the better they turned out."""

    lr: float = _lr(1e-3)
    gamma: float = _gamma()
    beta: float = option(1.0, "The temperature of the weights; lower favours the best actions more.", above=0)
    lam: float = _lam(0.95)
    max_weight: float = option(20.0, "The cap on a sample's weight.", above=0)
    replay_steps: int = option(8192, "Steps that the replay holds, rounded up to whole rollouts.", at_least=1)
    batches: int = option(64, "Optimizer steps after each rollout.", at_least=1)
    batch_size: int = option(256, "Replayed steps in each optimizer step.", at_least=1)
    entropy_weight: float = _entropy_weight(0.0)


@dataclass(frozen=True)
class Reinforce(_Shared):
    """The plain policy gradient: one pass, Monte Carlo returns, and the critic as a baseline."""

    lr: float = _lr(2e-3)
    gamma: float = _gamma()
    minibatches: int = _minibatches(4)
    entropy_weight: float = _entropy_weight(0.0)


Objective = PPO | IMPALA | AWR | Reinforce
OBJECTIVES: dict[str, type[Objective]] = {"ppo": PPO, "impala": IMPALA, "awr": AWR, "reinforce": Reinforce}


def objective_name(objective: Objective) -> str:
    """Its name on the command line and in a run's config."""
    return next(name for name, kind in OBJECTIVES.items() if isinstance(objective, kind))
