"""What happens around a compiled task's own `step`, for B envs with A agent slots. It is the same for every task."""

import numpy as np

from upswing.kernels.compile import Array, kernel

SHIFT, SCALE, LOW, HIGH, WHOLE = range(5)
OVER, CUT, FAILED = range(3)  # What a task's step came to: it terminated, was truncated, or raised.


@kernel
def before_step(action: Array, mapping: Array, mapped: Array, acted: Array, present: Array) -> None:
    """Bring `action [B, A, K]` into the action space, and let everyone who acts stay unless the task says not."""
    for b in range(action.shape[0]):
        for a in range(action.shape[1]):
            present[b, a] = acted[b, a]
            for k in range(action.shape[2]):
                wanted = mapping[SHIFT, k] + mapping[SCALE, k] * action[b, a, k]
                wanted = min(max(wanted, mapping[LOW, k]), mapping[HIGH, k])
                mapped[b, a, k] = np.rint(wanted) if mapping[WHOLE, k] else np.float32(wanted)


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
        for a in range(shown.shape[1] if ended[b] else 0):
            for j in range(shown.shape[2]):
                final[b, a, j], shown[b, a, j] = shown[b, a, j], 0
