"""One policy's seats in a game: acting in them, and each player's own trajectory where players take turns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from upswing.agents.sources.acting import draw_noise, make_noise, show_previous
from upswing.compiler.kernels.jit import Array, kernel
from upswing.engines.interface import Engine
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.interface import slots_of

Columns = slice | np.ndarray

MOVE_ARRAYS = "obs", "pixels", "start", "legal", "action", "log_prob"


class SeatActor:
    """Plays those of the policy's agents that `plays [B, P]` marks, into a `rollout` with the `game`'s rows.

    In a team that acts at once, each env's agents stay side by side, and that rollout can be learnt from as it is.
    With turns, each seat is a column of its own that waits between its moves, and `TurnSplitter` closes the gaps.
    """

    def __init__(self, game: Rollout, engine: Engine, plays: np.ndarray, *, greedy: bool = False) -> None:
        self._game, self.policy = game, engine.policy
        slots, self._turns = np.array(slots_of(self.policy.interface, game.interface)), game.interface.takes_turns
        if self._turns:
            envs, own = (index[:, None] for index in plays[:, slots].nonzero())
        else:
            envs, own = np.broadcast_arrays(np.flatnonzero(plays[:, slots].any(1))[:, None], np.arange(len(slots)))
        self.seats, self._slots = (envs, slots[own]), slots  # The env and the game's slot, each [N, A].
        self._plays = plays[self.seats]
        self._played = tuple(index[self._plays][:, None] for index in self.seats)

        float_pixels = game.pixels.dtype.kind == "f"
        rollout = Rollout(
            self.policy, game.steps, len(envs), agents=own.shape[1], float_pixels=float_pixels, world=False
        )
        rollout.obs[..., rollout.observations.agent_id] = own[..., None]
        rollout.table_seats = np.stack([envs[:, 0], own[:, 0]], 1)
        self.rollout, self._columns = rollout, _columns(rollout, game, slots)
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
        columns = np.arange(self._game.actions.width)[whole]
        self._game.action[t][(*self._played, columns)] = rollout.action[t][self._plays][:, own]

    def end(self) -> None:
        """Complete the rollout, now that the game's is."""
        rollout, game, envs = self.rollout, self._game, self.seats[0][:, 0]
        self._memory = self._actor.end()
        self._show(rollout.steps)
        rollout.reward[:] = game.reward[:, *self.seats]
        rollout.terminated[:] = game.terminated[:, *self.seats] & self._plays
        rollout.truncated[:] = game.truncated[:, *self.seats] & self._plays
        rollout.ended[:] = game.ended[:, envs]
        if game.measures.columns and not self._turns:
            every = game.measures.state()
            rollout.measures.store(every | {name: every[name][:, *self.seats] for name in ("values", "given")})
        rollout.steps_before[:], rollout.age_before[:] = game.steps_before[envs], game.age_before[envs]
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
        rollout, game = self.rollout, self._game
        self._copy_row(t)
        self._fresh |= game.start[t][self.seats]
        rollout.start[t] = self._fresh
        if game.masked:
            own, whole = self._columns["legal"]
            rollout.legal[t][..., own] = game.legal[t][self.seats][..., whole]
            # A game whose agents have different spaces is always masked, to keep their actions apart.
            rollout.masked = rollout.masked or len(game.actions.spaces) == 1 or not rollout.legal[t].all()
        if rollout.observations.looks_back:
            if t:
                moved = rollout.valid[t - 1]
                self._last_action[moved], self._earned[moved] = rollout.action[t - 1][moved], 0
                self._earned += game.reward[t - 1][self.seats]
                final = rollout.obs[rollout.final(t - 1)]
                show_previous(rollout, final, self._last_action, self._earned, np.zeros_like(self._fresh))
            show_previous(rollout, rollout.obs[t], self._last_action, self._earned, self._fresh)

    def _copy_row(self, row: int) -> None:
        rollout, game = self.rollout, self._game
        rollout.valid[row] = game.valid[row][self.seats] & self._plays
        for name in ("obs", "pixels", "position", "neighbours"):
            if (array := getattr(rollout, name)).size:
                own, whole = self._columns[name]
                array[row][..., own] = getattr(game, name)[row][self.seats][..., whole]


