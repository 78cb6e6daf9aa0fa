"""Whether a graph treats each row by itself. Only then may its rows be taken a block at a time."""

from collections.abc import Collection, Sequence

from upswing.compiler.graph.nodes import Leaf, Node, Pick, Place, Reduce, Running, View, walk
from upswing.compiler.graph.windows import TangledError, Window, follow


def keeps_rows_apart(results: Sequence[Node], inputs: Collection[Node], rows: int) -> bool:
    """The first axis of `inputs` and of `results` has `rows` entries."""
    strides: dict[Node, int] = {}  # How far apart a node's rows are, in row-major order.
    for node in walk(results):
        if isinstance(node, Leaf):
            found = {node.size // rows} if node in inputs else set()
        elif isinstance(node, Place):
            pieces = [piece for piece in node.pieces if {piece.value, *(at for at, *_ in piece.picks)} & strides.keys()]
            found = {_placed(node, piece.window, strides.get(piece.value), rows) for piece in pieces}
        else:
            found = {strides[each] for each in node.inputs[isinstance(node, View) :] if each in strides}
        if isinstance(node, View) and node.source in strides:
            found.add(_viewed(node.window, node.picks, node.source.size, strides[node.source], rows))
        if isinstance(node, Reduce | Running):
            depth = node.source.size // node.size if isinstance(node, Reduce) else node.shape[-1]
            found = {0 if stride % depth else stride * node.size // node.source.size for stride in found}
        if len(found) > 1 or 0 in found:
            return False
        if found:
            strides[node] = found.pop()
    return all(strides[node] == node.size // rows for node in results if node in strides)


def _viewed(window: Window, picks: Sequence[Pick], size: int, stride: int, rows: int) -> int:
    """The rows' stride in a view, or 0 if it does not show each row once, in order."""
    if not picks and window == Window.whole(window.shape) and window.size == size:
        return stride
    walked = Window.of(window.axes + [(pick.limit, pick.stride) for pick in picks], window.offset)
    try:
        row = follow(walked, Window.of([(size // (rows * stride), 0), (rows, 1), (stride, 0)]))
    except TangledError:
        return 0
    moving = [axis for axis, step in enumerate(row.strides) if step]
    is_one_axis = len(moving) == 1 and moving[0] < len(window.shape) and row.axes[moving[0]] == (rows, 1)
    return Window.whole(window.shape).strides[moving[0]] if is_one_axis and not row.offset else 0


def _placed(node: Place, window: Window, stride: int | None, rows: int) -> int:
    axes = Window.whole(window.shape).axes
    if (axis := (rows, stride or window.size // rows)) not in axes:
        return 0
    placed = window.strides[axes.index(axis)]
    return placed if placed and node.size % (rows * placed) == 0 and window.offset // placed % rows == 0 else 0
