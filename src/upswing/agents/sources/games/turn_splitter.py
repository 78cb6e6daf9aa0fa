"""From a game's moves, in which players wait for each other, to each player's own trajectory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.agents.sources.games.seat_actor import SeatActor
from upswing.compiler.kernels.jit import Array, kernel
from upswing.envs.rollout import Rollout

MOVE_ARRAYS = "obs", "pixels", "start", "legal", "action", "log_prob"


class TurnSplitter:
    """Its `rollout` has a column for each seat, with that player's moves one after another from row 0.

    A step there runs from a player's move to its next move or its end, with all the reward in between. A move whose
    sequel has not come yet stands last, not valid, for the step before it to bootstrap from, and opens the next
    rollout. `fields["player"]` says who moved.
    """

    def __init__(self, stage: SeatActor, team_reward: float) -> None:
        self._stage, self._team_reward, played = stage, team_reward, stage.rollout
        float_pixels = played.pixels.dtype.kind == "f"
        self.rollout = Rollout(
            stage.policy, played.steps + 1, played.envs, agents=1, float_pixels=float_pixels, world=False
        )
        self.rollout.table_seats = played.table_seats
        self.rollout.add_field("player", dtype=np.int64)[:] = stage.seats[1]
        self._open = np.zeros(played.envs, np.bool_)  # Whether a move is carried over,
        self._earned = np.zeros(played.envs)  # what it has earned so far,
        self._move = {name: getattr(played, name)[0].copy() for name in MOVE_ARRAYS}  # the move,
        self._memory = [part.copy() for part in played.state]  # and the memory before it.

    def deal(self, table: Rollout) -> None:
        played, rollout = self._stage.rollout, self.rollout
        self._open &= ~played.start[0, :, 0]  # The envs were started anew.
        rollout.start[:] = rollout.valid[:] = False
        rollout.reward[:] = rollout.terminated[:] = rollout.truncated[:] = 0
        rollout.masked |= played.masked
        for name, move in self._move.items():
            getattr(rollout, name)[0] = move
        for part, saved in zip(rollout.state, self._memory, strict=True):
            part[:] = saved

        moved_at, cut_at = np.full((2, rollout.steps, rollout.envs), -1)
        counts = np.zeros(rollout.envs, np.int64)
        given = played.valid, self._rewards(table), played.terminated, played.truncated
        made = rollout.valid, rollout.reward, rollout.terminated, rollout.truncated
        _deal(*(array[..., 0] for array in (*given, *made)), moved_at, cut_at, counts, self._open, self._earned)

        n, seat = np.nonzero(moved_at >= 0)
        for name in MOVE_ARRAYS:
            getattr(rollout, name)[n, seat] = getattr(played, name)[moved_at[n, seat], seat]
        n, seat = np.nonzero(cut_at >= 0)
        for name in ("obs", "pixels"):
            getattr(rollout, name)[rollout.final(0) + n, seat] = getattr(played, name)[
                played.final(0) + cut_at[n, seat], seat
            ]
        seats = np.arange(rollout.envs)
        rollout.start[counts[~self._open], seats[~self._open]] = True
        rollout.ended[:] = (rollout.terminated | rollout.truncated)[..., 0]
        self._bootstrap_last(counts)

        latest = np.where(self._open, counts, 0)  # Past a seat's last move, rows are left over from earlier rollouts.
        self._move = {name: getattr(rollout, name)[latest, seats] for name in MOVE_ARRAYS}
        self._memory = [part.copy() for part in self._stage.memory_before]

    def state(self) -> dict[str, Any]:
        return {"arrays": [self._open, self._earned, *self._move.values(), *self._memory]}

    def load_state(self, state: Mapping[str, Any]) -> None:
        for array, saved in zip(self.state()["arrays"], state["arrays"], strict=True):
            array[...] = saved

    def _rewards(self, table: Rollout) -> np.ndarray:
        """A side shares its reward here, while the moves of its players are still in step."""
        reward, (envs, slots) = self._stage.rollout.reward, self._stage.seats
        if not self._team_reward:
            return reward
        mean = table.reward[..., np.unique(slots)].mean(-1)[:, envs]
        return (1 - self._team_reward) * reward + self._team_reward * mean

    def _bootstrap_last(self, counts: np.ndarray) -> None:
        """Cut the trace after each seat's last whole step. The estimators then take the value of the next row."""
        seats = np.flatnonzero(counts)
        last = counts[seats] - 1, seats, 0
        self.rollout.truncated[last] = ~self.rollout.terminated[last]


@kernel
def _deal(
    moves: Array,
    paid: Array,
    terminates: Array,
    truncates: Array,
    valid: Array,
    reward: Array,
    terminated: Array,
    truncated: Array,
    moved_at: Array,
    cut_at: Array,
    counts: Array,
    is_open: Array,
    earned: Array,
) -> None:
    """Pack the first four, `[T, seats]`, into the next four. For each packed step, `moved_at` is the step of the table
    that made its move, and `cut_at` that which truncated it. `counts` are each seat's whole steps."""
    for seat in range(moves.shape[1]):
        n = 0
        for t in range(len(paid)):
            if moves[t, seat]:
                if is_open[seat]:
                    valid[n, seat], reward[n, seat] = True, earned[seat]
                    n += 1
                moved_at[n, seat], is_open[seat], earned[seat] = t, True, 0.0
            earned[seat] += paid[t, seat]
            if is_open[seat] and (terminates[t, seat] or truncates[t, seat]):
                valid[n, seat], reward[n, seat], is_open[seat] = True, earned[seat], False
                terminated[n, seat], truncated[n, seat] = terminates[t, seat], truncates[t, seat]
                cut_at[n, seat] = t if truncates[t, seat] else -1
                n += 1
        counts[seat] = n
