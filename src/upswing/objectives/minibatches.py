"""How an objective's samples are drawn. A minibatch is an index of a rollout's slots."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from upswing.envs.rollout import Rollout


@dataclass(frozen=True, eq=False)
class Minibatches(Sequence[np.ndarray]):
    """They lie side by side in `slots [steps, columns, A]`, and the k-th is from column `edges[k]` to the next edge."""

    slots: np.ndarray
    edges: tuple[int, ...]
    epochs: int = 1

    @classmethod
    def of(cls, indexes: Sequence[np.ndarray]) -> "Minibatches":
        if isinstance(indexes, Minibatches):
            return indexes
        return cls(np.concatenate(indexes, 1), (0, *itertools.accumulate(index.shape[1] for index in indexes)))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, k: Any) -> Any:
        first = range(len(self))[k]
        return self.slots[:, self.edges[first] : self.edges[first + 1]]

    def by_epoch(self) -> list["Minibatches"]:
        edges = self.edges[: len(self) // self.epochs + 1]
        return [Minibatches(slots, edges) for slots in np.split(self.slots, self.epochs, 1)]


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

    def indexes(self, rollout: "Rollout", rng: np.random.Generator) -> Minibatches:
        from upswing.compiler.kernels.samples import permutations  # An objective is made without waiting for Numba.

        units = rollout.units()
        total = units.shape[1]
        count = min(self.minibatches, total)
        edges = [total * part // count for part in range(self.epochs * count + 1)]
        return Minibatches(units.take(permutations(self.epochs, total, rng).ravel(), 1), tuple(edges), self.epochs)


class Replayed(NamedTuple):
    """Draw `batches` of about `batch_size` steps at random from the newest `replay_steps`.

    With memory they are whole sequences.
    """

    replay_steps: int
    batches: int
    batch_size: int
    target_kl: float | None = None

    def indexes(self, rollout: "Rollout", rng: np.random.Generator) -> Minibatches:
        units = rollout.units()
        width = min(math.ceil(self.batch_size / len(units)), units.shape[1])
        chosen = rng.integers(units.shape[1], size=self.batches * width)
        return Minibatches(units.take(chosen, 1), tuple(range(0, len(chosen) + 1, width)))
