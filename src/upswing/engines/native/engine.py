"""Keeps a recording for each shape of work, for as long as the policy stays as it was recorded."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from upswing.base.progress import notice
from upswing.compiler.kernels import adam
from upswing.compiler.kernels.jit import Array
from upswing.compiler.program import Program
from upswing.compiler.threads import ThreadPool
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.rules import InexactError, UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.engines.native.actor import NativeActor
from upswing.engines.native.block_runner import BlockRunner, fitted
from upswing.engines.native.blocks import BlockShape, SlotBlock
from upswing.engines.native.comparison import Comparison
from upswing.engines.native.compiled_loss import CompiledLoss
from upswing.engines.native.learning import EngineState, GradientPass
from upswing.engines.native.obstacles import GLOBAL_HOOKS, require_plain
from upswing.engines.native.optimizer import Adam
from upswing.engines.native.passes import Pass, Work, record
from upswing.engines.native.weights import Weights
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy
from upswing.objectives.base import Objective

CHECK_PERIOD = 64  # Updates between comparisons with the module itself. One with a user's code has a smaller at each.


class NativeEngine:
    """Any method raises `UnsupportedError`, having changed nothing, if the policy can no longer be recorded.

    It also gives up on a policy that has changed before more than `patience` updates running.
    """

    name = "native"

    def __init__(
        self, policy: Policy, max_grad_norm: float | None = None, threads: int = 1, *, patience: float = math.inf
    ) -> None:
        self.policy, self._max_grad_norm = policy, max_grad_norm
        require_plain(policy)
        weights = Weights(policy)
        self._setting = EngineState(policy, Watch(policy), weights, Adam(weights, max_grad_norm), ThreadPool(threads))
        self._readings: dict[Hashable, BlockRunner] = {}
        self._lessons: dict[Rollout, CompiledLoss] = {}
        self._restores: WeakValueDictionary[int, Callable[[], None]] = WeakValueDictionary()  # To share their copies.
        self._patience, self._changes_running = patience, 0
        self._fits = 0  # Since the policy was recorded.
        self.loss_obstacle: str | None = None
        if policy.network.encoder or callable(policy.network.memory) or self._setting.watch.has_users_code:
            trial, watch = Rollout(policy, 2, 1), self._setting.watch  # So that a refusal comes at once.
            record(weights, lambda each: _reading(each, policy, trial, trial.slots[:2], {}, None), watch)

    def __reduce__(self) -> NoReturn:
        Program().__reduce__()

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> NativeActor:
        return NativeActor(self._current, rollout, noise)

    def values(self, rollout: Rollout, index: np.ndarray) -> Tensor:
        return self._read(rollout, index, "value")

    def log_probs(self, rollout: Rollout) -> Tensor:
        return self._read(rollout, rollout.slots[: rollout.steps], "log_prob")

    def fit(
        self,
        rollout: Rollout,
        minibatches: Sequence[np.ndarray],
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> Mapping[str, Tensor | float]:
        setting, lesson = self._current(), (rollout, minibatches, objective, targets, lr)
        self._changes_running = 0 if self._lessons else self._changes_running + 1
        if self._changes_running > self._patience:
            raise UnsupportedError("a module that changes with every update as fast as torch can")
        is_due, is_own = self._fits % CHECK_PERIOD == 0, setting.watch.has_users_code
        self._fits += 1
        if not (is_due or is_own):
            return self._fit(*lesson)[0]
        comparison = Comparison(self.policy, rollout, minibatches[0], thorough=is_due and is_own)
        restore = self._saved()
        for _ in range(2):
            means, learning = self._fit(*lesson)
            if not (rows := comparison.differing(learning.sample())).any():
                return means
            redo = self._saved()
            restore()
            if comparison.is_rounding(rows):
                redo()
                return means
            self._start_over()
        raise UnsupportedError("a module that differs from its own recording, as one does that looks across its batch")

    def snapshot(self) -> Callable[[], None]:
        self._setting.weights.pull()
        return self._saved()

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        return self._setting.adam.state()

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._setting.adam.load_state(state)
        self._restores.clear()

    def _current(self) -> EngineState:
        if self._setting.watch.has_changed() or any(GLOBAL_HOOKS):
            self._start_over()
        self._setting.weights.pull()
        return self._setting

    def _start_over(self) -> None:
        require_plain(self.policy)
        setting = self._setting._replace(watch=Watch(self.policy))
        if not setting.weights.are_of(self.policy):  # Only an agent gets this far, since a trainer refuses.
            weights = Weights(self.policy)
            self._restores.clear()
            setting = setting._replace(weights=weights, adam=Adam(weights, self._max_grad_norm))
        self._setting, self._readings, self._lessons, self._fits = setting, {}, {}, 0

    def _saved(self) -> Callable[[], None]:
        weights = self._setting.weights
        if restore_same := self._restores.get(weights.version):
            return restore_same
        saved = self._setting.adam.saved()

        def restore() -> None:
            for array, value in saved:
                array[...] = value
            weights.push()

        self._restores[weights.version] = restore
        return restore

    def _read(self, rollout: Rollout, index: np.ndarray, score: str) -> Tensor:
        setting, shape = self._current(), index.shape
        if not rollout.state:
            index = index.reshape(1, -1, rollout.agents)
        # A few lengths serve all, since a step that is added at the end changes none before it.
        more = len(index) - rollout.steps
        steps = rollout.steps + max(4, 2 ** (more - 1).bit_length()) if more > 0 else len(index)
        cut = BlockShape.of(self.policy, rollout, steps, index.shape[1], setting.crew.size)
        if (key := (rollout, score, cut)) not in self._readings:
            example, arrays = fitted(index, *cut.shape[:2]), dict[Hashable, Array]()
            work = Pass(
                setting.weights,
                lambda each: _reading(each, self.policy, rollout, example, arrays, score),
                setting.watch,
            )
            self._readings[key] = BlockRunner(work, cut, setting.crew, lambda _: arrays)
        sweep = self._readings[key]
        sweep.load([index])
        sweep.run()
        return torch.from_numpy(sweep.result(score)[: len(index), : index.shape[1]].reshape(shape).copy())

    def _fit(
        self,
        rollout: Rollout,
        minibatches: Sequence[np.ndarray],
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> tuple[Mapping[str, Tensor | float], GradientPass]:
        setting = self._setting
        if rollout not in self._lessons:
            self._lessons[rollout] = CompiledLoss(setting, rollout)
        lesson = self._lessons[rollout]
        lesson.prepare(objective, targets)
        if lesson.obstacle and not self.loss_obstacle:
            notice(f"The loss runs in torch, since the native engine cannot run {lesson.obstacle}.")
        self.loss_obstacle, learning = lesson.obstacle, lesson.learning(minibatches)
        control = setting.adam.control
        restore = self._saved() if learning.may_be_inexact else None
        control[adam.LR], control[adam.NORMS] = lr, 0
        try:
            means = learning.fit(minibatches, objective, targets)
        except InexactError as error:
            assert restore
            restore()
            if lesson.obstacle:
                raise
            lesson.leave_to_torch(error.what)  # If the policy is the cause, it raises again.
            return self._fit(rollout, minibatches, objective, targets, lr)
        finally:
            setting.weights.push()
        return {**means, "grad_norm": control.item(adam.NORMS) / len(minibatches)}, learning


def _reading(
    recording: Recording,
    policy: Policy,
    rollout: Rollout,
    example: Array,
    arrays: dict[Hashable, Array],
    score: str | None,
) -> Work:
    scores = SlotBlock(recording, rollout, example, arrays).scores(
        policy, act=score != "value", value=score != "log_prob"
    )
    return Work(
        {name: recording.result(getattr(scores, name)) for name in ([score] if score else ["log_prob", "value"])}
    )
