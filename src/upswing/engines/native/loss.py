"""An objective's loss as part of the recording, where it is made of operations that treat each sample by itself."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.compiler.graph.analysis import keeps_rows_apart
from upswing.compiler.graph.arrays import mean, reshape
from upswing.compiler.graph.nodes import Leaf, Map, Node, Reduce, View, broadcast, is_filled
from upswing.compiler.kernels.jit import Array
from upswing.compiler.kernels.scan import MAX_LOG_RATIO
from upswing.compiler.program import Program
from upswing.compiler.torch_frontend.passes import Pass, Work, record, used_constants
from upswing.compiler.torch_frontend.recording import Recording
from upswing.compiler.torch_frontend.rules import UnsupportedError
from upswing.compiler.torch_frontend.watch import Watch
from upswing.compiler.torch_frontend.weights import Weights
from upswing.engines.torch.loss import PolicyScores, read_field
from upswing.envs.rollout import Rollout, flat
from upswing.objectives.base import Objective
from upswing.objectives.samples import RULED_OUT, Samples, Targets

Rows = Callable[[Hashable, Array], Tensor]  # The samples' rows of an array that has one for each slot.
TRIAL_SIZES = 13, 17
PROBE_SIZE, TOLERANCE = 256, 2e-5


def record_loss(
    recording: Recording,
    rollout: Rollout,
    objective: Objective,
    scores: PolicyScores,
    targets: Mapping[str, Array],
    rows: Rows,
) -> dict[Any, Node]:
    """Each sample's `loss`, `entropy` and `kl`, and all that the loss logs, `[N]`. The twin is `TorchLoss`."""
    samples = _samples(rollout, scores, targets, rows)
    log_ratio = (scores.log_prob - samples.old_log_prob).clamp(max=MAX_LOG_RATIO)
    own = {"kl": recording.result(log_ratio.expm1() - log_ratio), "entropy": recording.result(scores.entropy)}
    loss, count = objective.loss(samples), len(log_ratio)
    if not (isinstance(loss, Tensor) and loss.shape == (count,) and loss.requires_grad):
        raise UnsupportedError("a result that is not one loss for each sample")
    logged = {name: _by_sample(recording.result(value), count) for name, value in samples.logged.items()}
    return {**own, **logged, "loss": recording.result(loss)}


def require_separable(
    weights: Weights, rollout: Rollout, objective: Objective, targets: Mapping[str, Array], *watches: Watch
) -> None:
    """Blocks are smaller than minibatches, so a loss may look neither across its samples nor at their number."""

    def constants(count: int) -> list[Any]:
        inputs: list[Node] = []

        def describe(recording: Recording) -> Work:
            def rows(name: Hashable, array: Array, learns: bool = False) -> Tensor:
                example = torch.from_numpy(array.take(np.arange(count), 0, mode="wrap")).requires_grad_(learns)
                inputs.append(Leaf(None, tuple(example.shape), learns=learns))
                return recording.given(example.clone(), inputs[-1])

            width = rollout.output_count
            scores = PolicyScores(*(rows(None, np.zeros(shape, np.float32), True) for shape in (1, 1, 1, (1, width))))
            return Work(record_loss(recording, rollout, objective, scores, targets, rows))

        recording, work = record(weights, describe, *watches)
        if not keeps_rows_apart(list(work.writes.values()), inputs, count):
            raise UnsupportedError("statistics over the minibatch")
        return used_constants(recording, list(work.writes.values()))

    if constants(TRIAL_SIZES[0]) != constants(TRIAL_SIZES[1]):
        raise UnsupportedError("numbers that depend on the minibatch's size")


class LossCheck:
    """Runs a user's loss and its recording on a few made-up samples. It finds changes that no `Watch` can see."""

    def __init__(
        self, weights: Weights, rollout: Rollout, objective: Objective, targets: Mapping[str, Array], *watches: Watch
    ) -> None:
        first, rng = dict[Hashable, Array](), np.random.default_rng(0)

        def rows(name: Hashable, array: Array) -> Tensor:
            if name not in first:
                first[name] = array.take(np.arange(PROBE_SIZE), 0, mode="wrap")
            return torch.from_numpy(first[name])

        noise = torch.from_numpy(rng.random((PROBE_SIZE, 3 + rollout.output_count), np.float32))
        log_prob = rows("log_prob", flat(rollout.log_prob)) + noise[:, 0] - 0.5
        scores = PolicyScores(log_prob, noise[:, 1], noise[:, 2], noise[:, 3:])
        self._in_torch = lambda: objective.loss(_samples(rollout, scores, targets, rows))
        self._work = Pass(weights, lambda recording: Work({"loss": recording.result(self._in_torch())}), *watches)
        self._loss = np.zeros(PROBE_SIZE, np.float32)
        unread = {name: np.zeros((), np.float32) for name in self._work.sums}
        self._program = Program(*self._work.link({"loss": self._loss, **unread})[:4])

    @torch.no_grad()
    def agrees(self) -> bool:
        self._work.pull()
        self._program.run()
        expected = self._in_torch().numpy()
        return np.allclose(self._loss, expected, TOLERANCE, TOLERANCE, equal_nan=True)


def _samples(rollout: Rollout, scores: PolicyScores, targets: Mapping[str, Array], rows: Rows) -> Samples:
    def field(name: str) -> Tensor:
        return rows(name, flat(getattr(rollout, name)))

    return Samples(
        *scores._replace(outputs=scores.outputs.clamp(min=RULED_OUT) if rollout.masked else scores.outputs),
        old_log_prob=field("log_prob"),
        targets=Targets({name: rows(("target", name), target) for name, target in targets.items()}),
        read=lambda name: read_field(rollout, name, field),
    )


def _by_sample(logged: Node, count: int) -> Node:
    """Only its mean is kept, so where that was taken already, what it was taken of serves as well."""
    inner = logged.source if isinstance(logged, View) and logged.size == logged.source.size == 1 else logged
    if inner.size == 1 and isinstance(inner, Map) and inner.name == "divide":
        summed, divisor = inner.inputs
        if isinstance(summed, Reduce) and summed.name == "add" and is_filled(divisor, summed.source.size):
            logged = summed.source
    if logged.shape[:1] == (count,):
        return mean(reshape(logged, (count, logged.size // count)), 1)
    return broadcast(mean(logged), (count,))
