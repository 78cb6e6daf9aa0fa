"""What a policy is shown of its own past."""

from upswing.compiler.kernels.jit import Array, kernel


@kernel
def remember(taken: Array, start: Array, blank: float, following: Array, final: Array) -> None:
    """Show `taken [N, K]` with the next observation, unless it starts an episode, and with the final one."""
    for i in range(taken.shape[0]):
        for j in range(taken.shape[1]):
            final[i, j] = taken[i, j]
            following[i, j] = blank if start[i] else taken[i, j]
