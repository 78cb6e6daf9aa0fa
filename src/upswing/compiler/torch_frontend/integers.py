"""Whole numbers, which a graph holds as float32: the operations that keep them exact, and how far."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from upswing.compiler.graph.analysis import Bounds
from upswing.compiler.graph.arrays import where
from upswing.compiler.graph.nodes import Fill, Map, Node, apply, once
from upswing.compiler.torch_frontend.rules import RULES

EXACT = 2**24  # float32 holds every whole number up to here.
TOO_LARGE = f"whole numbers that reach {EXACT:,}"

# Each entry of the result is one of the operands', or as good as one.
CHOOSING = {
    *("_to_copy", "clone", "copy", "fill", "zero", "where", "masked_fill", "nan_to_num", "constant_pad_nd"),
    *("cat", "stack", "flip", "repeat", "gather", "index", "index_select", "embedding", "scatter"),
    *("clamp", "clamp_min", "clamp_max", "relu", "sign", "floor", "ceil", "round", "trunc"),
    *("maximum", "minimum", "max", "min", "amax", "amin", "argmax", "argmin"),
}
# No partial result is larger than the result of this rule on the operands' sizes.
GROWING = {
    **{name: name for name in ("add", "mul", "abs", "sum", "cumsum", "mm", "bmm", "mv", "dot", "scatter_add")},
    **{"sub": "add", "neg": "abs", "pow": "pow"},
}
DIVIDING = {"div", "floor_divide", "fmod", "remainder"}


def extent_of(name: str, operands: Sequence[Any], options: Mapping[str, Any]) -> Node | None:
    """The operation is exact where this is under `EXACT`. None if there is no telling."""
    sizes = [apply("abs", each) if isinstance(each, Node) else each for each in operands]
    if name in DIVIDING:
        return apply("maximum", *sizes[:2])
    if name == "rsub":
        name, sizes = "add", [sizes[1], sizes[0], *sizes[2:]]
    if name not in GROWING or (name == "pow" and operands[1] not in (1, 2, 3, 4)):
        return None
    options = {key: apply("abs", each) if isinstance(each, Node) else each for key, each in options.items()}
    return RULES[GROWING[name]](*sizes, **options)


def rough_bounds(tensor: torch.Tensor) -> Bounds:
    """Of a buffer's whole numbers, by their sign and bits. A recording holds for as long as these stay the same."""
    values = tensor.numpy(force=True)
    low, high = int(values.min(initial=1)), int(values.max(initial=1))
    reach = 2 ** max(-low, high).bit_length() - 1
    return Bounds(-reach if low < 0 else low, reach)


def truncated(x: Node, dtype: torch.dtype) -> Node:
    """With whatever this processor makes of the numbers that `dtype` cannot hold."""
    nan, high, low = torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.float32).to(dtype).tolist()
    other = low if nan == high == low else where(x > 0, high, where(x < 0, low, nan))
    return apply("trunc", where(apply("abs", x) < float(torch.iinfo(dtype).max), x, other))


def unsigned_zero(x: Node) -> Node:
    """-0 + 0 is 0, which is the only zero among whole numbers."""
    return x if isinstance(x, Fill) else once(Map, "add", x, Fill(0, x.shape))
