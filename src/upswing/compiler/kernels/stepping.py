"""What happens around a compiled task's own `step`, for B envs with A agent slots. It is the same for every task."""

import numpy as np

from upswing.compiler.kernels.jit import Array, kernel

SHIFT, SCALE, LOW, HIGH, WHOLE = range(5)
# What a task's step came to: it terminated or was truncated; or it raised, left no legal action, or named no player.
OVER, CUT, RAISED, STUCK, NOBODY = range(5)
OUTCOMES = 5


@kernel
def map_actions(action: Array, mapping: Array, mapped: Array) -> None:
    """Bring `action [B, A, K]` into the action space."""
    for b in range(action.shape[0]):
        for a in range(action.shape[1]):
            for k in range(action.shape[2]):
                wanted = mapping[SHIFT, k] + mapping[SCALE, k] * action[b, a, k]
                wanted = min(max(wanted, mapping[LOW, k]), mapping[HIGH, k])
                mapped[b, a, k] = np.rint(wanted) if mapping[WHOLE, k] else np.float32(wanted)


@kernel
def open_row(acted: Array, present: Array, obs: Array) -> None:
    """Blank `obs [B, A, width]`, and let everyone who acts stay unless the task says not."""
    for b in range(obs.shape[0]):
        for a in range(obs.shape[1]):
            present[b, a] = acted[b, a]
            for j in range(obs.shape[2]):
                obs[b, a, j] = 0


@kernel
def count_step(outcome: Array, ages: Array, limit: int, ended: Array, states: Array, info: Array) -> None:
    """Find the envs whose episodes have ended, and keep the first entries of their states."""
    for b in range(len(ages)):
        ages[b] += 1
        ended[b] = outcome[b, OVER] | outcome[b, CUT] | (ages[b] == limit)
        if ended[b]:
            ages[b] = 0
            for i in range(info.shape[1]):
                info[b, i] = states[b, i]


@kernel
def set_flags(
    outcome: Array,
    ended: Array,
    acted: Array,
    terminated: Array,
    truncated: Array,
    present: Array,
    start: Array,
    final_present: Array,
    final_start: Array,
) -> None:
    """`terminated [B, A]` comes in as the agents that left. An env that ended is emptied for its reset."""
    for b in range(acted.shape[0]):
        for a in range(acted.shape[1]):
            start[b, a] = present[b, a] & (terminated[b, a] | ~acted[b, a])
            terminated[b, a] = acted[b, a] & (terminated[b, a] | outcome[b, OVER])
            if ended[b]:
                truncated[b, a] = acted[b, a] & ~terminated[b, a]
                final_present[b, a], final_start[b, a] = present[b, a], start[b, a]
                present[b, a], start[b, a] = False, True


@kernel
def set_aside(ended: Array, shown: Array, final: Array) -> None:
    """Move `shown [B, A, width]` to `final` in the envs that ended, leaving zeros."""
    for b in range(shown.shape[0]):
        if not ended[b]:
            continue
        for a in range(shown.shape[1]):
            for j in range(shown.shape[2]):
                final[b, a, j], shown[b, a, j] = shown[b, a, j], 0


@kernel
def end_games(
    outcome: Array, ended: Array, terminated: Array, truncated: Array, to_move: Array, start: Array, final: Array
) -> None:
    """End every player's episode `[B, A]` in the games that ended. `final` marks those with a last observation."""
    for b in range(to_move.shape[0]):
        if not ended[b]:
            continue
        for a in range(to_move.shape[1]):
            terminated[b, a] = outcome[b, OVER]
            truncated[b, a] = final[b, a] = not outcome[b, OVER]
            to_move[b, a], start[b, a] = False, True


@kernel
def forbid_all(legal: Array) -> None:
    for b in range(legal.shape[0]):
        for a in range(legal.shape[1]):
            for j in range(legal.shape[2]):
                legal[b, a, j] = False


@kernel
def check_masks(present: Array, legal: Array, choices: Array, outcome: Array) -> None:
    """Mark the envs where `legal [B, A, sum(choices)]` leaves an agent's sub-action no choice. Such an agent, and
    an absent one, is then allowed everything, so that there is always something to draw from."""
    for b in range(legal.shape[0]):
        for a in range(legal.shape[1]):
            playable, first = present[b, a], 0
            for k in range(len(choices)):
                found = False
                for j in range(first, first + choices[k]):
                    found |= legal[b, a, j]
                playable, first = playable & found, first + choices[k]
            if not playable:
                outcome[b, STUCK] |= present[b, a]
                for j in range(legal.shape[2]):
                    legal[b, a, j] = True


@kernel
def show_states(states: Array, world: Array) -> None:
    for b in range(states.shape[0]):
        for j in range(states.shape[1]):
            world[b, j] = states[b, j]
