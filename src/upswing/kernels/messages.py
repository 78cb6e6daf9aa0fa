"""The mean message of the other agents, in O(agents). The plain twin is `nn.communication`.

Arrays are float32 `[teams * agents, size]`, a team's rows together, and `present` has a flag for each row.
"""

from upswing.kernels.compile import Array, inline, kernel
from upswing.kernels.vector import LANES, load, splat, store


@inline
def _shares(present: Array, first: int, agents: int) -> tuple[float, float]:
    """One over the number of others, for a listener that is present and for one that is absent."""
    count = 0
    for i in range(first, first + agents):
        count += present[i]
    return 1 / max(count - 1, 1), 1 / max(count, 1)


@kernel
def hear(message: Array, present: Array, agents: int, heard: Array) -> None:
    for first in range(0, len(message), agents):
        among, outside = _shares(present, first, agents)
        for j in range(0, message.shape[1], LANES):
            everyone = splat(0.0)
            for i in range(first, first + agents):
                if present[i]:
                    everyone += load(message, i, j)
            for i in range(first, first + agents):
                store(
                    heard,
                    i,
                    j,
                    (everyone - load(message, i, j)) * among if present[i] else everyone * outside,
                )


@kernel
def hear_backward(d_heard: Array, present: Array, agents: int, d_message: Array) -> None:
    """Add to `d_message` what comes back from each of its listeners."""
    for first in range(0, len(d_heard), agents):
        among, outside = _shares(present, first, agents)
        for j in range(0, d_heard.shape[1], LANES):
            everyone = splat(0.0)
            for i in range(first, first + agents):
                everyone += load(d_heard, i, j) * (among if present[i] else outside)
            for i in range(first, first + agents):
                if present[i]:
                    store(d_message, i, j, load(d_message, i, j) + everyone - load(d_heard, i, j) * among)
