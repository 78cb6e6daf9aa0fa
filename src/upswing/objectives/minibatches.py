"""How an objective's samples are drawn. A minibatch is an index of a rollout's slots, and an epoch a list of them."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from upswing.envs.rollout import Rollout

Epochs = list[list[np.ndarray]]


class Passes(NamedTuple):
    """Go over the newest rollout `epochs` times, each in a fresh split into `minibatches` of nearly equal size.

    There are fewer if the rollout runs out of pieces. No epoch follows one whose mean KL is over `target_kl`.
    """

    epochs: int
    minibatches: int
    target_kl: float | None = None

    @property
    def replay_steps(self) -> int:
        return 0

    def indexes(self, rollout: "Rollout", rng: np.random.Generator) -> Epochs:
        from upswing.compiler.kernels.samples import permutations  # An objective is made without waiting for Numba.

        units = rollout.units()
        total = units.shape[1]
        count = min(self.minibatches, total)
        parts = [slice(total * part // count, total * (part + 1) // count) for part in range(count)]
        shuffles = (units.take(order, 1) for order in permutations(self.epochs, total, rng))
        return [[shuffled[:, part] for part in parts] for shuffled in shuffles]


class Replayed(NamedTuple):
    """Draw `batches` of about `batch_size` steps at random from the newest `replay_steps`.

    With memory they are whole sequences.
    """

    replay_steps: int
    batches: int
    batch_size: int
    target_kl: float | None = None

    def indexes(self, rollout: "Rollout", rng: np.random.Generator) -> Epochs:
        units = rollout.units()
        width = min(math.ceil(self.batch_size / len(units)), units.shape[1])
        return [[units.take(chosen, 1) for chosen in rng.integers(units.shape[1], size=(self.batches, width))]]
