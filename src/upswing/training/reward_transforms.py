"""What changes a rollout's rewards before the objective sees them. Logged returns stay the env's own.

A reward transform takes the rollout's `Transitions` and gives its new rewards, `[T, B, A]`. One that has `state` and
`load_state` methods, or is a torch module, is saved with the run. The stock ones are here, and a user's follow them.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.base.errors import ConfigError, ShapeError
from upswing.engines.choice import engine_like
from upswing.engines.interface import Engine
from upswing.envs.rollout import Rollout
from upswing.objectives.base import Objective, RewardTransform
from upswing.objectives.samples import Transitions

FADE = 0.5  # The progress at which a bonus has fallen to nothing.
FEW_NUMBERS = 3  # So few real numbers get bins of half a deviation, and more of a whole one.
MOST_PULL = 5.0  # A move that was all but ruled out would otherwise swamp all rewards.


def reward_transforms(objective: Objective, engine: Engine) -> dict[str, RewardTransform]:
    """Those that the objective asks for, in order, each under the name that a checkpoint knows it by."""
    transforms: dict[str, RewardTransform] = {}
    if objective.team_reward:
        transforms["team_reward"] = TeamReward(objective.team_reward)
    if objective.first_visit_bonus:
        transforms["first_visit_bonus"] = FirstVisitBonus(objective.first_visit_bonus)
    if objective.sparse_bonus:
        transforms["sparse_bonus"] = FirstVisitBonus(objective.sparse_bonus, is_sparse=True)
    if objective.magnet_weight:
        transforms["magnet"] = Magnet(engine, objective.magnet_weight, objective.magnet_every)
    if objective.uniform_weight:
        transforms["uniform_pull"] = UniformPull(objective.uniform_weight)
    return transforms | {f"reward_transforms[{k}]": own for k, own in enumerate(objective.reward_transforms)}


def transformed(steps: Transitions, transforms: Mapping[str, RewardTransform]) -> Transitions:
    for name, transform in transforms.items():
        with torch.no_grad():
            reward = transform(steps)
        if not isinstance(reward, Tensor) or reward.shape != steps.valid.shape:
            found = f"the shape {list(reward.shape)}" if isinstance(reward, Tensor) else f"a {type(reward).__name__}"
            raise ShapeError(
                f"{name} returns {found}, but must return the new rewards: a tensor [T, B, A], which is "
                f"{list(steps.valid.shape)}."
            )
        reward = reward.detach().float()
        steps.reward = reward if steps.all_valid else reward.where(steps.valid, 0)
    return steps


def states_of(transforms: Mapping[str, Any]) -> dict[str, Any]:
    states = {}
    for name, transform in transforms.items():
        if hasattr(transform, "load_state"):
            states[name] = transform.state()
        elif isinstance(transform, torch.nn.Module):
            states[name] = transform.state_dict()
    return states


def load_states(transforms: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, transform in transforms.items():
        if hasattr(transform, "load_state"):
            transform.load_state(states[name])
        elif isinstance(transform, torch.nn.Module):
            transform.load_state_dict(states[name])


@dataclass
class TeamReward:
    """Moves each agent's reward by `share` of the way to the mean of those that are present."""

    share: float

    def __call__(self, steps: Transitions) -> Tensor:
        mean = steps.reward.sum(-1, keepdim=True) / steps.valid.sum(-1, keepdim=True).clamp(min=1)
        return (1 - self.share) * steps.reward + self.share * mean


@dataclass
class FirstVisitBonus:
    """Pays for exploring. Visits are counted within one rollout, so there is no state to save or to share out.

    With `is_sparse` it pays only in a rollout that teaches nothing, and counts real numbers by their bins.
    """

    weight: float
    is_sparse: bool = False

    def __call__(self, steps: Transitions) -> Tensor:
        if steps.progress >= FADE or (self.is_sparse and not teaches_nothing(steps.rollout)):
            return steps.reward
        weight = self.weight * (1 - steps.progress / FADE)
        return steps.reward + weight * steps.reward.new_tensor(first_visits(steps.rollout, binned=self.is_sparse))


