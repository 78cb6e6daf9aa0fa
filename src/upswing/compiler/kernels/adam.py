"""Adam with clipping of the gradient's norm, on float32 rows `[1, size]`.

The plain twin is `engines.torch.optimizer.GuardedAdam`.
"""

import math

from upswing.compiler.kernels.jit import Array, kernel
from upswing.compiler.kernels.vector import LANES, load, splat, sqrt, store, total

LR, BETA1, BETA2, EPS, MAX_NORM, NORM, NORMS, SCALE = range(8)
CONTROL_SIZE = 8
TINY = 1e-30  # Keeps the moments of a dead unit from decaying into denormal numbers, which are slow.


@kernel
def add_up(gradients: Array, squares: Array) -> None:
    """Add the other rows of `gradients` to the first, and leave its sum of squares in `squares[0]`."""
    sums = splat(0.0)
    for j in range(0, gradients.shape[1], LANES):
        g = load(gradients, 0, j)
        for i in range(1, len(gradients)):
            g += load(gradients, i, j)
            store(gradients, 0, j, g)
        sums += g * g
    squares[0] = total(sums)


@kernel
def begin(squares: Array, control: Array, steps: Array, is_trained: Array) -> None:
    """From the sums of squares of the gradient's parts, work out its scale in `control`, and count the step."""
    whole = 0.0
    for part in range(len(squares)):
        whole += squares[part]
    control[NORM] = math.sqrt(whole)
    control[NORMS] += control[NORM]
    if math.isfinite(control[NORM]):
        control[SCALE] = min(1.0, control[MAX_NORM] / (control[NORM] + 1e-6))
        for k in range(len(steps)):
            steps[k] += is_trained[k]


@kernel
def update(
    weight: Array, gradient: Array, mean: Array, square: Array, steps: Array, control: Array, factor: float
) -> None:
    """Take step number `steps[0]` of one weight array, `factor` times as far, unless the gradient is not finite."""
    if not math.isfinite(control[NORM]):
        return
    scale, step_size = splat(control[SCALE]), splat(factor * control[LR] / (1 - control[BETA1] ** steps[0]))
    correction = splat(1 / (1 - control[BETA2] ** steps[0]))
    rate1, rate2, eps = splat(1 - control[BETA1]), splat(1 - control[BETA2]), splat(control[EPS])
    for j in range(0, weight.shape[1], LANES):
        g, first, second = scale * load(gradient, 0, j), load(mean, 0, j), load(square, 0, j)
        first += rate1 * (g + TINY - first)
        second += rate2 * (g * g + TINY - second)
        store(mean, 0, j, first)
        store(square, 0, j, second)
        store(weight, 0, j, load(weight, 0, j) - step_size * first / (sqrt(second * correction) + eps))


@kernel
def clear(row: Array) -> None:
    for j in range(0, row.shape[1], LANES):
        store(row, 0, j, splat(0.0))


@kernel
def add_to(row: Array, part: Array, power: int, control: Array) -> None:
    """Add `part`, times this power of the gradient's scale, unless any part of the gradient is not finite."""
    if math.isfinite(control[NORM]):
        scale = splat(control[SCALE] ** power)
        for j in range(0, row.shape[1], LANES):
            store(row, 0, j, load(row, 0, j) + scale * load(part, 0, j))
