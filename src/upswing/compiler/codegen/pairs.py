"""Lays out a bf16 product as processors take it: with two terms of the sum in each 32-bit word of an operand.

    sum(a[k] * b[k] for k in range(2 * n)) = sum(dot((a[k], a[k + n]), (b[k], b[k + n])) for k in range(n))

The pairs are half an axis apart, so whichever axis is summed, they are made from two plain vectors. A word then passes
for a float32, and the product is tiled, transposed and streamed as any other of half its depth. The plain twin is the
formula as it came, which rounds each operand where it is used.
"""

import math
from collections.abc import Callable

from upswing.compiler.codegen.formulas import Apply, Formula, Load, Reduction
from upswing.compiler.codegen.layouts import spread
from upswing.compiler.graph.windows import Shape, Window

Store = Callable[[Formula, Window], int]  # Gives the address of a formula's values in this layout.


def paired(formula: Formula, shape: Shape, store: Store) -> Formula:
    """The formula of a nest of `shape`, with its bf16 product, if it has one, taken over copies that hold pairs."""
    if isinstance(formula, Apply):
        return Apply(formula.name, tuple([paired(operand, shape, store) for operand in formula.operands]))
    if not (isinstance(formula, Reduction) and formula.name == "add" and isinstance(terms := formula.operand, Apply)):
        return formula
    loads = [each for each in terms.operands if isinstance(each, Load) and not each.lookups]
    if terms.name != "bf16_multiply" or len(loads) < 2:
        return formula

    sizes = shape + formula.sizes
    halves = {k: (*sizes[:k], n // 2, *sizes[k + 1 :]) for k, n in enumerate(sizes) if k >= len(shape) and n % 2 == 0}

    def cost(axis: int) -> tuple[int, int]:
        """The fewest words to write, and of equals the axis that leaves the longest runs."""
        changing = [load for load in loads if not load.steady]
        words = sum(_footprint(load, halves[axis])[0].size for load in changing)
        return words, -sum(load.strides[axis] for load in changing)

    axis = min(halves, key=cost, default=None)
    sizes = sizes if axis is None else halves[axis]
    copies = [_pairs_of(load, sizes, axis, store) for load in loads]
    return Reduction("add", Apply("bf16_dot", tuple(copies)), sizes[len(shape) :])


def _pairs_of(load: Load, sizes: Shape, axis: int | None, store: Store) -> Load:
    """With no `axis` of even length, each number is paired with 0."""
    read, runs = _footprint(load, sizes)
    first = load._replace(strides=read.strides)
    second = 0.0 if axis is None else first._replace(address=load.address + sizes[axis] * load.strides[axis])
    layout = Window(read.shape, tuple(spread(read.shape, 1)))
    strides = [0] * len(sizes)
    for k, run in runs.items():
        strides[k] = load.strides[k] // read.strides[run] * layout.strides[run]
    return Load(store(Apply("bf16_pair", (first, second)), layout), tuple(strides), steady=load.steady)


def _footprint(load: Load, sizes: Shape) -> tuple[Window, dict[int, int]]:
    """The entries that a load reads, as evenly spaced runs, and the run along which each of its axes moves.

    Axes that touch or overlap make one run. So a picture is copied once, and not once for each patch that sees it.
    """
    runs: list[tuple[int, int]] = []
    inward: dict[int, int] = {}
    for stride, k in sorted((stride, k) for k, stride in enumerate(load.strides) if stride and sizes[k] > 1):
        if runs and stride <= math.prod(runs[-1]):
            count, inner = runs.pop()
            unit = math.gcd(inner, stride)
            runs.append((((count - 1) * inner + (sizes[k] - 1) * stride) // unit + 1, unit))
        else:
            runs.append((sizes[k], stride))
        inward[k] = len(runs)
    return Window.of(runs[::-1]), {k: len(runs) - count for k, count in inward.items()}
