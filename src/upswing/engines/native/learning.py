"""A whole update as one program: for each minibatch, every block's forward and backward pass, and then Adam."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from upswing.compiler.graph.arrays import concatenate, total, unsqueeze, where
from upswing.compiler.graph.nodes import Leaf, Node
from upswing.compiler.kernels.jit import Array
from upswing.compiler.threads import ThreadPool
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.rules import UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.engines.native.block_runner import BlockRunner, fitted
from upswing.engines.native.blocks import BlockShape, SlotBlock
from upswing.engines.native.comparison import OUTPUTS
from upswing.engines.native.losses import record_loss
from upswing.engines.native.optimizer import Adam
from upswing.engines.native.passes import Describe, Pass, Work
from upswing.engines.native.weights import Weights
from upswing.engines.torch.loss import PolicyScores, TorchLoss
from upswing.envs.rollout import Rollout, flat
from upswing.nn.policy import Policy
from upswing.objectives.base import Objective


class EngineState(NamedTuple):
    """What every recording of one state of the policy works with."""

    policy: Policy
    watch: Watch
    weights: Weights
    adam: Adam
    crew: ThreadPool


class Loss(NamedTuple):
    """An objective as it is recorded, and the arrays that its targets are copied to, with a row for each slot."""

    objective: Objective
    targets: Mapping[str, Array]
    watch: Watch


class GradientPass:
    """What the two ways to learn share. A block's `share` is each slot's weight in the mean, or 0."""

    def __init__(self, setting: EngineState, rollout: Rollout, cut: BlockShape, example: Array) -> None:
        self._setting, self._rollout, self._cut = setting, rollout, cut
        self._example, self._arrays = fitted(example, *cut.shape[:2]), dict[Hashable, Array]()

    def sample(self) -> Array:
        """The first minibatch's values and outputs from before the first step, for a `Comparison`."""
        return _sample_of(self._sweep)

    def _descend_on(self, describe: Describe, inputs: Mapping[Hashable, tuple[int, ...]], *watches: Watch) -> None:
        _, watch, weights, adam, crew = self._setting
        work = Pass(weights, describe, watch, *watches)
        self.may_be_inexact = work.may_be_inexact
        trained = [name[1] for name in work.plan.names if isinstance(name, tuple) and name[0] == "gradient"]
        gradients, step = adam.record(trained, self._cut.shares, crew)

        def arrays(share: int) -> dict[Hashable, Array]:
            return self._arrays | {("gradient", name): part for name, part in gradients[share].items()}

        self._sweep = BlockRunner(work, self._cut, crew, arrays, {"share": self._cut.shape, **inputs}, step)

    def _forward(self, recording: Recording) -> tuple[SlotBlock, PolicyScores, dict[Hashable, Node]]:
        block = SlotBlock(recording, self._rollout, self._example, self._arrays)
        scores = block.scores(self._setting.policy)
        outputs = scores.outputs[..., : OUTPUTS - 1]
        return block, scores, {"value": recording.result(scores.value), "outputs": recording.result(outputs)}

    def _load(self, minibatches: Sequence[Array]) -> int:
        """Gives the number of valid slots."""
        sweep, valid, width = self._sweep, flat(self._rollout.valid), self._cut.shape[1]
        sweep.load(minibatches)
        sizes = {index.shape[1] for index in minibatches}
        if len(sizes) == 1 and not sizes.pop() % width and self._rollout.counted.all():
            sweep.blocks["share"][:] = 1 / minibatches[0].size
            return len(minibatches) * minibatches[0].size
        seen = 0
        for index, span in zip(minibatches, sweep.spans, strict=True):
            share = sweep.blocks["share"][span]
            share[:] = valid[sweep.blocks["slots"][span]]
            share[-1, :, (index.shape[1] - 1) % width + 1 :] = 0
            share /= (count := int(np.count_nonzero(share))) or 1
            seen += count
        return seen


class RecordedLearning(GradientPass):
    """With the loss in the recording."""

    def __init__(self, setting: EngineState, rollout: Rollout, cut: BlockShape, example: Array, loss: Loss) -> None:
        super().__init__(setting, rollout, cut, example)

        def describe(recording: Recording) -> Work:
            block, scores, writes = self._forward(recording)
            share = Leaf("share", (self._example.size,))
            # A choice and not a product: what a slot that counts for nothing sends back may be NaN.
            counts = recording.given(torch.ones(share.size, dtype=torch.bool), share > 0)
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
            sums = {name: total(where(share, each, 0)) for name, each in found.items()}
            return Work(writes, sums, found["loss"], share)

        self._descend_on(describe, {}, loss.watch)

    def fit(self, minibatches: Sequence[Array], *_: object) -> Mapping[str, float]:
        count = self._load(minibatches)
        means = (self._sweep.run().sum((0, 1), np.float64) / count).tolist()
        return {name: mean for name, mean in zip(self._sweep.work.sums, means, strict=True) if isinstance(name, str)}


class SplitLearning(GradientPass):
    """With the loss in torch, between a pass that gives its scores and one that takes its slopes in them."""

    def __init__(self, setting: EngineState, rollout: Rollout, cut: BlockShape, example: Array) -> None:
        super().__init__(setting, rollout, cut, example)

        def forward(recording: Recording) -> Work:
            _, scores, writes = self._forward(recording)
            return Work(writes | {"scores": _side_by_side(recording, scores)})

        def backward(recording: Recording) -> Work:
            scores = _side_by_side(recording, self._forward(recording)[1])
            return Work({}, {}, scores, Leaf("slopes", scores.shape))

        self._scoring = BlockRunner(
            Pass(setting.weights, forward, setting.watch), cut, setting.crew, lambda _: self._arrays
        )
        self._descend_on(backward, {"slopes": self._scoring.work.shapes["scores"]})

    def sample(self) -> Array:
        return self._sample

    @torch.enable_grad()
    def fit(
        self, minibatches: Sequence[Array], objective: Objective, targets: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        loss, weights = TorchLoss(self._rollout, objective, targets), self._setting.weights
        self._setting.policy.zero_grad()
        for number, index in enumerate(minibatches):
            self._load([index])
            self._scoring.load([index])
            self._scoring.run()
            if number == 0:
                self._sample = _sample_of(self._scoring)
            counted = self._sweep.by_step("share") > 0
            scores = torch.from_numpy(self._scoring.by_step("scores")[counted]).requires_grad_()
            loss(
                PolicyScores(scores[:, 0], scores[:, 1], scores[:, 2], scores[:, 3:]),
                torch.from_numpy(self._sweep.by_step("slots")[counted]),
            ).backward()
            if any(weight.grad is not None for weight in weights.tensors):
                raise UnsupportedError("a loss that uses the policy's weights itself, and cannot be recorded")
            slopes = self._sweep.by_step("slopes")
            slopes[...] = 0
            slopes[counted] = 0 if scores.grad is None else scores.grad.numpy()
            self._sweep.run()
            weights.push()
        return loss.means()


def _sample_of(sweep: BlockRunner) -> Array:
    return np.concatenate([sweep.result("value")[..., None], sweep.result("outputs")], -1)


def _side_by_side(recording: Recording, scores: Sequence[Tensor]) -> Node:
    nodes = map(recording.result, scores)
    return concatenate([node if len(node.shape) > 3 else unsqueeze(node, -1) for node in nodes], -1)
