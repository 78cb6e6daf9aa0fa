"""A whole update as one program: for each minibatch, every block's forward and backward pass, and then Adam."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.compiler.graph.arrays import concatenate, total, unsqueeze, where
from upswing.compiler.graph.nodes import Leaf, Node
from upswing.compiler.kernels.jit import Array
from upswing.compiler.torch_frontend.passes import Describe, Pass, Work
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.rules import UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.engines.native.blocks import BlockRunner, BlockShape, EngineState, SlotBlock, fitted
from upswing.engines.native.comparison import OUTPUTS
from upswing.engines.native.loss import LossCheck, record_loss, require_separable
from upswing.engines.native.settings import RecordedSettings
from upswing.engines.torch.loss import PolicyScores, TorchLoss
from upswing.envs.rollout import Rollout, flat
from upswing.objectives.base import Objective
from upswing.objectives.minibatches import Minibatches

MOST_RECORDINGS = 4  # A loss that had to be recorded for this many updates running is quicker in torch.


class Loss(NamedTuple):
    """An objective as it is recorded, and the arrays that its targets are copied to, with a row for each slot."""

    objective: Objective
    targets: Mapping[str, Array]
    watch: Watch


class GradientPass(ABC):
    """Steps down a loss, for blocks of one shape. A block's `slot_weight` is each slot's weight in the mean, or 0."""

    def __init__(self, state: EngineState, rollout: Rollout, block_shape: BlockShape, example: Array) -> None:
        self._state, self._rollout, self._block_shape = state, rollout, block_shape
        self._example, self._arrays = fitted(example, *block_shape.shape[:2]), dict[Hashable, Array]()
        self._weighed: tuple[int, ...] = ()  # The edges that `slot_weight` holds for, if every slot was valid.

    @abstractmethod
    def fit(
        self, minibatches: Minibatches, objective: Objective, targets: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor | float]:
        """Take a step on each minibatch, and give the means of what the loss logged."""

    def sample(self) -> Array:
        """The first minibatch's values and outputs from before the first step, for a `Comparison`."""
        return _sample_of(self._runner)

    def _descend_on(self, describe: Describe, inputs: Mapping[Hashable, tuple[int, ...]], *watches: Watch) -> None:
        _, watch, weights, adam, pool = self._state
        work = Pass(weights, describe, watch, *watches)
        self.may_be_inexact = work.may_be_inexact
        trained = [name[1] for name in work.plan.names if isinstance(name, tuple) and name[0] == "gradient"]
        gradients, step = adam.record(trained, self._block_shape.shares, pool)

        def arrays(share: int) -> dict[Hashable, Array]:
            return self._arrays | {("gradient", name): part for name, part in gradients[share].items()}

        self._runner = BlockRunner(
            work, self._block_shape, pool, arrays, {"slot_weight": self._block_shape.shape, **inputs}, step
        )

    def _forward(self, recording: Recording) -> tuple[SlotBlock, PolicyScores, dict[Hashable, Node]]:
        block = SlotBlock(recording, self._rollout, self._example, self._arrays)
        scores = block.scores(self._state.policy)
        outputs = scores.outputs[..., : OUTPUTS - 1]
        return block, scores, {"value": recording.result(scores.value), "outputs": recording.result(outputs)}

    def _load(self, minibatches: Minibatches) -> int:
        """Gives the number of valid slots."""
        runner, counted, width = self._runner, self._rollout.counted, self._block_shape.shape[1]
        runner.load(minibatches)
        all_valid = np.count_nonzero(counted) == counted.size
        if all_valid and minibatches.edges == self._weighed:
            return minibatches.slots.size
        seen, valid, self._weighed = 0, flat(self._rollout.valid), minibatches.edges if all_valid else ()
        for index, span in zip(minibatches, runner.spans, strict=True):
            slot_weight = runner.blocks["slot_weight"][span]
            slot_weight[:] = valid[runner.blocks["slots"][span]]
            slot_weight[-1, :, (index.shape[1] - 1) % width + 1 :] = 0
            count = int(np.count_nonzero(slot_weight))
            slot_weight /= max(count, 1)
            seen += count
        return seen


class RecordedLossPass(GradientPass):
    """With the loss in the recording."""

    def __init__(
        self, state: EngineState, rollout: Rollout, block_shape: BlockShape, example: Array, loss: Loss
    ) -> None:
        super().__init__(state, rollout, block_shape, example)

        def describe(recording: Recording) -> Work:
            block, scores, writes = self._forward(recording)
            slot_weight = Leaf("slot_weight", (self._example.size,))
            # A choice and not a product: what a slot that counts for nothing sends back may be NaN.
            counts = recording.given(torch.ones(slot_weight.size, dtype=torch.bool), slot_weight > 0)
            flats = (part.flatten(0, 2) for part in scores)
            scores = PolicyScores(*(part.where(counts.view(-1, *[1] * (part.ndim - 1)), 0) for part in flats))
            found = record_loss(
                recording,
                rollout,
                loss.objective,
                scores,
                loss.targets,
                lambda *named: block.rows(*named).flatten(0, 2),
            )
            sums = {name: total(where(slot_weight, each, 0)) for name, each in found.items()}
            return Work(writes, sums, found["loss"], slot_weight)

        self._descend_on(describe, {}, loss.watch)

    def fit(self, minibatches: Minibatches, objective: Objective, targets: Mapping[str, Tensor]) -> Mapping[str, float]:
        count = self._load(minibatches)
        sums = zip(self._runner.work.sums, self._runner.run().T.tolist(), strict=True)
        return {name: sum(map(sum, rounds)) / count for name, rounds in sums if isinstance(name, str)}


