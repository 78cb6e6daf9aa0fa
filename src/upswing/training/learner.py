"""One policy's update: from a rollout, through the objective's targets and the engine, to metrics."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from upswing.base.findings import Finding
from upswing.base.tensors import is_constant_array
from upswing.engines.interface import Engine
from upswing.engines.torch.transfers import read_numbers
from upswing.envs.protocol import mean_numbers
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy
from upswing.objectives import OBJECTIVES, Objective
from upswing.objectives.minibatches import Minibatches
from upswing.objectives.samples import Transitions
from upswing.training.centring import Centring
from upswing.training.compiled_targets import CompiledTargets
from upswing.training.guards.kl_limit import KLLimit, divergence
from upswing.training.guards.non_finite import explain_non_finite
from upswing.training.guards.policy import StructureCheck, check_policy_is_trained, check_rescoring
from upswing.training.guards.stalls import HealthMonitor
from upswing.training.limits import Lagrangian
from upswing.training.normalisers import Normalisers
from upswing.training.reward_transforms import (
    FADE,
    load_states,
    reward_transforms,
    states_of,
    teaches_nothing,
    transformed,
)
from upswing.training.targets import estimates, transitions

LENGTH_MEMORY = 0.98  # The share of the counts of steps and of episodes that outlasts an update.
LARGEST_EXPONENT = 88  # Past it, `exp` overflows in float32.


class Batch(NamedTuple):
    """What one update learns from. `steps.rollout` is the newest rollout, or the replay that holds it."""

    objective: Objective
    steps: Transitions
    targets: Mapping[str, Tensor]
    metrics: Mapping[str, Tensor | float]  # Those that came with the targets.
    minibatches: Minibatches
    offset: Tensor | None = None  # What the values of `steps` have been shifted by, and the critic's have not.


class Learner:
    """`rollout` is the one that its source fills, again and again.

    It is `on_policy` if the policy, as it is now or nearly, draws the actions. They may be recorded ones instead.
    """

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        rollout: Rollout,
        rng: np.random.Generator,
        health: HealthMonitor | None = None,
        *,
        on_policy: bool = True,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        self.lagrangian = Lagrangian(limits) if limits else None
        self.engine, self.policy, self._rng = engine, engine.policy, rng
        self.take_up(objective)
        self.rollout, self.on_policy = rollout, on_policy
        self.normalisers, self.health = Normalisers(self.policy, rollout), health or HealthMonitor()
        self.structure = StructureCheck(self.policy)
        capacity = objective.draw().replay_steps
        self._replay = ReplayBuffer(self.policy, rollout, capacity) if capacity else None
        self._kl_limit = KLLimit(objective.max_kl, self.health.alerts)
        self._estimates = CompiledTargets() if engine.name == "native" else estimates
        self._log_std = self.policy.action_head.log_std
        self.centring, self._counts = Centring(self.policy), np.zeros(2)

    def take_up(self, objective: Objective) -> None:
        """Before the first update, the recipe may still change its settings."""
        self.objective, self._reward_transforms = objective, reward_transforms(objective, self.engine)
        if self.lagrangian:
            self._reward_transforms["limits"] = self.lagrangian

    @property
    def runs_users_code(self) -> bool:
        """Whether an update calls any of the user's functions, other than the policy."""
        objective = self.objective
        has_schedule = callable(objective.lr_schedule) or callable(objective.entropy_schedule)
        return type(objective) not in OBJECTIVES.values() or bool(objective.reward_transforms) or has_schedule

    def update(self, progress: float, updates: int, *, lr: float | None = None) -> dict[str, float]:
        """Learn from the rollout, or change no weight and raise. `updates` came before this one."""
        rollout = self.rollout
        objective = self.objective.at(progress, self._episode_length())
        lr = lr or objective.lr * objective.factor("lr_schedule", progress)
        if not np.count_nonzero(rollout.counted):
            return {"lr": lr}
        if objective.sparse_bonus and progress >= FADE and not self.lagrangian and teaches_nothing(rollout):
            lr = 0.0  # A solved task would drift on the critic's noise, with too little time left to recover.
        centres = objective.center_values and not self.centring.is_frozen
        if objective.normalize_returns and not (objective.center_values and self.centring.seen):
            self.normalisers.see_rewards(rollout, objective.gamma)

        samples = self._replay.add(rollout) if self._replay else rollout
        undo = self.engine.snapshot()
        try:
            with rollout.frozen(), samples.frozen():
                steps = transformed(transitions(self.engine, samples, progress, updates), self._reward_transforms)
                offset = self.centring.centre(steps, objective.gamma) if centres else None
                estimated = self._estimates(objective, steps)
                batch = Batch(objective, steps, *estimated, objective.draw().indexes(samples, self._rng), offset)
                if updates == 0:
                    self._check_first(batch)
                metrics = self._fit_within_limit(batch, lr, undo)
        except BaseException:
            undo()
            raise

        returns = batch.targets.get("return", steps.value)
        if centres and objective.normalize_returns and returns.shape == steps.value.shape and rollout.reward.any():
            self.centring.rescale(steps, returns)
        if (floor := objective.std_floor(progress)) and self._log_std is not None and self._log_std.requires_grad:
            self._log_std.detach().clamp_(min=math.log(floor))
        if self.policy.network.normalize_observations:
            self.normalisers.see_observations(rollout, updates)
        self.normalisers.see_entities(rollout)
        return metrics | {name: getattr(objective, name) for name in objective.scheduled}

    def for_acting(self) -> dict[str, Any]:
        """The part of `state` that acting and exporting need. `masked` says whether the env has ever given a mask."""
        self.structure.require_trainable()
        self.structure.require_savable()
        return {"policy": self.policy.state_dict(), "masked": self.rollout.masked}

    def state(self) -> dict[str, Any]:
        return self.for_acting() | {
            "optimizer": self.engine.state(),
            **self.scales(),
            "counts": self._counts,
            "replay": self._replay and self._replay.state(),
            **states_of(self._reward_transforms),
            "lr_factor": self._kl_limit.factor,
            "frozen": [name for name, weight in self.policy.named_parameters() if not weight.requires_grad],
            "health": self.health.state(),
            "findings": [dataclasses.asdict(finding) for finding in self.health.alerts.findings],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """All but the weights."""
        self.engine.load_state(state["optimizer"])
        self.load_scales(state)
        self._counts[:] = state.get("counts", 0)
        if self._replay and state["replay"]:
            self._replay.load_state(state["replay"])
        load_states(self._reward_transforms, state)
        self._kl_limit.factor = state.get("lr_factor", 1.0)
        if "frozen" in state:
            for name, weight in self.policy.named_parameters():
                weight.requires_grad_(name not in state["frozen"])
        self.health.load_state(state["health"])
        self.health.alerts.findings[:] = [Finding(**finding) for finding in state["findings"]]
        self.rollout.masked |= state["masked"]

    def scales(self) -> dict[str, Any]:
        """The statistics that inputs and values are scaled by."""
        return {"normalisers": self.normalisers.state(), "centring": self.centring.state()}

    def load_scales(self, state: Mapping[str, Any], **changes: Any) -> None:
        if "normalisers" not in state:
            self.normalisers.take_from_policy()
            return
        self.normalisers.load_state(state["normalisers"] | changes)
        if "centring" in state:
            self.centring.load_state(state["centring"])

    def _episode_length(self) -> float:
        """The recent mean, with this rollout. Until episodes end, it is the length that they have reached."""
        if not self.objective.episodes_in_view:
            return math.inf
        rollout = self.rollout
        self._counts = LENGTH_MEMORY * self._counts + [*map(np.count_nonzero, (rollout.stepped, rollout.ended))]
        return float(self._counts[0] / max(self._counts[1], rollout.envs))

    def _check_first(self, batch: Batch) -> None:
        if self.on_policy:
            check_rescoring(self.engine, self.rollout)
        samples, index = batch.steps.rollout, batch.minibatches[0]
        check_policy_is_trained(self.engine, samples, index, batch.objective, batch.targets, self.health.alerts)

    def _fit_within_limit(self, batch: Batch, lr: float, undo: Callable[[], None]) -> dict[str, float]:
        """Fit, and if that moves the policy too far, undo it and fit again with smaller steps."""
        is_measured = self.on_policy and self._kl_limit.is_due(batch.steps.updates)
        before = self.engine.log_probs(self.rollout) if is_measured else None
        while True:
            if batch.offset is not None:
                self.centring.shift(batch.offset)
                self.engine.take_up_weights()
            step_size = lr * self._kl_limit.factor
            numbers = {"lr": step_size, **batch.metrics, **self._fit(batch, step_size)}
            if self._log_std is not None:
                numbers["action_std"] = _largest_std(self._log_std)
            if before is not None:
                numbers["$moved"] = divergence(before, self.engine.log_probs(self.rollout), self.rollout)
            metrics = read_numbers(numbers)  # All at once, since each read waits for the device.
            if before is None or self._kl_limit.accepts(metrics.pop("$moved"), lr):
                break
            undo()
        if not math.isfinite(metrics["grad_norm"] + metrics["loss"]):
            undo()
            explain_non_finite(self.engine, batch.steps, batch.minibatches, batch.objective, batch.targets, step_size)
        return metrics

    def _fit(self, batch: Batch, lr: float) -> Mapping[str, Any]:
        objective, steps, targets, _, minibatches, _ = batch
        rollout, target_kl = steps.rollout, objective.draw().target_kl
        if target_kl is None:
            return self.engine.fit(rollout, minibatches, objective, targets, lr)
        means: list[dict[str, float]] = []
        for epoch in minibatches.by_epoch():
            means.append(read_numbers(self.engine.fit(rollout, epoch, objective, targets, lr)))
            if not means[-1]["kl"] <= target_kl:
                break
        return mean_numbers(means) | {"epochs": len(means)}


def _largest_std(log_std: Tensor) -> Tensor | float:
    """On another device it stays there, to be read with the other metrics."""
    if is_constant_array(log_std := log_std.detach()) and (largest := max(log_std.tolist())) < LARGEST_EXPONENT:
        return math.exp(largest)
    return log_std.max().exp()


class ReplayBuffer:
    """The newest few rollouts side by side, as one. Each keeps its first memory and its true final observations."""

    def __init__(self, policy: Policy, like: Rollout, capacity: int) -> None:
        envs = like.envs * math.ceil(capacity / (like.steps * like.envs))
        float_pixels = like.pixels.dtype.kind == "f"
        self._past = Rollout(policy, like.steps, envs, agents=like.agents, float_pixels=float_pixels, world=False)
        self._past.valid[:] = False
        self._next = 0

    def add(self, rollout: Rollout) -> Rollout:
        """Store `rollout` in place of the oldest, and return them all."""
        self._past.store(rollout.record, rollout.state, self._next)
        self._past.measures.store(rollout.measures.state(), self._next)
        self._past.masked |= rollout.masked
        self._next = (self._next + rollout.envs) % self._past.envs
        return self._past

    def state(self) -> dict[str, Any]:
        past = self._past
        arrays = {"record": past.record, "memory": past.state, "measures": past.measures.state()}
        return arrays | {"masked": past.masked, "next": self._next}

    def load_state(self, state: Mapping[str, Any]) -> None:
        if state["record"]["ended"].shape != self._past.ended.shape:
            raise ValueError("the replay has another size")
        self._past.store(state["record"], state["memory"])
        if "measures" in state:
            self._past.measures.store(state["measures"])
        self._past.masked, self._next = state["masked"], state["next"]
