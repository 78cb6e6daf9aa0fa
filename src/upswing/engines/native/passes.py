"""A whole policy over one block of slots, as a program. The plain twin is `Policy.forward` under autograd."""

import numpy as np
from torch import nn

from upswing.data.rollout import Rollout, flat
from upswing.engines.native.buffers import Weights, buffer, merged
from upswing.engines.native.choices import Choices
from upswing.engines.native.cores import Conversation, Recurrence
from upswing.engines.native.fused_loss import ENTROPY, LOG_PROB, VALUE, FusedLoss
from upswing.engines.native.layers import Dense, Features, Stack
from upswing.engines.native.own_loss import OwnLoss
from upswing.kernels import categorical, elementwise, gaussian, inputs
from upswing.kernels.compile import Array
from upswing.kernels.program import PerStep, Program
from upswing.nn.policy import Policy, Trunk
from upswing.nn.recurrent import GatedCell

SPARSE = 4  # With more choices than this to a column, summing embeddings beats multiplying by one-hot rows.


class Pass:
    """Builds `program`, whose step k works on the slots `blocks[k]`, which are `[T, N]`.

    Ask for what is needed, in order: `outputs` and then `choose` or `score`, `value`, and `backward`.
    """

    def __init__(self, policy: Policy, weights: Weights, rollout: Rollout, blocks: Array) -> None:
        self.program = Program()
        self._policy, self._weights, self._rollout, self._blocks = policy, weights, rollout, blocks
        self._index = PerStep(blocks.reshape(len(blocks), -1, copy=False))
        self._shape = blocks.shape[1:]
        self._trunks: dict[Trunk, tuple[Stack, Recurrence | Conversation | None]] = {}
        self._heads: list[tuple[Dense, Trunk]] = []
        self.scores = buffer(3, blocks[0].size)
        self._features = self._gather_features()
        self._start = self._gather_flags(rollout.start) if rollout.state else np.zeros(self._shape, np.bool_)
        self._present = self._gather_flags(rollout.valid) if rollout.comm else self._start

    def trunk(self, trunk: Trunk) -> Stack | Recurrence | Conversation:
        """Run a trunk, once however often it is asked for, and return its last stage."""
        if trunk not in self._trunks:
            program, weights, cell = self.program, self._weights, trunk.memory
            assert cell is None or isinstance(cell, GatedCell)
            dense = Stack(weights, trunk.dense, self._features, None)
            dense.forward(program)
            given = dense.output, dense.d_output, self._start
            core: Recurrence | Conversation | None = None
            if trunk.comm:
                core = Conversation(program, weights, trunk.comm, cell, *given, self._present, self._rollout.agents)
            elif cell:
                core = Recurrence(program, weights, cell, *given)
            self._trunks[trunk] = dense, core
        dense, core = self._trunks[trunk]
        return core or dense

    def state(self) -> dict[int, tuple[Array, Array]]:
        """Where memory enters and leaves the trunks that are run, by its place in the policy's state."""
        parts: dict[int, tuple[Array, Array]] = {}
        for trunk, (_, core) in self._trunks.items():
            if core:
                offset = 0 if trunk is self._policy.actor else len(core.first)
                parts |= dict(enumerate(zip(core.first, core.last, strict=True), offset))
        return parts

    def carry_state(self) -> None:
        """Let each block go on from the one before it."""
        for first, last in self.state().values():
            self.program.add(elementwise.copy_rows, last, first)

    def value(self) -> Array:
        """`[T * N]`, which is also in the scores."""
        self._critic = self._head(self._policy.value_head, self._policy.critic or self._policy.actor)
        self.program.add(elementwise.copy, merged(self._critic.output).T, self.scores[VALUE, None])
        return self.scores[VALUE]

    def outputs(self) -> None:
        """Run the action head, and rule out illegal choices."""
        layout = self._rollout.actions
        self._actor = self._head(self._policy.action_head.linear, self._policy.actor)
        outputs = merged(self._actor.output)
        self._mean = outputs[:, layout.logit_count :]
        if (logits := outputs[:, : layout.logit_count]).size:
            self.program.add(categorical.forbid, flat(self._rollout.legal), self._index, logits)
        self._choices = [Choices(self.program, logits[:, part]) for part in layout.logit_slices]

    def choose(self, action: Array, noise: Array | None) -> None:
        """Write `action [blocks, N, width]`, drawn with `noise` of that shape or greedily, and score it."""
        program, real = self.program, self._rollout.actions.real
        for column, each in enumerate(self._choices):
            if noise is None:
                program.add(categorical.most_likely, each.logits, PerStep(action[..., column]))
            else:
                drawn = PerStep(noise[..., column]), PerStep(action[..., column])
                program.add(categorical.draw, each.logits, each.summary, *drawn)
        if self._mean.size and noise is None:
            program.add(elementwise.copy, self._mean, PerStep(action[..., real]))
        elif self._mean.size and noise is not None:
            drawn = PerStep(noise[..., real]), PerStep(action[..., real])
            program.add(gaussian.draw, self._mean, self._log_std(), *drawn)
        self.score()

    def score(self) -> None:
        """Put the log-probability of the rollout's action, and the entropy, in the scores."""
        program, sums = self.program, (self.scores[LOG_PROB], self.scores[ENTROPY])
        self._action = buffer(self._rollout.actions.width, self.scores.shape[1]).T
        program.add(inputs.gather, flat(self._rollout.action), self._index, self._action)
        program.add(elementwise.clear, self.scores[:VALUE])
        for column, each in enumerate(self._choices):
            program.add(categorical.pick, each.logits, each.summary, self._action[:, column], *sums)
        if self._mean.size:
            action = self._action[:, self._rollout.actions.real]
            program.add(gaussian.score, self._mean, self._log_std(), action, *sums)

    def backward(self, loss: FusedLoss | OwnLoss, thread: int) -> None:
        """Add this block's share of the loss's gradient to the weights' gradient."""
        program, layout, weights = self.program, self._rollout.actions, self._weights
        derivatives = buffer(*self.scores.shape)
        loss.record(program, self._index, self.scores, derivatives, thread)
        slopes, d_outputs = (derivatives[LOG_PROB], derivatives[ENTROPY]), merged(self._actor.d_output)
        for column, (part, each) in enumerate(zip(layout.logit_slices, self._choices, strict=True)):
            each.backward(program, self._action[:, column], *slopes, d_outputs[:, part])
        if (log_std := self._policy.action_head.log_std) is not None:
            results = d_outputs[:, layout.logit_count :], weights.part(weights.gradient, log_std)
            given = self._mean, self._log_std(), self._action[:, layout.real]
            program.add(gaussian.score_backward, *given, *slopes, *results)
        if isinstance(loss, OwnLoss):
            loss.record_outputs(program, self._index, merged(self._actor.output), d_outputs)
        program.add(elementwise.copy, derivatives[VALUE, None], merged(self._critic.d_output).T)

        for trunk, (dense, core) in reversed(self._trunks.items()):
            for number, head in enumerate(head for head, source in self._heads if source is trunk):
                head.backward(program, merged, (core or dense).d_output, add=number > 0)
                head.learn(program)
            if core:
                core.backward(program)
            dense.backward(program)

    def after_loading_state(self) -> Program:
        """`program`, with each block starting from the rollout's first state."""
        whole = Program()
        for part, (first, _) in self.state().items():
            whole.add(inputs.gather, self._rollout.state[part], PerStep(self._blocks[:, 0]), first)
        whole.extend(self.program)
        return whole

    def _head(self, linear: nn.Linear, trunk: Trunk) -> Dense:
        head = Dense(self._weights, linear, None, self.trunk(trunk).output)
        head.forward(self.program, merged)
        self._heads.append((head, trunk))
        return head

    def _log_std(self) -> Array:
        assert self._policy.action_head.log_std is not None
        return self._weights.value(self._policy.action_head.log_std)

    def _gather_features(self) -> Array | Features:
        module, layout, obs = self._policy.inputs, self._rollout.observations, flat(self._rollout.obs)
        hot = np.zeros((*self._shape, len(layout.choices)), np.int64)
        sparse = bool(self._policy.network.hidden) and module.one_hot_size > SPARSE * len(layout.choices)
        features = buffer(*self._shape, module.output_size - sparse * module.one_hot_size)
        marks, numbers = np.split(merged(features), [0 if sparse else module.one_hot_size], -1)
        if hot.size:
            self.program.add(inputs.find_hot, obs[:, layout.discrete], self._index, layout.choices, merged(hot))
        if marks.size:
            self.program.add(elementwise.clear, marks)
            self.program.add(inputs.mark, merged(hot), marks)
        if numbers.size:
            statistics = self._weights.value(module.mean), self._weights.value(module.scale), module.clip
            self.program.add(inputs.normalise, obs[:, layout.real], self._index, *statistics, numbers)
        return Features(hot, features) if sparse else features

    def _gather_flags(self, source: Array) -> Array:
        flags = np.zeros(self._shape, np.bool_)
        self.program.add(inputs.gather, source.reshape(-1, 1), self._index, flags.reshape(-1, 1))
        return flags