class TorchLossPass(GradientPass):
    """With the loss in torch, between a pass that gives its scores and one that takes the loss's gradient in them."""

    def __init__(self, state: EngineState, rollout: Rollout, block_shape: BlockShape, example: Array) -> None:
        super().__init__(state, rollout, block_shape, example)

        def forward(recording: Recording) -> Work:
            _, scores, writes = self._forward(recording)
            return Work(writes | {"scores": _side_by_side(recording, scores)})

        def backward(recording: Recording) -> Work:
            scores = _side_by_side(recording, self._forward(recording)[1])
            return Work({}, {}, scores, Leaf("d_scores", scores.shape))

        self._scoring = BlockRunner(
            Pass(state.weights, forward, state.watch), block_shape, state.pool, lambda _: self._arrays
        )
        self._descend_on(backward, {"d_scores": self._scoring.work.shapes["scores"]})

    def sample(self) -> Array:
        return self._sample

    @torch.enable_grad()
    def fit(
        self, minibatches: Minibatches, objective: Objective, targets: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        loss, weights = TorchLoss(self._rollout, objective, targets), self._state.weights
        self._state.policy.zero_grad()
        for number, index in enumerate(minibatches):
            self._load(alone := Minibatches.of([index]))
            self._scoring.load(alone)
            self._scoring.run()
            if number == 0:
                self._sample = _sample_of(self._scoring)
            counted = self._runner.by_step("slot_weight") > 0
            scores = torch.from_numpy(self._scoring.by_step("scores")[counted]).requires_grad_()
            loss(
                PolicyScores(scores[:, 0], scores[:, 1], scores[:, 2], scores[:, 3:]),
                torch.from_numpy(self._runner.by_step("slots")[counted]),
            ).backward()
            if any(weight.grad is not None for weight in weights.tensors):
                raise UnsupportedError("a loss that uses the policy's weights itself, and cannot be recorded")
            d_scores = self._runner.by_step("d_scores")
            d_scores[...] = 0
            d_scores[counted] = 0 if scores.grad is None else scores.grad.numpy()
            self._runner.run()
            weights.push()
        return loss.means()


def _sample_of(runner: BlockRunner) -> Array:
    return np.concatenate([runner.result("value")[..., None], runner.result("outputs")], -1)


def _side_by_side(recording: Recording, scores: Sequence[Tensor]) -> Node:
    nodes = map(recording.result, scores)
    return concatenate([node if len(node.shape) > 3 else unsqueeze(node, -1) for node in nodes], -1)


class CompiledLoss:
    """One objective on one rollout: whether its loss can be recorded, and whether that recording still holds.

    If there is an `obstacle`, the loss runs in torch, between the policy's two passes.
    """

    def __init__(self, state: EngineState, rollout: Rollout) -> None:
        self._state, self._rollout = state, rollout
        self._passes: dict[BlockShape, GradientPass] = {}
        self._settings, self._kind = RecordedSettings(), Objective
        self._check: LossCheck | None = None
        self._recordings_running = 0
        self.obstacle: str | None = None

    def prepare(self, objective: Objective, targets: Mapping[str, Tensor]) -> None:
        if self.obstacle and type(objective) is self._kind:
            return
        shapes = [(name, target.shape, target.dtype) for name, target in targets.items()]
        is_same, self._kind = self._settings.follow(objective, self._rollout.masked, shapes), type(objective)
        if not is_same or (self._check and not self._check.agrees()):
            self._record(*self._settings.recordable(objective), targets)
        else:
            self._recordings_running = 0
        if self.obstacle:
            return
        for name, rows in self._loss.targets.items():
            rows[...] = targets[name].numpy(force=True).reshape(rows.shape)

    def gradient_pass(self, minibatches: Minibatches) -> GradientPass:
        state, columns = self._state, max(map(operator.sub, minibatches.edges[1:], minibatches.edges))
        block_shape = BlockShape.of(state.policy, self._rollout, len(minibatches.slots), columns, state.pool.size)
        if block_shape not in self._passes:
            given = state, self._rollout, block_shape, minibatches[0]
            self._passes[block_shape] = TorchLossPass(*given) if self.obstacle else RecordedLossPass(*given, self._loss)
        return self._passes[block_shape]

    def leave_to_torch(self, obstacle: str) -> None:
        self.obstacle, self._passes = obstacle, {}

    def _record(self, objective: Objective, watch: Watch, targets: Mapping[str, Tensor]) -> None:
        arrays = {name: flat(target.numpy(force=True)).copy() for name, target in targets.items()}
        self._loss, self._passes, self.obstacle = Loss(objective, arrays, watch), {}, None
        self._recordings_running += 1
        try:
            if self._recordings_running == MOST_RECORDINGS:
                raise UnsupportedError("numbers in Python that change with every update")
            given = self._state.weights, self._rollout, objective, arrays, self._state.watch, self._loss.watch
            require_separable(*given)
            self._check = LossCheck(*given) if self._loss.watch.has_users_code else None
            if self._check and not self._check.agrees():
                raise UnsupportedError("a loss that differs from its own recording")
        except UnsupportedError as error:
            self.obstacle = error.what
