"""One policy at the table: it is shown its own seats' part of each row, and its actions are put back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.agents.sources.acting import draw_noise, make_noise
from upswing.engines.interface import Engine
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.sides import Columns, matched, slots_of


class SeatActor:
    """Plays those of the policy's agents that `plays [B, P]` marks, into a `rollout` with the table's rows.

    In a team that acts at once, each env's agents stay side by side, and that rollout can be learnt from as it is.
    With turns, each seat is a column of its own that waits between its moves, and `Dealer` closes the gaps.
    """

    def __init__(self, table: Rollout, engine: Engine, plays: np.ndarray, *, greedy: bool = False) -> None:
        self._table, self.policy = table, engine.policy
        slots, self._turns = np.array(slots_of(self.policy.interface, table.interface)), table.interface.takes_turns
        if self._turns:
            envs, own = (index[:, None] for index in plays[:, slots].nonzero())
        else:
            envs, own = np.broadcast_arrays(np.flatnonzero(plays[:, slots].any(1))[:, None], np.arange(len(slots)))
        self.seats, self._slots = (envs, slots[own]), slots  # The env and the table's slot, each [N, A].
        self._plays = plays[self.seats]
        self._played = tuple(index[self._plays][:, None] for index in self.seats)

        float_pixels = table.pixels.dtype.kind == "f"
        rollout = Rollout(
            self.policy, table.steps, len(envs), agents=own.shape[1], float_pixels=float_pixels, world=False
        )
        rollout.obs[..., rollout.observations.agent_id] = own[..., None]
        rollout.table_seats = np.stack([envs[:, 0], own[:, 0]], 1)
        self.rollout, self._columns = rollout, _columns(rollout, table, slots)
        self._noise = None if greedy else make_noise(rollout)
        self._actor = engine.actor(rollout, self._noise)

        self._fresh = np.ones(envs.shape, np.bool_)  # No move has been made since the episode began.
        self._last_action, self._earned = np.zeros_like(rollout.action[0]), np.zeros(envs.shape)
        self._memory = [part.copy() for part in rollout.state]
        self.memory_before = [part.copy() for part in rollout.state]  # Before each seat's latest move.

    def begin(self, rng: np.random.Generator) -> None:
        if self._noise is not None:
            draw_noise(self._noise, self.rollout, rng)
        for part, latest in zip(self.rollout.state, self._memory, strict=True):
            part[:] = latest
        self.rollout.log_prob[:] = 0
        self._actor.begin()

    def act(self, t: int) -> None:
        rollout = self.rollout
        self._show(t)
        waits = self._turns and rollout.state
        before = self._actor.memory() if waits else []
        self._actor.act(t)
        if waits:
            moved, after = rollout.valid[t, :, 0], self._actor.memory()
            for kept, earlier, later in zip(self.memory_before, before, after, strict=True):
                kept[moved], later[~moved] = earlier[moved], earlier[~moved]
            self._actor.set_memory(after)
        self._fresh &= ~rollout.valid[t]
        own, whole = self._columns["action"]
        columns = np.arange(self._table.actions.width)[whole]
        self._table.action[t][(*self._played, columns)] = rollout.action[t][self._plays][:, own]

    def end(self) -> None:
        """Complete the rollout, now that the table's is."""
        rollout, table, envs = self.rollout, self._table, self.seats[0][:, 0]
        self._memory = self._actor.end()
        self._show(rollout.steps)
        rollout.reward[:] = table.reward[:, *self.seats]
        rollout.terminated[:] = table.terminated[:, *self.seats] & self._plays
        rollout.truncated[:] = table.truncated[:, *self.seats] & self._plays
        rollout.ended[:] = table.ended[:, envs]
        rollout.steps_before[:], rollout.age_before[:] = table.steps_before[envs], table.age_before[envs]
        for t in np.flatnonzero(rollout.truncated.any((1, 2))).tolist():
            self._copy_row(rollout.final(t))

    def state(self) -> dict[str, Any]:
        arrays = self._fresh, self._last_action, self._earned, *self._memory, *self.memory_before
        return {"arrays": list(arrays), "masked": self.rollout.masked}

    def load_state(self, state: Mapping[str, Any]) -> None:
        for array, saved in zip(self.state()["arrays"], state["arrays"], strict=True):
            array[...] = saved
        self.rollout.masked |= state["masked"]

    def _show(self, t: int) -> None:
        rollout, table = self.rollout, self._table
        self._copy_row(t)
        self._fresh |= table.start[t][self.seats]
        rollout.start[t] = self._fresh
        if table.masked:
            own, whole = self._columns["legal"]
            rollout.legal[t][..., own] = table.legal[t][self.seats][..., whole]
            # A table whose agents have different spaces is always masked, to keep their actions apart.
            rollout.masked = rollout.masked or len(table.actions.spaces) == 1 or not rollout.legal[t].all()
        if rollout.observations.looks_back:
            if t:
                moved = rollout.valid[t - 1]
                self._last_action[moved], self._earned[moved] = rollout.action[t - 1][moved], 0
                self._earned += table.reward[t - 1][self.seats]
                self._look_back(rollout.final(t - 1), np.zeros_like(self._fresh))
            self._look_back(t, self._fresh)

    def _copy_row(self, row: int) -> None:
        rollout, table = self.rollout, self._table
        rollout.valid[row] = table.valid[row][self.seats] & self._plays
        for name in ("obs", "pixels", "position", "neighbours"):
            if (array := getattr(rollout, name)).size:
                own, whole = self._columns[name]
                array[row][..., own] = getattr(table, name)[row][self.seats][..., whole]

    def _look_back(self, row: int, fresh: np.ndarray) -> None:
        layout, actions, obs = self.rollout.observations, self.rollout.actions, self.rollout.obs[row]
        for columns, past, blank in (
            (layout.previous_choices, self._last_action[..., actions.discrete], -1),
            (layout.previous_numbers, self._last_action[..., actions.real], 0),
            (layout.previous_reward, self._earned[..., None], 0),
        ):
            if columns.stop > columns.start:
                obs[..., columns] = np.where(fresh[..., None], blank, past)


