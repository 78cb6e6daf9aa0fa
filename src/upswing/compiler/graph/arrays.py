"""The usual functions on arrays, for nodes. Rules are written with these."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from upswing.compiler.graph.nodes import (
    CumSum,
    Fill,
    Node,
    Operand,
    Pick,
    Place,
    Reduce,
    Segment,
    View,
    apply,
    broadcast,
    is_filled,
    once,
    view,
)
from upswing.compiler.graph.windows import Shape, TangledError, Window, follow, row_major

Axes = int | Sequence[int] | None
SPARSE = 4  # With more choices than this to each that is on, summing rows of weights beats multiplying by zeros.


def where(test: Node, then: Operand, otherwise: Operand) -> Node:
    return apply("where", test, then, otherwise)


def equal(a: Operand, b: Operand) -> Node:
    return apply("equal", a, b)


def clamp(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = x if low is None else apply("at_least", x, low)
    return x if high is None else apply("at_most", x, high)


def detach(x: Node) -> Node:
    return view(x, Window.whole(x.shape), detached=True) if x.learns else x


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return view(x, Window.whole(shape))


def permute(x: Node, order: Sequence[int]) -> Node:
    axes = Window.whole(x.shape).axes
    return view(x, Window.of(axes[axis] for axis in order))


def move(x: Node, axis: int, to: int) -> Node:
    order = list(range(len(x.shape)))
    order.insert(to % len(order), order.pop(axis))
    return permute(x, order)


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= len(x.shape) + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stretch(shape: Shape, axis: int, first: int, count: int) -> Window:
    """`count` entries along `axis`, from `first` on."""
    axes, stride = Window.whole(shape).axes, row_major(shape)[axis]
    axes[axis] = count, stride
    return Window.of(axes, first * stride)


def narrow(x: Node, axis: int, first: int, count: int) -> Node:
    return view(x, stretch(x.shape, axis, first, count))


def select(x: Node, first: int) -> Node:
    """`x[first]`."""
    return reshape(narrow(x, 0, first % x.shape[0], 1), x.shape[1:])


def positions(count: int) -> Node:
    return running(Fill(1, (count,)), 0) - 1


def listed(x: Node, axes: Axes) -> list[int]:
    """As torch reads `dim`: none at all means all of them."""
    axes = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return sorted(axis % len(x.shape) for axis in axes) if x.shape else []


def fold(name: str, x: Node, axes: Axes, keep: bool) -> Node:
    folded = listed(x, axes)
    kept = [axis for axis in range(len(x.shape)) if axis not in folded]
    shape = tuple([1 if axis in folded else size for axis, size in enumerate(x.shape) if keep or axis in kept])
    if not x.size:
        return Fill(0, shape)
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    return reshape(once(Reduce, name, permute(x, kept + folded), len(folded)), shape)


def total(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return fold("add", x, axes, keep)


def mean(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    summed = total(x, axes, keep)
    return summed / (x.size // summed.size)


def largest(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return fold("maximum", x, axes, keep)


def among_largest(x: Node, peak: Node) -> Node:
    """A NaN is larger than any number."""
    return apply("or", equal(x, peak), apply("unequal", x, x))


def first_largest(x: Node, count: int = 1) -> tuple[Node, Node]:
    """The largest entry along the last `count` axes, and its number. The first of equals or of NaNs is taken."""
    axes, inner = range(-count, 0), x.shape[-count:]
    numbers = reshape(positions(math.prod(inner)), inner)
    peak = largest(detach(x), axes, True)
    last = numbers.size - 1
    index = last - largest(where(among_largest(x, peak), last - numbers, 0), axes, True)
    return total(where(equal(numbers, index), x, 0), axes), reshape(index, x.shape[:-count])


def running(x: Node, axis: int) -> Node:
    return x if not x.shape or x.shape[axis] == 1 else move(once(CumSum, move(x, axis, -1)), -1, axis)


def place(shape: Shape, pieces: Sequence[Segment]) -> Node:
    """Zeros of `shape`, plus `pieces`."""
    pieces = [part for piece in pieces if piece.value.size for part in _scatters_in(piece)]
    whole = [piece for piece in pieces if not piece.picks and piece.window.covers(math.prod(shape))]
    parts = [piece for piece in pieces if piece not in whole]
    result = Place(shape, parts, tiled=_tiles(shape, parts)) if parts else Fill(0, shape)
    return sum((reshape(permute(piece.value, piece.window.by_stride()), shape) for piece in whole), result)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    parts, pieces, first = [part for part in parts if part.size], [], 0
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    for part in parts:
        pieces.append(Segment(part, stretch(tuple(shape), axis, first, part.shape[axis])))
        first += part.shape[axis]
    return place(tuple(shape), pieces)


def overwrite(x: Node, window: Window, value: Node) -> Node:
    if window.covers(x.size) or is_filled(x, 0):
        return place(x.shape, [Segment(value, window)])
    return where(place(x.shape, [Segment(Fill(1, window.shape), window)]), place(x.shape, [Segment(value, window)]), x)


def pad(x: Node, margins: Sequence[tuple[int, int]], value: float = 0) -> Node:
    """`margins` go before and after each of the last axes."""
    margins = [(0, 0)] * (len(x.shape) - len(margins)) + list(margins)
    for axis, (before, after) in enumerate(margins):
        x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    shape = tuple(
        [size + max(before, 0) + max(after, 0) for size, (before, after) in zip(x.shape, margins, strict=True)]
    )
    strides = row_major(shape)
    offset = sum(max(before, 0) * stride for (before, _), stride in zip(margins, strides, strict=True))
    return overwrite(Fill(value, shape), Window.of(zip(x.shape, strides, strict=True), offset), x)


def along(shape: Shape, axis: int, index: Node) -> tuple[Window, tuple[Pick, ...]]:
    """The entries that `torch.gather` reads, and `torch.scatter` writes."""
    strides = row_major(shape)
    pick, strides[axis] = Pick(index, strides[axis], shape[axis]), 0
    return Window.of(zip(index.shape, strides, strict=True)), (pick,)


def take(x: Node, axis: int, index: Node) -> Node:
    """`x[..., index, ...]`, with the index's axes in the place of `axis`."""
    axis, axes = axis % len(x.shape), Window.whole(x.shape).axes
    window = Window.of([*axes[:axis], *((size, 0) for size in index.shape), *axes[axis + 1 :]])
    index = broadcast(reshape(index, index.shape + (1,) * len(axes[axis + 1 :])), window.shape)
    return view(x, window, [Pick(index, axes[axis][1], x.shape[axis])])


