"""One rule for each of torch's operations: the same function, of nodes. Its gradient follows from that.

A rule has the name and the arguments of the `aten` operation, and serves its in-place form too. Views need none, and
an operation without one is taken apart by torch's own decomposition, if it has one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from upswing.base.errors import ConfigError
from upswing.compiler.graph import arrays
from upswing.compiler.graph.analysis import FLOAT_MAX
from upswing.compiler.graph.arrays import (
    Axes,
    clamp,
    detach,
    equal,
    largest,
    mean,
    move,
    product,
    reshape,
    total,
    unsqueeze,
    where,
)
from upswing.compiler.graph.nodes import Fill, Node, Operand, Pick, Segment, apply, broadcast, is_filled, view
from upswing.compiler.graph.windows import Window, row_major

Rule = Callable[..., Any]
REDUCTIONS: tuple[Rule, ...] = (lambda x: x, mean, total)  # As torch numbers those of a loss.
MEAN = 1
# Their parts would give another gradient than torch's own at some points, such as NaN at 0.
UNLIKE_THEIR_PARTS = {"renorm", "sinc", "special_xlog1py"}


class UnsupportedError(ConfigError):
    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"The native engine cannot run {self.what}. Use engine='auto' or 'torch'."


class InexactError(UnsupportedError):
    """Raised while a recording runs, by whole numbers that it cannot hold."""


def _named(name: str) -> Rule:
    return functools.partial(apply, name)


exp, log, sqrt, tanh, sigmoid, absolute = map(_named, ("exp", "log", "sqrt", "tanh", "sigmoid", "abs"))


def _divided(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return apply("floor_divide", a, b)
    return apply("trunc", a / b) if rounding_mode == "trunc" else a / b


def _clamped(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if min and max and min.learns:  # Where the bounds meet, torch sends the lower one no gradient.
        min = where(min < max, min, detach(min))
    return clamp(x, min, max)


def _times_log(x: Node, y: Node) -> Node:
    """0 where `x` is, in the gradient too."""
    is_unbounded = apply("or", apply("less_equal", y, 0), equal(y, math.inf))
    return x * log(where(apply("and", equal(x, 0), is_unbounded), 1, y))


# Their plain numbers are read from memory, so that a new value of one needs no new code.
ARITHMETIC: dict[str, Rule] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _divided,
    **{name: _named(name) for name in ("floor_divide", "fmod", "remainder", "lerp")},
    "xlogy": _times_log,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "lt": _named("less"),
    "le": _named("less_equal"),
    "gt": lambda a, b: apply("less", b, a),
    "ge": lambda a, b: apply("less_equal", b, a),
    "eq": equal,
    "ne": _named("unequal"),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fill": lambda x, value: broadcast(value, x.shape),
    "clamp": _clamped,
    "clamp_min": lambda x, low: clamp(x, low),
    "clamp_max": lambda x, high: clamp(x, None, high),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
}

RULES: dict[str, Rule] = {
    **ARITHMETIC,
    **{name: _named(name) for name in ("relu", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid")},
    **{name: _named(name) for name in ("erf", "sin", "cos", "floor", "trunc", "round", "log2", "log10")},
    **{name: _named(name) for name in ("maximum", "minimum")},
    **dict.fromkeys(("clone", "_to_copy"), lambda x: x),
    **dict.fromkeys(("logical_and", "bitwise_and"), _named("and")),
    **dict.fromkeys(("logical_or", "bitwise_or"), _named("or")),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: equal(x, 0)),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: apply("unequal", equal(a, 0), equal(b, 0))),
    **dict.fromkeys(("mm", "bmm"), product),
    "copy": lambda x, source, non_blocking=False: broadcast(source, x.shape),
    "zero": lambda x: Fill(0, x.shape),
    "neg": lambda x: -x,
    "ceil": lambda x: -apply("floor", -x),
    "sign": lambda x: (x > 0) - (x < 0),
    "isnan": lambda x: apply("unequal", x, x),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
    "celu": lambda x, alpha=1: elu(x, alpha, 1, 1 / alpha),
    "hardtanh": lambda x, low=-1, high=1: where(x > low, where(x < high, x, high), detach(clamp(x, low))),
    "hardswish": lambda x: where(x < 3, x * hardsigmoid(x), x),
    "hardshrink": lambda x, limit=0.5: where(absolute(x) > limit, x, where(equal(x, x), 0, math.nan)),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, where(x > 0, 0, x) * slope),
    "log_sigmoid_forward": lambda x: (-softplus(-x), None),
    "sum": lambda x, dim=None, keepdim=False: total(x, dim, keepdim),
    "mean": lambda x, dim=None, keepdim=False: mean(x, dim, keepdim),
    "std": lambda *arguments, **options: _root(var(*arguments, **options)),
    "amax": largest,
    "amin": lambda x, dim=None, keepdim=False: -largest(-x, dim, keepdim),
    "all": lambda x, dim=None, keepdim=False: equal(any_(equal(x, 0), dim, keepdim), 0),
    "argmin": lambda x, dim=None, keepdim=False: argmax(-x, dim, keepdim),
    "cumsum": arrays.running,
    "addmm": lambda bias, a, b, beta=1, alpha=1: product(a, b) * alpha + (bias * beta if beta else 0),
    "baddbmm": lambda bias, a, b, beta=1, alpha=1: product(a, b) * alpha + (bias * beta if beta else 0),
    "mv": lambda a, b: total(a * b, -1),
    "dot": lambda a, b: total(a * b),
    "cat": lambda parts, dim=0: arrays.concatenate(parts, dim),
    "stack": lambda parts, dim=0: arrays.concatenate([unsqueeze(part, dim) for part in parts], dim),
    "gather": lambda x, dim, index: view(x, *arrays.along(x.shape, dim, index)),
    "index_select": arrays.take,
    "scatter_add": lambda x, dim, index, source: x + _scattered(x, dim, index, source),
}


def rule(function: Rule) -> Rule:
    RULES[function.__name__.removesuffix("_")] = function
    return function


@rule
def pow_(x: Operand, exponent: Operand) -> Operand:
    if isinstance(x, Node) and exponent in (1, 2, 3, 4, 0.5, -0.5, -1, -2):
        assert not isinstance(exponent, Node)
        factor = sqrt(x) if abs(exponent) == 0.5 else x
        return math.prod([factor if exponent > 0 else 1 / factor] * math.ceil(abs(exponent)))
    return apply("power", x, exponent)


@rule
def any_(x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    """Unlike in other reductions, an empty list of axes means none."""
    return apply("unequal", x, 0) if dim == [] else largest(apply("unequal", x, 0), dim, keepdim)


@rule
def nan_to_num(x: Node, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Node:
    high, low = FLOAT_MAX if posinf is None else posinf, -FLOAT_MAX if neginf is None else neginf
    other = high if nan == high == low else where(x > 0, high, where(x < 0, low, nan or 0))
    return where(absolute(x) < math.inf, x, other)


@rule
def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return where(x * beta > threshold, x, apply("log1p", exp(clamp(x * beta, None, threshold))) / beta)


@rule
def hardsigmoid(x: Node) -> Node:
    return where(absolute(x) < 3, x + 3, detach(clamp(x + 3, 0, 6))) / 6


@rule
def elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return where(x > 0, x, apply("expm1", clamp(x, None, 0) * input_scale) * alpha) * scale


@rule
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


@rule
def prod(x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    """Half by half, which keeps the gradient right where a factor is 0."""
    y = reshape(x, (x.size,)) if dim is None else move(x, dim, -1)
    while (half := math.ceil(y.shape[-1] / 2)) < y.shape[-1]:
        y = arrays.pad(y, [(0, y.shape[-1] % 2)], 1)
        y = arrays.narrow(y, -1, 0, half) * arrays.narrow(y, -1, half, half)
    return move(y, -1, dim) if keepdim and dim is not None else reshape(y, y.shape[:-1])


@rule
def var(x: Node, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> Node:
    centred = x - mean(x, dim, True)
    squares = total(centred * centred, dim, keepdim)
    return squares / max(x.size // squares.size - (1 if correction is None else correction), 0)


@rule
def var_mean(x: Node, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return var(x, dim, correction=correction, keepdim=keepdim), mean(x, dim, keepdim)


@rule
def linalg_vector_norm(x: Node, order: float = 2, dim: Axes = None, keepdim: bool = False) -> Node:
    if order not in (1, 2, math.inf):
        raise UnsupportedError(f"a norm of order {order}")
    if order == 2:
        return _root(total(x * x, dim, keepdim))
    return (total if order == 1 else largest)(absolute(x), dim, keepdim)


@rule
def _euclidean_dist(a: Node, b: Node) -> Node:
    squares = total(a * a, -1, True) + unsqueeze(total(b * b, -1), -2) - product(a, move(b, -1, -2)) * 2
    return _root(clamp(squares, 0))


@rule
def huber_loss(a: Node, b: Node, reduction: int = MEAN, delta: float = 1) -> Node:
    size = absolute(a - b)
    near = where(size < delta, size, 0)
    return REDUCTIONS[reduction](where(size < delta, near * near * 0.5, (size - 0.5 * delta) * delta))


@rule
def smooth_l1_loss(a: Node, b: Node, reduction: int = MEAN, beta: float = 1) -> Node:
    if not beta:
        raise UnsupportedError("a smooth L1 loss with beta=0")
    return huber_loss(a, b, reduction, beta) / beta


def _root(squares: Node) -> Node:
    """With no gradient at 0."""
    return where(squares, sqrt(where(squares, squares, 1)), 0)


@rule
def max_(x: Node, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return largest(x)
    return [unsqueeze(part, dim) if keepdim else part for part in arrays.first_largest(move(x, dim, -1))]


@rule
def min_(x: Node, dim: int | None = None, keepdim: bool = False) -> Any:
    found = max_(-x, dim, keepdim)
    return -found if dim is None else (0 - found[0], found[1])  # `-` would make 0 into -0.


@rule
def argmax(x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    return max_(reshape(x, (x.size,)) if dim is None else x, dim or 0, keepdim)[1]


@rule
def _softmax(x: Node, dim: int, half_to_float: bool) -> Node:
    weight = exp(x - largest(detach(x), dim, True))
    return weight * (1 / total(weight, dim, True))


@rule
def _safe_softmax(x: Node, dim: int, dtype: Any = None) -> Node:
    """Zeros where everything is masked out."""
    weight = exp(x - clamp(largest(detach(x), dim, True), -FLOAT_MAX))
    return weight * (1 / clamp(total(weight, dim, True), 0.5))


@rule
def _log_softmax(x: Node, dim: int, half_to_float: bool) -> Node:
    shifted = x - largest(detach(x), dim, True)
    return shifted - log(total(exp(shifted), dim, True))


@rule
def logsumexp(x: Node, dim: Axes, keepdim: bool = False) -> Node:
    peak = nan_to_num(largest(detach(x), dim, True), 0, 0, 0)
    summed = log(total(exp(x - peak), dim, keepdim))
    return summed + reshape(peak, summed.shape)


@rule
def _scaled_dot_product_flash_attention_for_cpu(
    query: Node,
    key: Node,
    value: Node,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, None]:
    if dropout or key.shape[1] != query.shape[1]:
        raise UnsupportedError("attention with dropout or with grouped queries")
    scores = product(query, move(key, -1, -2)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        later = unsqueeze(arrays.positions(query.shape[-2]), 1) < arrays.positions(key.shape[-2])
        scores = where(later, -math.inf, scores)
    return product(_safe_softmax(scores + (attn_mask or 0), -1), value), None


@rule
def native_layer_norm(x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float) -> Any:
    axes = range(-len(shape), 0)
    centred = x - mean(x, axes, True)
    return centred * (1 / sqrt(mean(centred * centred, axes, True) + eps)) * (weight or 1) + (bias or 0), None, None


@rule
def native_group_norm(x: Node, weight: Node | None, bias: Node | None, *sizes: Any) -> Any:
    count, channels, area, groups, eps = sizes
    grouped = reshape(x, (count, groups, channels // groups * area))
    y = reshape(native_layer_norm(grouped, grouped.shape[2:], None, None, eps)[0], x.shape)
    return move(move(y, 1, -1) * (weight or 1) + (bias or 0), -1, 1), None, None


@rule
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Node:
    if transposed:
        raise UnsupportedError("a transposed convolution")
    filters, channels, *sizes = weight.shape
    stride, padding, dilation = (_each_side(each, len(sizes)) for each in (stride, padding, dilation))
    x = arrays.pad(x, [(margin, margin) for margin in padding])
    seen = arrays.patches(reshape(x, (x.shape[0], groups, 1, channels, *x.shape[2:])), sizes, stride, dilation)
    weight = reshape(weight, (groups, filters // groups, *[1] * len(sizes), channels, *sizes))
    y = total(move(seen, 3, 3 + len(sizes)) * weight, range(-1 - len(sizes), 0))
    y = reshape(y, (x.shape[0], filters, *y.shape[3:]))
    return y + reshape(bias, (filters, *[1] * len(sizes))) if bias else y


@rule
def max_pool2d_with_indices(
    x: Node, size: Sequence[int], stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Any:
    seen = _pooled(x, size, stride, padding, dilation, ceil_mode, -math.inf)
    return arrays.first_largest(seen, 2)[0], None


@rule
def avg_pool2d(
    x: Node,
    size: Sequence[int],
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    ones = Fill(1, x.shape[-2:])
    counts = _pooled(ones, size, stride, padding, (1,), ceil_mode, 0, float(count_padding))
    return total(_pooled(x, size, stride, padding, (1,), ceil_mode, 0), (-2, -1)) / (divisor or total(counts, (-2, -1)))


def _pooled(
    x: Node, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, beyond: float, margin: Any = None
) -> Node:
    size, stride, padding, dilation = (_each_side(each, 2) for each in (size, stride or size, padding, dilation))
    x = arrays.pad(x, [(each, each) for each in padding], beyond if margin is None else margin)
    if ceil_mode:
        ends = []
        for side, length, step, edge, gap in zip(x.shape[-2:], size, stride, padding, dilation, strict=True):
            span = gap * (length - 1) + 1
            last = math.ceil((side - span) / step) * step
            ends.append((0, last + span - side if last < side - edge else 0))
        x = arrays.pad(x, ends, beyond)
    return arrays.patches(x, size, stride, dilation)


def _each_side(values: Sequence[int], count: int) -> Sequence[int]:
    return list(values) * (count // len(values))


@rule
def _adaptive_avg_pool2d(x: Node, sizes: Sequence[int]) -> Node:
    for size in sizes:
        x = move(x, -2, -1)
        x = arrays.concatenate([mean(part, -1, True) for part in _bins(x, size)], -1)
    return x


@rule
def adaptive_max_pool2d(x: Node, sizes: Sequence[int]) -> Any:
    for size in sizes[::-1]:
        x = move(arrays.concatenate([max_(part, -1, True)[0] for part in _bins(x, size)], -1), -2, -1)
    return x, None


def _bins(x: Node, count: int) -> list[Node]:
    edges = [(k * x.shape[-1] // count, math.ceil((k + 1) * x.shape[-1] / count)) for k in range(count)]
    return [arrays.narrow(x, -1, first, stop - first) for first, stop in edges]


@rule
def constant_pad_nd(x: Node, margins: Sequence[int], value: float = 0) -> Node:
    return arrays.pad(x, list(zip(margins[::2], margins[1::2], strict=True))[::-1], value)


@rule
def repeat(x: Node, counts: Sequence[int]) -> Node:
    axes = [(1, 0)] * (len(counts) - len(x.shape)) + Window.whole(x.shape).axes
    tiles = view(x, Window.of(each for count, axis in zip(counts, axes, strict=True) for each in ((count, 0), axis)))
    return reshape(tiles, [count * size for count, (size, _) in zip(counts, axes, strict=True)])


@rule
def flip(x: Node, dims: Sequence[int]) -> Node:
    for dim in dims:
        x = arrays.take(x, dim, x.shape[dim] - 1 - arrays.positions(x.shape[dim]))
    return x


@rule
def embedding(table: Node, index: Node, padding: int = -1, by_frequency: bool = False, sparse: bool = False) -> Node:
    if by_frequency or sparse:
        raise UnsupportedError("an embedding with sparse or rescaled gradients")
    rows = arrays.take(table, 0, index)
    return rows if padding < 0 else where(unsqueeze(equal(index, padding), -1), detach(rows), rows)


@rule
def index(x: Node, indexes: Sequence[Node | range | None]) -> Node:
    """A `range` stands for an index that counts along its whole axis, as in `x[torch.arange(len(x)), choice]`."""
    axes, strides = Window.whole(x.shape).axes, row_major(x.shape)
    given = {axis: each for axis, each in enumerate(indexes) if each is not None}
    shape = np.broadcast_shapes(*(each.shape if isinstance(each, Node) else (len(each),) for each in given.values()))
    counted = sum(axes[axis][1] for axis, each in given.items() if isinstance(each, range))
    middle = [(size, counted if k == len(shape) - 1 else 0) for k, size in enumerate(shape)]
    rest = [each for axis, each in enumerate(axes) if axis not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    window, picks = Window.of(rest[:first] + middle + rest[first:]), []
    for axis, at in given.items():
        if isinstance(at, Node):
            at = reshape(where(at < 0, at + x.shape[axis], at), at.shape + (1,) * len(rest[first:]))
            picks.append(Pick(broadcast(at, window.shape), strides[axis], x.shape[axis]))
    return view(x, window, picks)


@rule
def scatter(x: Node, dim: int, index: Node, source: Operand) -> Node:
    if isinstance(source, Node) and index.shape[dim] > 1:
        raise UnsupportedError("a scatter whose writes may collide")
    if index.shape[dim] == 1 and is_filled(x, 0):
        return _scattered(x, dim, index, source)
    written = _scattered(x, dim, index, source) if isinstance(source, Node) else source
    return where(_scattered(x, dim, index, 1), written, x)


def _scattered(x: Node, dim: int, index: Node, source: Operand) -> Node:
    if isinstance(source, Node):
        source = view(source, Window.of(zip(index.shape, row_major(source.shape), strict=True)))
    return arrays.place(x.shape, [Segment(broadcast(source, index.shape), *arrays.along(x.shape, dim, index))])
