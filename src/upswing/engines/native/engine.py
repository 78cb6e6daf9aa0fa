"""Keeps a recording for each shape of work, for as long as the policy stays as it was recorded."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from upswing.compiler.torch_frontend.passes import GLOBAL_HOOKS, Pass, Work, record, require_recordable
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.rules import InexactError, UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.compiler.torch_frontend.weights import Weights
from upswing.engines.interface import ADAM, Optimizer
from upswing.engines.native.actor import NativeActor
from upswing.engines.native.blocks import BlockRunner, BlockShape, EngineState, SlotBlock, fitted
from upswing.engines.native.comparison import Comparison
from upswing.engines.native.learning import CompiledLoss, GradientPass
from upswing.engines.native.optimizer import Adam
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy
from upswing.objectives.base import Objective
from upswing.objectives.minibatches import Minibatches

CHECK_PERIOD = 64  # Updates between comparisons with the module itself. One with a user's code has a smaller at each.


class NativeEngine:
    """Any method raises `UnsupportedError`, having changed nothing, if the policy can no longer be recorded.

    It also gives up on a policy that has changed before more than `patience` updates running.
    """

    name = "native"

    def __init__(
        self,
        policy: Policy,
        max_grad_norm: float | None = None,
        threads: int = 1,
        *,
        patience: float = math.inf,
        bf16: bool = False,
        optimizer: Optimizer = ADAM,
    ) -> None:
        self.policy, self.bf16 = policy, bf16
        self._make_adam = functools.partial(Adam, max_grad_norm=max_grad_norm, optimizer=optimizer)
        require_recordable(policy)
        weights = Weights(policy, bf16=bf16)
        self._state = EngineState(policy, Watch(policy), weights, self._make_adam(weights), ThreadPool(threads))
        self._scorers: dict[Hashable, BlockRunner] = {}
        self._losses: dict[Rollout, CompiledLoss] = {}
        self._restores: WeakValueDictionary[int, Callable[[], None]] = WeakValueDictionary()  # To share their copies.
        self._patience, self._changes_running = patience, 0
        self._fits = 0  # Since the policy was recorded.
        self._is_exclusive = self._has_looked = False
        self.loss_obstacle: str | None = None
        if any(map(callable, vars(policy.network).values())) or self._state.watch.has_users_code:
            trial, watch = Rollout(policy, 2, 1), self._state.watch  # So that a refusal comes at once.
            record(weights, lambda each: _scoring(each, policy, trial, trial.slots[:2], {}, None), watch)

    def __reduce__(self) -> NoReturn:
        Program().__reduce__()

    def actor(self, rollout: Rollout, noise: np.ndarray | None) -> NativeActor:
        return NativeActor(self._current, rollout, noise)

    def values(self, rollout: Rollout, index: np.ndarray) -> Tensor:
        return self._score(rollout, index, "value")

    def log_probs(self, rollout: Rollout) -> Tensor:
        return self._score(rollout, rollout.slots[: rollout.steps], "log_prob")

    def fit(
        self,
        rollout: Rollout,
        minibatches: Sequence[np.ndarray],
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> Mapping[str, Tensor | float]:
        state, arguments = self._current(), (rollout, Minibatches.of(minibatches), objective, targets, lr)
        self._changes_running = 0 if self._losses else self._changes_running + 1
        if self._changes_running > self._patience:
            raise UnsupportedError("a module that changes with every update as fast as torch can")
        is_due, has_users_code = self._fits % CHECK_PERIOD == 0, state.watch.has_users_code
        self._fits += 1
        if not (is_due or has_users_code):
            return self._fit(*arguments)[0]
        comparison = Comparison(
            self.policy, rollout, minibatches[0], thorough=is_due and has_users_code, bf16=self.bf16
        )
        restore = self._saved()
        for _ in range(2):
            means, gradient_pass = self._fit(*arguments)
            if not comparison.differing(found := gradient_pass.sample()).any():
                return means
            redo = self._saved()
            restore()
            if comparison.is_rounding(found):
                redo()
                return means
            self._start_over()
        raise UnsupportedError("a module that differs from its own recording, as one does that looks across its batch")

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        self._is_exclusive = True
        try:
            yield
        finally:
            self._is_exclusive = self._has_looked = False

    def take_up_weights(self) -> None:
        self._state.weights.pull()

    def snapshot(self) -> Callable[[], None]:
        if not self._has_looked:
            self._state.weights.pull()
        return self._saved()

    def state(self) -> Mapping[str, Mapping[str, Any]]:
        return self._state.adam.state()

    def load_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._state.adam.load_state(state)
        self._restores.clear()

    def _current(self) -> EngineState:
        if not self._has_looked:
            if self._state.watch.has_changed() or any(GLOBAL_HOOKS):
                self._start_over()
            self._state.weights.pull()
            self._has_looked = self._is_exclusive
        return self._state

    def _start_over(self) -> None:
        require_recordable(self.policy)
        state = self._state._replace(watch=Watch(self.policy))
        if not state.weights.are_of(self.policy):  # Only an agent gets this far, since a trainer refuses.
            weights = Weights(self.policy, bf16=self.bf16)
            self._restores.clear()
            state = state._replace(weights=weights, adam=self._make_adam(weights))
        self._state, self._scorers, self._losses, self._fits = state, {}, {}, 0

    def _saved(self) -> Callable[[], None]:
        weights = self._state.weights
        if restore_same := self._restores.get(weights.version):
            return restore_same
        saved = self._state.adam.saved()

        def restore() -> None:
            for array, value in saved:
                array[...] = value
            weights.push()

        self._restores[weights.version] = restore
        return restore

    def _score(self, rollout: Rollout, index: np.ndarray, score: str) -> Tensor:
        state, shape = self._current(), index.shape
        if not rollout.state:
            index = index.reshape(1, -1, rollout.agents)
        # A few lengths serve all, since a step that is added at the end changes none before it.
        more = len(index) - rollout.steps
        steps = rollout.steps + max(4, 2 ** (more - 1).bit_length()) if more > 0 else len(index)
        block_shape = BlockShape.of(self.policy, rollout, steps, index.shape[1], state.pool.size)
        if (key := (rollout, score, block_shape)) not in self._scorers:
            example, arrays = fitted(index, *block_shape.shape[:2]), dict[Hashable, Array]()
            work = Pass(
                state.weights,
                lambda each: _scoring(each, self.policy, rollout, example, arrays, score),
                state.watch,
            )
            self._scorers[key] = BlockRunner(work, block_shape, state.pool, lambda _: arrays)
        runner = self._scorers[key]
        runner.load(Minibatches(index, (0, index.shape[1])))
        runner.run()
        return torch.from_numpy(runner.result(score)[: len(index), : index.shape[1]].reshape(shape).copy())

    def _fit(
        self,
        rollout: Rollout,
        minibatches: Minibatches,
        objective: Objective,
        targets: Mapping[str, Tensor],
        lr: float,
    ) -> tuple[Mapping[str, Tensor | float], GradientPass]:
        state = self._state
        if rollout not in self._losses:
            self._losses[rollout] = CompiledLoss(state, rollout)
        loss = self._losses[rollout]
        loss.prepare(objective, targets)
        if loss.obstacle and not self.loss_obstacle:
            notice(f"The loss runs in torch, since the native engine cannot run {loss.obstacle}.")
        self.loss_obstacle = loss.obstacle
        gradient_pass = loss.gradient_pass(minibatches)
        control = state.adam.control
        restore = self._saved() if gradient_pass.may_be_inexact else None
        control[adam.LR], control[adam.NORMS] = lr, 0
        state.adam.renew_bases()
        try:
            means = gradient_pass.fit(minibatches, objective, targets)
        except InexactError as error:
            assert restore
            restore()
            if loss.obstacle:
                raise
            loss.leave_to_torch(error.what)  # If the policy is the cause, it raises again.
            return self._fit(rollout, minibatches, objective, targets, lr)
        finally:
            state.weights.push()
        return {**means, "grad_norm": control.item(adam.NORMS) / len(minibatches)}, gradient_pass


def _scoring(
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
    names = [score] if score else ["log_prob", "value"]
    return Work({name: recording.result(getattr(scores, name)) for name in names})
