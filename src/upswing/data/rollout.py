"""The record of T steps in B envs with A agent slots each, and its minibatches."""

import math
from collections.abc import Iterator

import numpy as np

from upswing.kernels.samples import permutations
from upswing.nn.policy import Policy

POSITION_SIZE = 3


class Rollout:
    """Preallocated, time-major NumPy arrays, which envs and engines write in place.

    What the policy is shown has 2T + 1 rows. Row t is what step t acted on, and row T is where the next rollout
    begins. Where an env was reset after step t, row T + 1 + t is its true final observation.

    Engines take an `index [steps, columns, A]` of slots, numbered in row-major order over `[rows, B, A]`.
    """

    def __init__(self, policy: Policy, steps: int, envs: int) -> None:
        self.interface, self.comm = policy.interface, policy.network.comm
        self.observations, self.actions = policy.inputs.layout, policy.action_head.layout
        self.steps, self.envs, self.agents = steps, envs, policy.interface.slots
        shown, taken = (2 * steps + 1, envs, self.agents), (steps, envs, self.agents)
        comm = self.comm

        self.obs = np.zeros((*shown, self.observations.width), np.float32)
        self.start = np.zeros(shown, np.bool_)  # Memory is reset before this row.
        self.valid = np.ones(shown, np.bool_)  # False for a vector env's reset step and for an absent agent.
        self.legal = np.ones((steps + 1, envs, self.agents, self.actions.logit_count), np.bool_)
        self.masked = False  # Whether `legal` was ever written.
        self.position = np.zeros((*shown, POSITION_SIZE if comm and comm.range is not None else 0), np.float32)
        self.neighbours = np.ones((*shown, self.agents if comm and comm.neighbours else 0), np.bool_)
        self.symbols = np.full((*shown, comm.hops if comm and comm.symbols else 0), -1, np.float32)

        self.action = np.zeros((*taken, self.actions.width), np.float32)  # As drawn, before any clipping.
        self.log_prob = np.zeros(taken, np.float32)
        self.reward = np.zeros(taken, np.float64)
        self.terminated = np.zeros(taken, np.bool_)
        self.truncated = np.zeros(taken, np.bool_)  # Never together with `terminated`.
        self.ended = np.zeros((steps, envs), np.bool_)  # The whole env's episode ended at this step.
        self.infos: dict[tuple[int, int], dict[str, float]] = {}  # The numbers in its last info, by (t, b).

        # The memory before row 0, each part `[B * A, ...]`.
        self.state = [part.cpu().numpy() for part in policy.initial_state(envs * self.agents)]
        self.slots = np.arange(math.prod(shown)).reshape(shown)
        self.steps_before = np.zeros(envs, np.int64)  # Steps that each env took before row 0,
        self.age_before = np.zeros(envs, np.int64)  # and those of them in its current episode.

    def final(self, t: int) -> int:
        """The row of the final observation of an episode that ended at step t."""
        return self.steps + 1 + t

    @property
    def shown(self) -> dict[str, np.ndarray]:
        """The arrays that say what the policy is shown, by name."""
        return {name: getattr(self, name) for name in ("obs", "start", "valid", "legal", "position", "neighbours")}

    @property
    def counted(self) -> np.ndarray:
        """`[T, B, A]`: the slots that belong in a loss."""
        return self.valid[: self.steps]

    @property
    def stepped(self) -> np.ndarray:
        """`[T, B]`: the real env steps."""
        return np.logical_or.reduce(self.counted, -1) if self.agents > 1 else self.counted[..., 0]

    def begin_next(self) -> None:
        """Make the last row the first, and clear the rest."""
        for array in self.shown.values():
            array[0] = array[self.steps]
        self.clear()

    def clear(self) -> None:
        """Forget all but the first row."""
        self.start[1:], self.valid[1:] = False, not self.interface.is_team
        if self.masked:
            self.legal[1:] = True
        self.reward[:] = self.log_prob[:] = self.terminated[:] = self.truncated[:] = self.ended[:] = 0
        self.infos = {}

    def at_row(self, t: int, b: int, a: int | None = None) -> str:
        """`in env 3 at step 1,207 (episode step 41)`, for row t. Step n's results are the n-th call's."""
        return self._locate(t, b, a, 0)

    def at_step(self, t: int, b: int, a: int | None = None) -> str:
        """The same for the step taken from row t."""
        return self._locate(t, b, a, 1)

    def _locate(self, t: int, b: int, a: int | None, more: int) -> str:
        stepped, ends = self.stepped[:t, b], np.flatnonzero(self.ended[:t, b])
        age = stepped[ends[-1] + 1 :].sum() if len(ends) else self.age_before[b] + stepped.sum()
        who, names = "", self.interface.agents
        if a is not None and self.interface.is_team:
            who = f"for agent {names[a]!r} " if names else f"for the agent in slot {a} "
        return f"{who}in env {b} at step {self.steps_before[b] + stepped.sum() + more:,} (episode step {age + more:,})"

    def with_final_observations(self) -> tuple[np.ndarray, np.ndarray]:
        """An index in which each observation is followed by the one that its step really led to.

        A truncated episode's final observation is spliced in before the reset, so a critic meets it with the
        memory that it would have had. Also gives `place [T, B]`: the row of the index that holds step t.
        """
        steps, env = self.steps, np.arange(self.envs)
        spliced = np.logical_or.reduce(self.truncated & self.start[1 : steps + 1], -1)
        place = np.repeat(np.arange(steps + 1)[:, None], self.envs, 1)
        place[1:] += spliced.cumsum(0)
        index = np.empty((place[-1].max() + 1, self.envs, self.agents), np.int64)
        index[steps:] = self.slots[steps]
        index[place, env] = self.slots[: steps + 1]
        t, b = spliced.nonzero()
        index[place[t, b] + 1, b] = self.slots[steps + 1 + t, b]
        return index, place[:-1]

    def units(self) -> np.ndarray:
        """The index of the smallest pieces that can be learnt from alone: with memory an env's whole column,
        `[T, n, A]`, and otherwise one step of a whole team, `[1, n, A]`."""
        slots, stepped = self.slots[: self.steps], self.stepped
        if self.state:
            return slots[:, stepped.any(0)]
        return (slots.reshape(-1, self.agents) if stepped.all() else slots[stepped])[None]

    def minibatches(self, count: int, epochs: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """For each epoch, a fresh split into `count` indexes of nearly equal size, or fewer if units run out."""
        units = self.units()
        total = units.shape[1]
        count = min(count, total)
        for order in permutations(epochs, total, rng):
            shuffled = units.take(order, 1)
            for part in range(count):
                yield shuffled[:, total * part // count : total * (part + 1) // count]

    def store(self, other: "Rollout", first: int) -> None:
        """Copy what learning needs of a narrower rollout into the envs from `first` on."""
        envs = slice(first, first + other.envs)
        for name, array in other.record.items():
            self.record[name][:, envs] = array
        for part, source in zip(self.state, other.state, strict=True):
            part[first * self.agents : envs.stop * self.agents] = source
        self.masked |= other.masked

    @property
    def record(self) -> dict[str, np.ndarray]:
        """Every time-major array, by name."""
        taken = ("symbols", "action", "log_prob", "reward", "terminated", "truncated", "ended")
        return self.shown | {name: getattr(self, name) for name in taken}


def flat(array: np.ndarray) -> np.ndarray:
    """A view of a rollout's array with one row for each slot."""
    return array.reshape(math.prod(array.shape[:3]), *array.shape[3:])
