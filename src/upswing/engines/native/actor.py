"""Acting on the native engine."""

from collections.abc import Sequence

import numpy as np

from upswing.data.rollout import Rollout
from upswing.engines.native.buffers import Weights
from upswing.engines.native.fused_loss import LOG_PROB
from upswing.engines.native.passes import Pass
from upswing.kernels import elementwise
from upswing.kernels.program import PerStep, Program
from upswing.nn.policy import Policy


class NativeActor:
    """A pass whose block t is the rollout's row t."""

    def __init__(self, policy: Policy, weights: Weights, rollout: Rollout, noise: np.ndarray | None) -> None:
        self._weights, self._rollout = weights, rollout
        rows = rollout.steps, rollout.slots[0].size
        work = Pass(policy, weights, rollout, rollout.slots[: rollout.steps].reshape(rows[0], 1, -1))
        work.outputs()
        work.choose(rollout.action.reshape(*rows, -1), None if noise is None else noise.reshape(*rows, -1))
        work.program.add(
            elementwise.copy_rows,
            work.scores[LOG_PROB, None],
            PerStep(rollout.log_prob.reshape(rows[0], 1, -1)),
        )
        if policy.critic and rollout.state:
            work.trunk(policy.critic)  # Only to keep its memory up to date.
        work.carry_state()
        self._state = [first for _, (first, _) in sorted(work.state().items())]
        self._step = work.program
        self.program: Program | None = work.program

    def begin(self) -> None:
        self._weights.reclaim()
        self._weights.refresh.run()
        self.set_memory(self._rollout.state)

    def act(self, t: int) -> None:
        self._step.run(t, t + 1)

    def memory(self) -> list[np.ndarray]:
        return [part.copy() for part in self._state]

    def set_memory(self, state: Sequence[np.ndarray]) -> None:
        for part, source in zip(self._state, state, strict=True):
            part[:] = source

    def end(self) -> list[np.ndarray]:
        return self.memory()
