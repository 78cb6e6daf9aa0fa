"""The last check on a recording: the module's own outputs for an update's first rows, against the engine's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upswing.compiler.kernels.categorical import ILLEGAL
from upswing.compiler.kernels.jit import Array
from upswing.engines.torch.engine import MAX_ROWS, steps_at
from upswing.envs.rollout import Rollout
from upswing.nn.policy import Policy

OUTPUTS = 32  # Of each row, the value and the first of the action head's.
TOLERANCE = 1e-3
FEW = 3  # Steps, and at least so many columns, in a check that is not thorough.
WORK = 2**23  # Its rows times the policy's weights, which costs about as much as calling the module at all.
THOROUGH_WORK = 2**28
PIXEL_WORK = 64  # A pixel counts as this many weights.
NUDGE, NUDGES = 1e-5, 4
# The module is float32, and bf16 moves the outputs of a stock network by up to 0.6% of the largest.
BF16_TOLERANCE, BF16_NUDGE, BF16_REACH = 2e-2, 2**-7, 4


class Comparison:
    """Made before the update. A `thorough` one takes every step and many more columns of `index`."""

    def __init__(self, policy: Policy, rollout: Rollout, index: Array, *, thorough: bool, bf16: bool = False) -> None:
        self._bf16 = bf16
        work = THOROUGH_WORK if thorough else WORK
        rows = work // (policy.size + PIXEL_WORK * rollout.observations.pixel_count)
        index = index if thorough else index[:FEW]
        self._columns = min(index.shape[1], max(FEW, min(rows, MAX_ROWS) // index[:, 0].size))
        # Further columns make it a batch unlike any block, so that a module which looks across its batch differs.
        index = index.take(np.r_[: self._columns, [0] * FEW], 1)
        self._policy, self._given = policy, steps_at(rollout, torch.from_numpy(index))
        self._expected = self._outputs()

    def differing(self, found: Array, slack: Array | float = 0.0) -> Array:
        """`[steps, columns, A]`, true for each row of `found` that is not the module's."""
        expected, tolerance = self._expected, BF16_TOLERANCE if self._bf16 else TOLERANCE
        found = found[: len(expected), : self._columns]
        sizes = np.where(np.abs(expected) < abs(ILLEGAL) / 2, np.abs(expected), 0)
        scale = np.r_[sizes[..., 0].max(), np.full(sizes.shape[-1] - 1, sizes[..., 1:].max())]
        with np.errstate(invalid="ignore", over="ignore"):
            is_close = np.abs(found - expected) <= tolerance * np.maximum(scale, 1e-2) + slack
        rows: Any = np.where(np.isfinite(expected), ~is_close, np.isfinite(found)).any(-1)
        return rows

    def is_rounding(self, found: Array) -> bool:
        """Whether the module differs from itself wherever `found` does, once its weights move by a few last digits.

        Rounding may tip a comparison inside it. The weights must be those from before the update.
        """
        if self._bf16:  # Its last digits move every row, so a row is excused only about as far as it moves.
            with np.errstate(invalid="ignore"):
                moves = np.fmax.reduce([np.abs(outputs - self._expected) for outputs in self._nudged(BF16_NUDGE)])
            return not self.differing(found, BF16_REACH * moves).any()
        excused = np.any([self.differing(outputs) for outputs in self._nudged(NUDGE)], 0)
        return not (self.differing(found) & ~excused).any()

    def _nudged(self, share: float) -> Iterator[Array]:
        rng, weights = torch.Generator().manual_seed(0), dict(self._policy.named_parameters())
        for _ in range(NUDGES):
            noise = {name: share * torch.randn(each.shape, generator=rng).to(each) for name, each in weights.items()}
            for sign in (1, -1):
                yield self._outputs({name: each * (1 + sign * noise[name]) for name, each in weights.items()})

    @torch.no_grad()
    def _outputs(self, weights: dict[str, Tensor] | None = None) -> Array:
        if weights is None:
            outputs, value, *_ = self._policy(*self._given, carry=False)
        else:
            outputs, value, *_ = torch.func.functional_call(self._policy, weights, self._given, {"carry": False})
        return torch.cat([value[..., None], outputs[..., : OUTPUTS - 1]], -1)[:, : self._columns].numpy()
