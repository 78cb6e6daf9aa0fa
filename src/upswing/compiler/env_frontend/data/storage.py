"""The cells of a container in memory: making room for them, finding them and taking them out.

`kinds.ListKind` has the layout. A deque's gaps are all at its front, so that both its ends are cheap.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from upswing.compiler.env_frontend.emit import cells
from upswing.compiler.env_frontend.emit.flow import count
from upswing.compiler.env_frontend.emit.ir import Int, as_reg, code, equal, is_exactly, less
from upswing.compiler.env_frontend.emit.values import Const, Literal, Ref, Value
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state.kinds import CELL, CHANGES, COUNT, GAPS, ITEMS, POINTER, ROOM, container_kind


def kind_made_here(cls: type, option: Any = None) -> Any:
    return walk.inference.at(walk.site(cls, option), lambda: container_kind(walk.inference, cls, option)).find()


def new_container(cls: type, option: Any = None, room: Int = 0, outline: Any = None) -> Ref:
    """With an `outline` it is full, and the caller must write its cells."""
    (kind := kind_made_here(cls, option)).note_outline(outline)
    address, items = cells.allocate(8 * kind.words, kind.cells), cells.allocate(CELL * room, room)
    if outline is None:
        code.clear(items, CELL * room)
    for k, word in enumerate((POINTER, items, 0 if outline is None else room, room, 0, 0, 0)[: kind.words]):
        code.store(address + 8 * k, word)
    return Ref(kind, address)


def in_memory(container: Value) -> Ref:
    """For reading at a place that is known only at run time."""
    if isinstance(container, Literal):
        return cells.move_to_heap(container)
    return cells.constant_container(container) if isinstance(container, Const) else container


def changeable(container: Value) -> Ref:
    sources = container.sources if isinstance(container, Const) else (container := in_memory(container)).kind.sources
    if sources is None:
        return container
    cells.refuse_change(sources, f"changing a {container.cls.__name__}")
    return Ref(container_kind(walk.inference, container.cls), as_reg(0))  # It stands in for the rest of this walk.


def word(container: Ref, offset: int) -> Int:
    return 0 if offset >= 8 * container.kind.words else code.load(container.address + offset)


def add_to_word(container: Ref, offset: int, more: Int) -> None:
    code.store(container.address + offset, word(container, offset) + more)


def cells_in_use(container: Ref) -> Int:
    return word(container, COUNT) - word(container, GAPS)


def cell_at(container: Ref, index: Int) -> Int:
    return word(container, ITEMS) + CELL * (_front(container) + index)


def add_cells(container: Ref, more: int) -> Int:
    """At the end. It gives the address of the first."""
    with code.when(less(word(container, ROOM), word(container, COUNT) + more)):
        _move_out(container, has_margin=False)
    code.store(container.address + COUNT, (size := word(container, COUNT)) + more)
    note_change(container)
    return word(container, ITEMS) + CELL * size


def add_cell_in_front(queue: Ref) -> Int:
    with code.when(equal(_front(queue), 0)):
        _move_out(queue, has_margin=True)
    add_to_word(queue, GAPS, -1)
    note_change(queue)
    return cell_at(queue, 0)


def remove_cells(container: Ref, first: Int, number: Int) -> None:
    if container.cls is deque and is_exactly(first, 0):
        add_to_word(container, GAPS, number)
    else:
        target, after = cell_at(container, first), cells_in_use(container) - first - number
        code.move(target, target + CELL * number, CELL * after)
        add_to_word(container, COUNT, 0 - number)
    note_change(container)


def note_change(container: Ref) -> None:
    """It has grown or shrunk, after which Python refuses to go on over anything but a list."""
    container.kind.note_outline(None)
    container.kind.items.find().is_written = True
    if container.cls not in (list, tuple):
        add_to_word(container, CHANGES, 2)


def count_unchanged(container: Ref, stop: Int, body: Callable[[Int], Any]) -> None:
    changes, reason = word(container, CHANGES), f"a {container.cls.__name__} that changes while it is gone over"

    def checked() -> Int:
        code.guard(equal(word(container, CHANGES), changes), reason)
        return stop

    count(checked, body)


def _front(container: Ref) -> Int:
    return word(container, GAPS) if container.cls is deque else 0


def _move_out(container: Ref, *, has_margin: bool) -> None:
    """Into a block with as much room again, behind the cells or before them too."""
    size = word(container, COUNT) - _front(container)
    margin = size + 4 if has_margin else 0
    items = cells.allocate(CELL * (room := 2 * size + margin + 4), room)
    code.clear(items, CELL * room)
    code.move(items + CELL * margin, cell_at(container, 0), CELL * size)
    code.store(container.address + ITEMS, items)
    code.store(container.address + ROOM, room)
    if container.cls is deque:
        code.store(container.address + COUNT, size + margin)
        code.store(container.address + GAPS, margin)
