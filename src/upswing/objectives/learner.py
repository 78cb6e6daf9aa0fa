"""What every objective does with a rollout: value it, set its targets, and descend."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from upswing.base.guards import require_finite
from upswing.config.objectives import Objective
from upswing.data.replay import Replay
from upswing.data.rollout import Rollout
from upswing.engines import loss as layout
from upswing.engines.interface import Engine
from upswing.engines.loss import Loss, weighted_log_prob
from upswing.kernels.compile import Kernel
from upswing.kernels.samples import moments
from upswing.losses.weights import ROUNDING


class Transitions(NamedTuple):
    """The first five arguments of every return estimator, each `[T, B, A]`, in the critic's units."""

    reward: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Learner:
    """`lr` is the step size of the moment. `metrics` describes the update in progress, or the last."""

    def __init__(self, engine: Engine, config: Objective, rng: np.random.Generator) -> None:
        self.engine, self.config, self.rng, self.lr = engine, config, rng, config.lr
        self.metrics: dict[str, float] = {}
        self.replay: Replay | None = None
        self._losses: dict[tuple[Kernel, int], Loss] = {}

    def transitions(self, rollout: Rollout) -> Transitions:
        """The rollout as the critic sees it now."""
        index, place = rollout.with_final_observations()
        values = self.engine.values(rollout, index)
        require_finite(values, lambda value, at: f"The critic's output is {value} {_locate(rollout, index[at])}.")
        if len(index) == rollout.steps + 1:
            value, next_value = values[:-1], values[1:]
        else:
            env = np.arange(rollout.envs)
            value, next_value = values[place, env], values[place + 1, env]

        reward = rollout.reward
        if share := self.config.team_reward:
            reward, counted = np.where(rollout.counted, reward, 0), rollout.counted.sum(-1, keepdims=True)
            reward = (1 - share) * reward + share * reward.sum(-1, keepdims=True) / np.maximum(counted, 1)
        reward = (reward / self.engine.policy.return_scale.item()).astype(np.float32)
        return Transitions(reward, value, next_value, rollout.terminated, rollout.truncated)

    def standardize(self, rollout: Rollout, advantage: np.ndarray) -> np.ndarray:
        """`standardized` over the whole rollout, so that no minibatch is too small to be measured."""
        mean, deviation = _mean_and_deviation(advantage, rollout.counted)
        if deviation <= ROUNDING * abs(mean):
            return np.zeros_like(advantage)
        return np.where(rollout.counted, (advantage - mean) / deviation, 0)

    def fit(
        self,
        rollout: Rollout,
        minibatches: Iterable[np.ndarray],
        *,
        weight: np.ndarray,
        value: np.ndarray,
        value_target: np.ndarray,
        policy_term: Kernel = weighted_log_prob,
        clip: float = 0.0,
    ) -> None:
        """Take an optimizer step on each minibatch. `value`, the critic's output before them, is only reported on."""
        counted, config = rollout.counted, self.config
        if (policy_term, counted.size) not in self._losses:
            settings = config.value_weight, config.entropy_weight, clip
            self._losses[policy_term, counted.size] = Loss(policy_term, counted.size, *settings)
        loss = self._losses[policy_term, counted.size]
        for column, array in enumerate((counted, rollout.log_prob, weight, value_target)):
            loss.targets[:-1, column] = array.ravel()

        flags, norms = None if counted.all() else counted.ravel(), []
        try:
            for index in minibatches:
                loss.settings[layout.SHARE] = 1 / (index.size if flags is None else np.count_nonzero(flags[index]))
                norms.append(self.engine.descend(rollout, index, loss, self.lr))
        finally:
            means = loss.take_means()
            if norms:
                self.metrics |= means | {"grad_norm": sum(norms) / len(norms)}
        self.metrics["explained_variance"] = _explained(value, value_target, counted)


def _locate(rollout: Rollout, slot: np.ndarray) -> str:
    row, b, a = map(int, np.unravel_index(slot, rollout.slots.shape))
    return rollout.at_row(row, b, a) if row <= rollout.steps else rollout.at_step(row - rollout.final(0), b, a)


def _mean_and_deviation(x: np.ndarray, counted: np.ndarray) -> tuple[float, float]:
    mean, variance = moments(x.reshape(-1, 1), counted.ravel()).ravel().tolist()
    return mean, variance**0.5


def _explained(value: np.ndarray, target: np.ndarray, counted: np.ndarray) -> float:
    spread, missed = (_mean_and_deviation(x, counted)[1] for x in (target, target - value))
    return 1 - (missed / spread) ** 2 if spread else 0.0