def patches(x: Node, sizes: Sequence[int], steps: Sequence[int], dilation: Sequence[int]) -> Node:
    """`[..., *sides]` to `[..., *places, *sizes]`: what a convolution or a pool sees from each place."""
    axes = Window.whole(x.shape).axes
    sides = list(zip(axes[-len(sizes) :], sizes, steps, dilation, strict=True))
    places = [((side - gap * (size - 1) - 1) // step + 1, stride * step) for (side, stride), size, step, gap in sides]
    inside = [(size, stride * gap) for (_, stride), size, _, gap in sides]
    return view(x, Window.of(axes[: -len(sizes)] + places + inside))


def product(a: Node, b: Node) -> Node:
    """`a @ b`, for matrices or batches of them."""
    if isinstance(a, Place) and len(b.shape) == 2 and _is_sparse(a):
        return sum((_piece_times(piece, b) for piece in a.pieces[1:]), _piece_times(a.pieces[0], b))
    return total(unsqueeze(a, -2) * unsqueeze(move(b, -2, -1), -3), -1)


def _is_sparse(rows: Place) -> bool:
    """Whether it is one-hot rows, perhaps beside plain ones."""
    count, width = rows.shape
    lengths = [piece.window.shape[-1] for piece in rows.pieces]
    return SPARSE * sum(lengths) < width and all(
        piece.window.axes[:-1] == Window.of([(count, width)]).axes
        and piece.window.offset + (length - 1) * piece.window.strides[-1] + _reach(piece.picks) < width
        for piece, length in zip(rows.pieces, lengths, strict=True)
    )


def _reach(picks: Sequence[Pick]) -> int:
    return sum(pick.stride * (pick.limit - 1) for pick in picks)


def _piece_times(piece: Segment, b: Node) -> Node:
    (count, length), width = piece.window.shape, b.shape[1]
    window = Window.of([(count, 0), (width, 1), (length, piece.window.strides[1] * width)], piece.window.offset * width)
    picks = [
        Pick(broadcast(unsqueeze(at, 1), window.shape), stride * width, limit) for at, stride, limit in piece.picks
    ]
    return total(unsqueeze(piece.value, 1) * view(b, window, picks), -1)


def _scatters_in(piece: Segment) -> list[Segment]:
    """A scatter that is placed somewhere, as a scatter straight to there."""
    if isinstance(inner := piece.value, Place) and not piece.picks and all(part.picks for part in inner.pieces):
        with suppress(TangledError):
            return [_through(part, piece.window) for part in inner.pieces]
    return [piece]


def _through(piece: Segment, outer: Window) -> Segment:
    rank, picked = len(piece.window.shape), [(pick.limit, pick.stride) for pick in piece.picks]
    window = follow(Window.of(piece.window.axes + picked, piece.window.offset), outer)
    picks = [pick._replace(stride=stride) for pick, stride in zip(piece.picks, window.strides[rank:], strict=True)]
    return Segment(piece.value, Window.of(window.axes[:rank], window.offset), tuple(picks))


def _tiles(shape: Shape, pieces: Sequence[Segment]) -> bool:
    if any(piece.picks for piece in pieces) or sum(piece.window.size for piece in pieces) != math.prod(shape):
        return False
    met = np.zeros(math.prod(shape), np.bool_)
    for piece in pieces:
        piece.window.on(met)[...] = True
    return bool(met.all())


def unbroadcast(x: Node) -> Node:
    """Without the axes along which a view only repeats itself."""
    if isinstance(x, View) and not x.picks:
        return view(x.source, Window.of((axis for axis in x.window.axes if axis[1]), x.window.offset))
    return x