class Magnet:
    """Pulls a player towards an earlier self, which lets self-play settle where it would otherwise circle.

    Each move pays `weight * (log magnet(a) - log policy(a))`, as in R-NaD (Perolat et al. 2022). The game with those
    rewards has one equilibrium, to which gradient steps converge. Moving the magnet there, `every` so many updates,
    leads to an equilibrium of the game itself.
    """

    def __init__(self, engine: Engine, weight: float, every: int) -> None:
        self._live, self._engine = engine.policy, engine_like(engine, copy.deepcopy(engine.policy))
        self._weight, self._every = weight, every

    def __call__(self, steps: Transitions) -> Tensor:
        if steps.updates % self._every == 0:
            self.load_state(self._live.state_dict())
        log_ratio = (steps.old_log_prob - self._engine.log_probs(steps.rollout)).where(steps.valid, 0)
        steps.log("magnet_kl", log_ratio)
        return steps.reward - self._weight * log_ratio.clamp(-MOST_PULL, MOST_PULL)

    def state(self) -> dict[str, Any]:
        return self._engine.policy.state_dict()

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._engine.policy.load_state_dict(state)


@dataclass
class UniformPull:
    """Pays `weight * (uniform(a) / policy(a) - 1)`.

    Its mean is 0, so values stay true, and its policy gradient is that of `-weight * KL(uniform || policy)`. A move
    that is worse by `gap` then keeps a chance of about `uniform(a) * weight / gap`, where an entropy bonus leaves it
    `exp(-gap / weight)`. So the other players go on learning their replies to it.
    """

    weight: float

    def __call__(self, steps: Transitions) -> Tensor:
        rollout, layout = steps.rollout, steps.rollout.actions
        if layout.real.stop > layout.real.start:
            raise ConfigError("uniform_weight needs discrete actions, and this env has a Box. Set it to 0.")
        legal, parts = rollout.legal[: rollout.steps], layout.logit_slices[1:] if layout.pairs else layout.logit_slices
        log_choices = sum(np.log(legal[..., logits].sum(-1).clip(1)) for logits in parts)
        odds = (-steps.old_log_prob - steps.reward.new_tensor(log_choices)).exp()
        return steps.reward + (self.weight * (odds - 1)).clamp(max=MOST_PULL)


def teaches_nothing(rollout: Rollout) -> bool:
    """Whether each step paid the same, and no end cost or saved any. Its advantages are then the critic's noise."""
    paid = rollout.reward[rollout.counted]
    return not (np.ptp(paid) or (paid[0] and rollout.terminated.any()))


def first_visits(rollout: Rollout, *, binned: bool = False) -> np.ndarray:
    """`[T, B, A]`: `1 / sqrt(n)` for a step to an observation that is new to its episode and that n episodes met.

    Other steps get 0, and then the mean is taken off, so that a long episode earns nothing by its length alone. An
    episode's last step gets 0.
    """
    led_to = slice(1, rollout.steps + 1)
    start = rollout.start[led_to]
    counts = rollout.counted & rollout.valid[led_to] & ~start
    episode = start.cumsum(0) * start[0].size + np.arange(start[0].size).reshape(start[0].shape)
    _, seen = np.unique(_fingerprints(rollout, led_to, binned)[counts], return_inverse=True)
    _, first = np.unique(episode[counts] * len(seen) + seen, return_index=True)

    earned, bonus = np.zeros(len(seen)), np.zeros(counts.shape, np.float32)
    earned[first] = np.bincount(seen[first])[seen[first]] ** -0.5
    bonus[counts] = earned - earned.sum() / max(1, len(earned))
    return bonus


def _fingerprints(rollout: Rollout, rows: slice, binned: bool) -> np.ndarray:
    """Equal for equal observations, whatever inputs were added to them."""
    layout, obs, pixels = rollout.observations, rollout.obs[rows], rollout.pixels[rows]
    real = obs[..., layout.discrete.stop : layout.previous_numbers.start]
    if binned:
        width = real.std((0, 1, 2)) / (2 if real.shape[-1] <= FEW_NUMBERS else 1)
        real = np.floor((real - real.mean((0, 1, 2))) / np.where(width > 0, width, 1)).astype(np.int32)
    rng, total = np.random.default_rng(0), np.zeros(obs.shape[:3], np.uint64)
    for part in (obs[..., : layout.agent_id.start], real, pixels):
        bits = part.view(f"u{part.itemsize}")
        total += np.einsum("...i,i", bits, rng.integers(2**64, size=part.shape[-1], dtype=np.uint64))
    return total
