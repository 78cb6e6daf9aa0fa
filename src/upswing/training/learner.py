"""One policy's update: from a rollout, through the objective's targets and the engine, to metrics."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from upswing.base.findings import Finding
from upswing.data.draws import Epochs
from upswing.data.replay import Replay
from upswing.data.rollout import Rollout
from upswing.engines.interface import Engine
from upswing.engines.torch.transfers import read_numbers
from upswing.objectives import Objective
from upswing.training.blame import blame, check_policy_is_trained
from upswing.training.guards import Health, check_rescoring, policy_shift
from upswing.training.layers import SameLayers
from upswing.training.magnet import Magnet, pull_to_uniform
from upswing.training.normalisers import Normalisers
from upswing.training.novelty import FADE, first_visits
from upswing.training.targets import explained_variance, targets_of, transitions

SHIFT_PERIOD = 32  # Measuring how far an update moved the policy takes a pass, so it is done only this often.


class Learner:
    """`rollout` is the one that its source fills, again and again."""

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        rollout: Rollout,
        rng: np.random.Generator,
        health: Health | None = None,
    ) -> None:
        self.engine, self.policy, self.objective, self._rng = engine, engine.policy, objective, rng
        self.normalisers, self.health = Normalisers(self.policy, rollout), health or Health()
        self.rollout, capacity = rollout, objective.draw().replay_steps
        self._replay = Replay(self.policy, rollout, capacity) if capacity else None
        self.layers = SameLayers(self.policy)
        self._magnet = Magnet(engine) if objective.magnet_weight else None

    def update(self, rollout: Rollout, done: float, earlier: int, *, on_policy: bool = True) -> dict[str, float]:
        """Learn from `rollout`, or change no weight and raise.

        `done` is the share of the schedules that has passed, and `earlier` the number of updates before this one.
        `on_policy` says that the policy, as it is now or nearly, drew the rollout's actions.
        """
        objective = self.objective
        lr = objective.lr * objective.factor("lr_schedule", done)
        if not rollout.counted.any():
            return {"lr": lr}
        if (factor := objective.factor("entropy_schedule", done)) != 1:
            objective = objective.with_settings(entropy_weight=objective.entropy_weight * factor)
        grown = objective  # The loss is not given this one, or the native engine would record it anew at each update.
        if (growth := objective.horizon_growth**done) > 1:
            grown = objective.with_settings(gamma=1 - (1 - objective.gamma) / growth)
        if earlier == 0 and on_policy:
            check_rescoring(self.engine, rollout)
        if objective.normalize_returns:
            self.normalisers.see_rewards(rollout, grown.gamma)

        samples = self._replay.add(rollout) if self._replay else rollout
        restore = self.engine.snapshot()
        try:
            with rollout.frozen(), samples.frozen():
                steps = transitions(self.engine, samples, objective.team_reward)
                if (bonus := objective.first_visit_bonus * (1 - done / FADE)) > 0:
                    steps.reward += bonus * steps.reward.new_tensor(first_visits(samples))
                if self._magnet:
                    self._magnet.pull(steps, samples, objective, earlier)
                if objective.uniform_weight:
                    pull_to_uniform(steps, samples, objective.uniform_weight)
                targets = targets_of(grown, steps)
                epochs = objective.draw().indexes(samples, self._rng)
                if earlier == 0:
                    check_policy_is_trained(self.engine, samples, epochs[0][0], objective, targets, self.health.alerts)
                numbers = {**steps.logged, **self._fit(samples, epochs, objective, targets, lr)}
                if (returns := targets.get("return")) is not None and returns.shape == steps.value.shape:
                    numbers["explained_variance"] = explained_variance(steps, returns)
                if (log_std := self.policy.action_head.log_std) is not None:
                    numbers["action_std"] = log_std.detach().max().exp()
                if on_policy and (earlier < 2 or earlier % SHIFT_PERIOD == 0):
                    numbers["$shift"] = policy_shift(self.engine, rollout)
                metrics = read_numbers(numbers)
                if "$shift" in metrics:
                    self.health.see_shift(metrics.pop("$shift"), lr)
                if not math.isfinite(metrics["grad_norm"] + metrics["loss"]):
                    restore()
                    blame(self.engine, samples, epochs, objective, targets, lr)
        except BaseException:
            restore()
            raise
        if self.policy.network.normalize_observations:
            self.normalisers.see_observations(rollout)
        if objective.entropy_schedule != "constant":
            metrics["entropy_weight"] = objective.entropy_weight
        if objective.horizon_growth > 1:
            metrics["gamma"] = grown.gamma
        return {"lr": lr} | metrics

    def for_acting(self) -> dict[str, Any]:
        """The part of `state` that acting and exporting need. `masked` says whether the env has ever given a mask."""
        self.layers.require_trainable()
        self.layers.require_savable()
        return {"policy": self.policy.state_dict(), "masked": self.rollout.masked}

    def state(self) -> dict[str, Any]:
        return self.for_acting() | {
            "optimizer": self.engine.state(),
            "normalisers": self.normalisers.state(),
            "replay": self._replay and self._replay.state(),
            "magnet": self._magnet and self._magnet.state(),
            "health": self.health.state(),
            "findings": [dataclasses.asdict(finding) for finding in self.health.alerts.findings],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """All but the weights."""
        self.engine.load_state(state["optimizer"])
        self.normalisers.load_state(state["normalisers"])
        if self._replay and state["replay"]:
            self._replay.load_state(state["replay"])
        if self._magnet:
            self._magnet.load_state(state["magnet"])
        self.health.load_state(state["health"])
        self.health.alerts.findings[:] = [Finding(**finding) for finding in state["findings"]]
        self.rollout.masked |= state["masked"]

    def _fit(
        self, rollout: Rollout, epochs: Epochs, objective: Objective, targets: Mapping[str, Tensor], lr: float
    ) -> Mapping[str, Any]:
        target_kl = objective.draw().target_kl
        if target_kl is None:
            return self.engine.fit(rollout, [index for epoch in epochs for index in epoch], objective, targets, lr)
        means: list[dict[str, float]] = []
        for epoch in epochs:
            means.append(read_numbers(self.engine.fit(rollout, epoch, objective, targets, lr)))
            if not means[-1]["kl"] <= target_kl:
                break
        names = dict.fromkeys(name for each in means for name in each)
        logged = {name: [each[name] for each in means if name in each] for name in names}
        return {name: sum(values) / len(values) for name, values in logged.items()} | {"epochs": len(means)}
