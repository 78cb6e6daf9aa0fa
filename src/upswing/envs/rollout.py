"""The record of T steps in B envs with A agent slots each."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from upswing.compiler.kernels.samples import splice
from upswing.envs.measures import Measures
from upswing.nn.policy import Policy

POSITION_SIZE = 3


class Rollout:
    """Preallocated, time-major NumPy arrays, which envs and engines write in place.

    What the policy is shown has 2T + 1 rows. Row t is what step t acted on, and row T is where the next rollout
    begins. Where an env was reset after step t, row T + 1 + t is its true final observation.

    Engines take an `index [steps, columns, A]` of slots, numbered in row-major order over `[rows, B, A]`.

    Images of bytes stay bytes unless `float_pixels` is set. Without `world` a central critic's input is left at zero.
    `agents` makes it narrower than the policy's team.
    """

    def __init__(
        self,
        policy: Policy,
        steps: int,
        envs: int,
        *,
        agents: int | None = None,
        float_pixels: bool = False,
        world: bool = True,
    ) -> None:
        self.interface, self.comm = policy.interface, policy.network.comm
        self.observations, self.actions = policy.inputs.layout, policy.action_head.layout
        self.output_count = policy.action_head.output_size
        self.steps, self.envs, self.agents = steps, envs, agents or policy.interface.slots
        shown, taken = (2 * steps + 1, envs, self.agents), (steps, envs, self.agents)
        comm, layout = self.comm, self.observations

        self.obs = np.zeros((*shown, layout.width), np.float32)
        self.obs[..., layout.agent_id] = np.arange(self.agents)[:, None]
        as_bytes = layout.pixels_are_bytes and not float_pixels
        self.pixels = np.zeros((*shown, layout.pixel_count), np.uint8 if as_bytes else np.float32)
        self.world = np.zeros((*shown[:2], layout.world.stop - layout.world.start if world else 0), np.float32)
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
        self.measures = Measures(*taken)
        self.fields: dict[str, np.ndarray] = {}  # Whatever else a source records, each `[T, B, A, ...]`.

        # The memory before row 0, each part `[B * A, ...]`.
        self.state = [part.cpu().numpy() for part in policy.initial_state(envs * self.agents)]
        self.slots = np.arange(math.prod(shown)).reshape(shown)
        self.steps_before = np.zeros(envs, np.int64)  # Steps that each env took before row 0,
        self.age_before = np.zeros(envs, np.int64)  # and those of them in its current episode.
        self.first_env = 0  # The number that messages give env 0, where this is a part of a wider rollout.
        self.table_seats: np.ndarray | None = None  # `[B, 2]`: in a game, the true env and first agent of each.
        self._uploads: dict[int, Tensor] | None = None

    def part(self, envs: slice) -> "Rollout":
        """Views of the time-major arrays for some of the envs, for kernels to write to."""
        part = copy.copy(self)
        vars(part).update({name: getattr(self, name)[:, envs] for name in {*self.record, "slots"} - self.fields.keys()})
        part.envs = part.slots.shape[1]
        return part

    def add_field(self, name: str, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """A further array `[T, B, A, *shape]`, which workers, the replay and checkpoints carry to the objective."""
        if name not in self.fields:
            self.fields[name] = np.zeros((*self.log_prob.shape, *shape), dtype)
        return self.fields[name]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """A promise that nothing is written inside the block, so that each array goes to a device only once."""
        before, self._uploads = self._uploads, self._uploads or {}
        try:
            yield
        finally:
            self._uploads = before

    def tensor(self, array: np.ndarray, device: torch.device) -> Tensor:
        """One of the rollout's own arrays on `device`. On the CPU it is a view."""
        uploads = {} if self._uploads is None else self._uploads
        if id(array) not in uploads:
            uploads[id(array)] = torch.from_numpy(array).to(device)
        return uploads[id(array)]

    def final(self, t: int) -> int:
        """The row of the final observation of an episode that ended at step t."""
        return self.steps + 1 + t

    def note_mask(self) -> None:
        self.masked = True

    @property
    def shown(self) -> dict[str, np.ndarray]:
        """The arrays that say what the policy is shown, by name."""
        names = "obs", "pixels", "world", "start", "valid", "legal", "position", "neighbours"
        return {name: getattr(self, name) for name in names}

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
        self.measures.clear()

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
        env, first = (self.first_env + b, 0) if self.table_seats is None else self.table_seats[b]
        if a is not None and self.interface.is_team:
            who = f"for agent {names[first + a]!r} " if names else f"for the agent in slot {a} "
        step = self.steps_before[b] + stepped.sum() + more
        return f"{who}in env {env} at step {step:,} (episode step {age + more:,})"

    def with_final_observations(self) -> tuple[np.ndarray, np.ndarray]:
        """An index in which each observation is followed by the one that its step really led to.

        A truncated episode's final observation is spliced in before the reset, so a critic meets it with the
        memory that it would have had. Also gives `place [T, B]`: the row of the index that holds step t.
        """
        index, place = np.empty_like(self.slots), np.empty((self.steps + 1, self.envs), np.int64)
        return index[: splice(self.truncated, self.start, index, place)], place[:-1]

    def units(self) -> np.ndarray:
        """The index of the smallest pieces that can be learnt from alone: with memory an env's whole column,
        `[T, n, A]`, and otherwise one step of a whole team, `[1, n, A]`."""
        slots, stepped = self.slots[: self.steps], self.stepped
        if self.state:
            return slots[:, stepped.any(0)]
        return (slots.reshape(-1, self.agents) if np.count_nonzero(stepped) == stepped.size else slots[stepped])[None]

    @property
    def record(self) -> dict[str, np.ndarray]:
        """Every time-major array, by name."""
        taken = ("symbols", "action", "log_prob", "reward", "terminated", "truncated", "ended")
        return self.shown | {name: getattr(self, name) for name in taken} | self.fields

    def store(self, record: Mapping[str, np.ndarray], state: Sequence[np.ndarray], first: int = 0) -> None:
        """Copy the `record` and the first memory of a rollout, which may be narrower, into the envs from `first` on."""
        envs, record = slice(first, first + record["ended"].shape[1]), self.split_pixels(record)
        for name in record.keys() - self.record.keys():
            self.add_field(name, *record[name].shape[3:], dtype=record[name].dtype)
        for name, array in self.record.items():
            if array.size:
                array[:, envs] = record[name]
        for part, source in zip(self.state, state, strict=True):
            part[first * self.agents : envs.stop * self.agents] = source

    def split_pixels(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """A checkpoint with no `pixels` has them as the last columns of `obs`."""
        if "pixels" in saved:
            return saved
        obs, pixels = np.split(saved["obs"], [self.observations.width], -1)
        return {**saved, "obs": obs, "pixels": pixels}


def flat(array: Any) -> Any:
    """A view of a rollout's array or tensor with one row for each slot."""
    return array.reshape(math.prod(array.shape[:3]), *array.shape[3:])
