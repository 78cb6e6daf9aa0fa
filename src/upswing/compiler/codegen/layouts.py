"""Where a node's values lie. Until a plan is linked, an address is a symbol's number and an offset from it."""

import itertools
import math
from collections.abc import Sequence

from upswing.compiler.codegen.formulas import FLOAT_BYTES, LINE
from upswing.compiler.graph.windows import Shape, Window, row_major

SYMBOL = 2**48  # The addresses of one symbol.


def arrange(shape: Shape, used: Window, innermost: Sequence[int]) -> Window:
    """A layout, in bytes, for an array of `shape` that has these axes of `used`, a window on it, contiguous.

    The array's own axes are cut into factors where that needs it.
    """
    cuts = {1, math.prod(shape), *row_major(shape)}
    for stride in filter(None, used.strides):
        if all(each % stride == 0 or stride % each == 0 for each in cuts) and stride < max(cuts):
            cuts.add(stride)
    factors = {inner: outer // inner for outer, inner in itertools.pairwise(sorted(cuts, reverse=True))}
    last = list(dict.fromkeys(used.strides[axis] for axis in innermost if used.strides[axis] in factors))
    order = [each for each in factors if each not in last] + last
    strides = dict(zip(order, spread([factors[each] for each in order], len(last)), strict=True))
    return Window.of((size, strides[each]) for each, size in factors.items())


def plain(shape: Shape) -> Window:
    return Window.of(zip(shape, spread(shape, 0), strict=True))


def spread(sizes: Sequence[int], run: int) -> list[int]:
    """Strides in bytes, with the last `run` axes as rows that begin on a cache line.

    Long rows are an odd number of lines apart. At a power of two, a column would fall into a few of the cache's sets.
    """
    outer, inner = sizes[: len(sizes) - run], sizes[len(sizes) - run :]
    width = math.prod(inner)
    if width > LINE:
        lines = math.ceil(width / LINE)
        width = LINE * (lines + 1 if lines % 8 == 0 else lines)
    return [FLOAT_BYTES * stride for stride in [each * width for each in row_major(outer)] + row_major(inner)]


def span(layout: Window) -> int:
    """In bytes, rounded up to whole cache lines."""
    reach = FLOAT_BYTES + sum((size - 1) * stride for size, stride in layout.axes)
    return math.ceil(reach / (LINE * FLOAT_BYTES)) * LINE * FLOAT_BYTES