class RandomSeatActor:
    """Plays the seats that `plays [B, P]` marks: uniformly among the legal choices, and within a Box's bounds."""

    def __init__(self, game: Rollout, plays: np.ndarray) -> None:
        self._game, self._plays = game, plays

    def begin(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def act(self, t: int) -> None:
        layout, legal = self._game.actions, self._game.legal[t][self._plays]
        action, priority = (
            self._rng.uniform(-1, 1, (len(legal), layout.width)),
            legal * (1 + self._rng.random(legal.shape)),
        )
        for column, logits in enumerate(layout.logit_slices):
            action[:, column] = priority[:, logits].argmax(1)
        self._game.action[t][self._plays] = action

    def end(self) -> None:
        pass


def _columns(rollout: Rollout, game: Rollout, slots: np.ndarray) -> dict[str, tuple[Columns, Columns]]:
    """For each array, which of its columns are which of the game's."""
    pairs: dict[str, list[tuple[slice, slice]]] = {"obs": [], "pixels": [], "action": [], "legal": []}
    ours, theirs = rollout.actions, game.actions
    for own, slot in enumerate(slots):
        for leaf, other in zip(rollout.observations.leaves(own), game.observations.leaves(slot), strict=True):
            pairs["pixels" if rollout.observations.is_image(leaf) else "obs"].append((leaf.columns, other.columns))
        for leaf, other in zip(ours.leaves(own), theirs.leaves(slot), strict=True):
            pairs["action"].append((leaf.columns, other.columns))
            pairs["legal"] += zip(ours.logit_slices[leaf.columns], theirs.logit_slices[other.columns], strict=True)
    if game.world.size:
        pairs["obs"].append((rollout.observations.world, game.observations.world))
    everything = slice(None)
    return {name: _matched(each) for name, each in pairs.items()} | {
        "position": (everything, everything),
        "neighbours": (everything, slots),
    }


def _matched(pairs: Sequence[tuple[slice, slice]]) -> tuple[Columns, Columns]:
    """Pairs of equally long ranges of columns, as two indexes. Each is a slice if it can be, which is quicker."""
    found = {
        own: whole for ranges in pairs for own, whole in zip(*(range(r.start, r.stop) for r in ranges), strict=True)
    }
    own = sorted(found)
    return _index(own), _index([found[column] for column in own])


def _index(columns: list[int]) -> Columns:
    span = range(columns[0], columns[-1] + 1) if columns else range(0)
    return slice(span.start, span.stop) if columns == list(span) else np.array(columns)


class TurnSplitter:
    """Its `rollout` has a column for each seat, with that player's moves one after another from row 0.

    A step there runs from a player's move to its next move or its end, with all the reward in between. A move whose
    sequel has not come yet stands last, not valid, for the step before it to bootstrap from, and opens the next
    rollout. `fields["player"]` says who moved.
    """

    def __init__(self, actor: SeatActor, team_reward: float) -> None:
        self._actor, self._team_reward, played = actor, team_reward, actor.rollout
        float_pixels = played.pixels.dtype.kind == "f"
        self.rollout = Rollout(
            actor.policy, played.steps + 1, played.envs, agents=1, float_pixels=float_pixels, world=False
        )
        self.rollout.table_seats = played.table_seats
        self.rollout.add_field("player", dtype=np.int64)[:] = actor.seats[1]
        self._open = np.zeros(played.envs, np.bool_)  # Whether a move is carried over,
        self._earned = np.zeros(played.envs)  # what it has earned so far,
        self._move = {name: getattr(played, name)[0].copy() for name in MOVE_ARRAYS}  # the move,
        self._memory = [part.copy() for part in played.state]  # and the memory before it.

    def split(self, game: Rollout) -> None:
        played, rollout = self._actor.rollout, self.rollout
        self._open &= ~played.start[0, :, 0]  # The envs were started anew.
        rollout.start[:] = rollout.valid[:] = False
        rollout.reward[:] = rollout.terminated[:] = rollout.truncated[:] = 0
        rollout.masked |= played.masked
        for name, move in self._move.items():
            getattr(rollout, name)[0] = move
        for part, saved in zip(rollout.state, self._memory, strict=True):
            part[:] = saved

        moved_at, truncated_at = np.full((2, rollout.steps, rollout.envs), -1)
        counts = np.zeros(rollout.envs, np.int64)
        given = played.valid, self._rewards(game), played.terminated, played.truncated
        made = rollout.valid, rollout.reward, rollout.terminated, rollout.truncated
        _pack_moves(
            *(array[..., 0] for array in (*given, *made)), moved_at, truncated_at, counts, self._open, self._earned
        )

        n, seat = np.nonzero(moved_at >= 0)
        for name in MOVE_ARRAYS:
            getattr(rollout, name)[n, seat] = getattr(played, name)[moved_at[n, seat], seat]
        n, seat = np.nonzero(truncated_at >= 0)
        for name in ("obs", "pixels"):
            final = getattr(played, name)[played.final(0) + truncated_at[n, seat], seat]
            getattr(rollout, name)[rollout.final(0) + n, seat] = final
        seats = np.arange(rollout.envs)
        rollout.start[counts[~self._open], seats[~self._open]] = True
        rollout.ended[:] = (rollout.terminated | rollout.truncated)[..., 0]
        self._bootstrap_last(counts)

        latest = np.where(self._open, counts, 0)  # Past a seat's last move, rows are left over from earlier rollouts.
        self._move = {name: getattr(rollout, name)[latest, seats] for name in MOVE_ARRAYS}
        self._memory = [part.copy() for part in self._actor.memory_before]

    def state(self) -> dict[str, Any]:
        return {"arrays": [self._open, self._earned, *self._move.values(), *self._memory]}

    def load_state(self, state: Mapping[str, Any]) -> None:
        for array, saved in zip(self.state()["arrays"], state["arrays"], strict=True):
            array[...] = saved

    def _rewards(self, game: Rollout) -> np.ndarray:
        """A side shares its reward here, while the moves of its players are still in step."""
        reward, (envs, slots) = self._actor.rollout.reward, self._actor.seats
        if not self._team_reward:
            return reward
        mean = game.reward[..., np.unique(slots)].mean(-1)[:, envs]
        return (1 - self._team_reward) * reward + self._team_reward * mean

    def _bootstrap_last(self, counts: np.ndarray) -> None:
        """Cut the trace after each seat's last whole step. The estimators then take the value of the next row."""
        seats = np.flatnonzero(counts)
        last = counts[seats] - 1, seats, 0
        self.rollout.truncated[last] = ~self.rollout.terminated[last]


@kernel
def _pack_moves(
    moves: Array,
    paid: Array,
    terminates: Array,
    truncates: Array,
    valid: Array,
    reward: Array,
    terminated: Array,
    truncated: Array,
    moved_at: Array,
    truncated_at: Array,
    counts: Array,
    is_open: Array,
    earned: Array,
) -> None:
    """Pack the first four, `[T, seats]`, into the next four. For each packed step, `moved_at` is the step of the game
    that made its move, and `truncated_at` that which truncated it. `counts` are each seat's whole steps."""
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
                truncated_at[n, seat] = t if truncates[t, seat] else -1
                n += 1
        counts[seat] = n