class RandomSeatActor:
    """Plays the seats that `plays [B, P]` marks: uniformly among the legal choices, and within a Box's bounds."""

    def __init__(self, table: Rollout, plays: np.ndarray) -> None:
        self._table, self._plays = table, plays

    def begin(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def act(self, t: int) -> None:
        layout, legal = self._table.actions, self._table.legal[t][self._plays]
        action, lots = self._rng.uniform(-1, 1, (len(legal), layout.width)), legal * (1 + self._rng.random(legal.shape))
        for column, logits in enumerate(layout.logit_slices):
            action[:, column] = lots[:, logits].argmax(1)
        self._table.action[t][self._plays] = action

    def end(self) -> None:
        pass


def _columns(rollout: Rollout, table: Rollout, slots: np.ndarray) -> dict[str, tuple[Columns, Columns]]:
    """For each array, which of its columns are which of the table's."""
    pairs: dict[str, list[tuple[slice, slice]]] = {"obs": [], "pixels": [], "action": [], "legal": []}
    ours, theirs = rollout.actions, table.actions
    for own, slot in enumerate(slots):
        for leaf, other in zip(rollout.observations.leaves(own), table.observations.leaves(slot), strict=True):
            pairs["pixels" if rollout.observations.is_image(leaf) else "obs"].append((leaf.columns, other.columns))
        for leaf, other in zip(ours.leaves(own), theirs.leaves(slot), strict=True):
            pairs["action"].append((leaf.columns, other.columns))
            pairs["legal"] += zip(ours.logit_slices[leaf.columns], theirs.logit_slices[other.columns], strict=True)
    if table.world.size:
        pairs["obs"].append((rollout.observations.world, table.observations.world))
    everything = slice(None)
    return {name: matched(each) for name, each in pairs.items()} | {
        "position": (everything, everything),
        "neighbours": (everything, slots),
    }
