"""Branches and loops, and what the variables are where paths meet.

A variable is merged only if it is read afterwards, by adding code to the ends of the paths that lead there.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from upswing.compiler.env_frontend.cells import as_record, box, move_to_heap, unbox, unboxed
from upswing.compiler.env_frontend.ir import Bit, Block, Int, Local, UnreachableError, code, less
from upswing.compiler.env_frontend.kinds import Kind, NumberKind, Slot
from upswing.compiler.env_frontend.values import (
    NONE,
    UNSET,
    Const,
    Literal,
    Record,
    Union,
    Value,
    is_number,
    serial,
    to_payload,
)
from upswing.compiler.env_frontend.walk import walk


class _Pending:
    def __init__(self, resolve: Callable[[], Any]) -> None:
        self._resolve: Any = resolve
        self.value: Any = None

    def read(self) -> Any:
        if self._resolve is not None:
            self.value, self._resolve = self._resolve(), None
        return self.value


def read(key: Any, variables: dict[Any, Any] | None = None) -> Any:
    """A variable's value or a `Literal`'s contents."""
    found = (walk.variables if variables is None else variables).get(key)
    if found is None:
        return key.first if isinstance(key, Literal) else UNSET
    return found.read() if isinstance(found, _Pending) else found


@dataclass(eq=False)
class _Edge:
    """The end of one path to a meeting point."""

    block: Block
    variables: dict[Any, Any]
    value: Value = NONE

    @contextmanager
    def extended(self) -> Iterator[None]:
        here, variables, end = code.block, walk.variables, self.block.end
        self.block.end, code.block, walk.variables = "", self.block, self.variables
        try:
            yield
            self.block = code.block
        except UnreachableError:
            self.block = code.new_block()  # Nothing leads to it.
        self.block.end, code.block, walk.variables = end, here, variables


class Join:
    """A point where paths meet. Make it before they part."""

    def __init__(self) -> None:
        self.edges: list[_Edge] = []
        self._born = serial()
        self._merged: dict[tuple[Any, ...], Literal] = {}

    def arrive(self, value: Value = NONE) -> None:
        """End the current path here."""
        self.edges.append(_Edge(code.block, walk.variables, value))
        code.block, walk.variables = Block("nowhere"), dict(walk.variables)

    def jump(self, value: Value = NONE) -> None:
        self.arrive(value)
        raise UnreachableError

    def follow(self, path: Callable[[], Value]) -> None:
        """Compile `path`, and arrive if it gets to its end."""
        with suppress(UnreachableError):
            self.arrive(path() or NONE)

    def enter(self) -> Value:
        """Go on from here, with the value that the paths bring."""
        if not (edges := self.edges):
            raise UnreachableError
        if len(edges) == 1:
            code.block, walk.variables = edges[0].block, edges[0].variables
            return edges[0].value
        self._head = code.block = code.new_block()
        code.goto(code.new_block())
        first, walk.variables = edges[0].variables, dict(edges[0].variables)
        for edge in edges:
            edge.block.end = f"br label %{self._head.name}"
            changed = [key for key, value in edge.variables.items() if first.get(key) is not value]
            for key in [*changed, *(first.keys() - edge.variables.keys())]:
                walk.variables[key] = _Pending(partial(self._merge_variable, key))
        return self._merge([edge.value for edge in edges])

    def _merge_variable(self, key: Any) -> Any:
        found = [read(key, edge.variables) for edge in self.edges]
        if not isinstance(key, Literal):
            return self._merge(found)
        if (contents := self._merge_contents(found)) is None:
            move_to_heap(key)
        return found[0] if contents is None else contents

    def _merge(self, values: Sequence[Value]) -> Value:
        if all(_is_same(value, values[0]) for value in values):
            return values[0]
        parts = [as_record(value) for value in values]
        first = parts[0]
        if all(
            isinstance(each, Record) and (each.cls, len(each.items)) == (first.cls, len(first.items)) for each in parts
        ):
            return Record(self._merge_contents([each.items for each in parts]), first.cls)
        if all(isinstance(each, Literal) and each.cls is first.cls for each in values):
            merged = self._merge_literals(tuple(values))
            if merged is not None:
                return merged
        for value in values:
            if isinstance(value, Literal):
                move_to_heap(value)
        cell = _Cell(Slot(walk.inference, is_local=True))
        for edge, value in zip(self.edges, values, strict=True):
            cell.write(edge, value)
        return cell.read(self._head)

    def _merge_literals(self, literals: tuple[Literal, ...]) -> Literal | None:
        """Those that were made since the paths parted become one, unless that would lose an alias."""
        if literals not in self._merged:
            taken = {each for group in self._merged for each in group}
            if any(each.born < self._born or each in taken for each in literals):
                return None
            found = [read(each, edge.variables) for each, edge in zip(literals, self.edges, strict=True)]
            if (contents := self._merge_contents(found)) is None:
                return None
            self._merged[literals] = Literal(literals[0].cls, contents, literals[0].site, self._born)
        return self._merged[literals]

    def _merge_contents(self, found: Sequence[Any]) -> Any:
        keys = [list(each) if isinstance(each, dict) else list(range(len(each))) for each in found]
        if any(each != keys[0] for each in keys):
            return None
        merged = {key: self._merge([each[key] for each in found]) for key in keys[0]}
        return merged if isinstance(found[0], dict) else tuple(merged.values())


class _Cell:
    """A variable that several paths write."""

    def __init__(self, slot: Slot) -> None:
        self.slot, self._tag, self._payload = slot, Local(), Local()

    def write(self, edge: _Edge, value: Value) -> None:
        with edge.extended():
            tag, payload = box(value, self.slot)
            self._tag.set(tag)
            self._payload.set(payload)

    def read(self, head: Block) -> Value:
        here, code.block = code.block, head
        value, code.block = unboxed(self.slot, self._tag.get(), self._payload.get()), here
        return value


def _is_same(a: Value, b: Value) -> bool:
    if a is b:
        return True
    if not (isinstance(a, Const) and isinstance(b, Const) and a.cls is b.cls):
        return False
    return to_payload(a.value) == to_payload(b.value) if is_number(a) and is_number(b) else a.value is b.value


def branch(bit: Bit, then: Callable[[], Value], otherwise: Callable[[], Value] = lambda: NONE) -> Value:
    if isinstance(bit, bool):
        return then() if bit else otherwise()
    return _alternatives(list(zip(code.fork(bit), (then, otherwise), strict=True)))


def switch(number: Int, cases: dict[int, Callable[[], Value]]) -> Value:
    """Any other number leaves the step to Python."""
    blocks = {case: code.new_block() for case in cases}
    labels = " ".join(f"i64 {case}, label %{block.name}" for case, block in blocks.items())
    code.block.end = f"switch i64 {number}, label %exit1 [{labels}]"
    return _alternatives([(blocks[case], path) for case, path in cases.items()])


def each(value: Value, then: Callable[[Value], Value]) -> Value:
    """`then` of a value that is no `Union`."""
    if not isinstance(value, Union):
        return then(value)

    def case(kind: Kind) -> Value:
        return then(unbox(kind, value.payload))

    return switch(value.tag, {walk.inference.tag(kind): partial(case, kind) for kind in value.kinds})


def each_of(values: Sequence[Value], then: Callable[..., Value]) -> Value:
    union = next((value for value in values if isinstance(value, Union)), None)
    if union is None:
        return then(*values)
    return each(union, lambda one: each_of([one if value is union else value for value in values], then))


def _alternatives(paths: Sequence[tuple[Block, Callable[[], Value]]]) -> Value:
    join, before = Join(), walk.variables
    for block, path in paths:
        code.block, walk.variables = block, dict(before)
        join.follow(path)
    return join.enter()


def loop(body: Callable[[Join], None]) -> None:
    """Repeat `body(end)` until it arrives at `end`. It is compiled again until all that it carries over is known."""
    site, entry = walk.site("loop"), _Edge(code.block, walk.variables)
    carried: set[Hashable] = walk.inference.at(site, set)
    walk.loop_depth += 1
    try:
        while (end := _Loop(entry, site, carried).attempt(body)) is None:
            pass
    finally:
        walk.loop_depth -= 1
    end.enter()


def count(stop: Callable[[], Int], body: Callable[[Int], None]) -> None:
    """`body` of 0, 1 and so on. `stop` is asked each time, as the length of a list is."""
    counter = Local(first=0)

    def step(end: Join) -> None:
        index = counter.get()
        branch(less(index, stop()), lambda: NONE, end.jump)
        counter.set(index + 1)
        body(index)

    loop(step)


class _Loop:
    def __init__(self, entry: _Edge, site: Hashable, carried: set[Hashable]) -> None:
        self._entry, self._site, self._carried = entry, site, carried

    def attempt(self, body: Callable[[Join], None]) -> Join | None:
        """None if the body changes what was taken to stay as it is, or in a way that was not foreseen."""
        born, end = serial(), Join()
        self._head = code.block = code.new_block()
        self._entry.block.end = f"br label %{self._head.name}"
        code.goto(start := code.new_block())
        cells = {key: self._cell(key) for key in self._entry.variables if _name(key) in self._carried}
        foreseen = [cell.slot.kinds() for cell in cells.values()]
        before = self._entry.variables | {key: cell.read(self._head) for key, cell in cells.items()}
        code.block, walk.variables = start, dict(before)
        try:
            body(end)
        except UnreachableError:
            return end
        back, code.block.end = _Edge(code.block, walk.variables), f"br label %{self._head.name}"

        is_sound = True
        for key, value in list(back.variables.items()):
            if isinstance(key, Literal):
                if key.born < born and value is not before.get(key):
                    move_to_heap(key)
            elif key in cells:
                cells[key].write(back, read(key, back.variables))
            elif key not in before:
                for edge in end.edges:
                    edge.variables.setdefault(key, _Pending(partial(self._last_value, key, back)))
            elif value is not before[key]:
                self._carried.add(_name(key))
                is_sound = False
        if is_sound and foreseen == [cell.slot.kinds() for cell in cells.values()]:
            return end
        walk.inference.changed()  # So that the walk whose code is kept has no attempt but the last.
        return None

    def _cell(self, key: Any) -> _Cell:
        cell = _Cell(walk.inference.at((self._site, _name(key)), lambda: Slot(walk.inference, key[1], is_local=True)))
        first = read(key, self._entry.variables)
        if is_number(first):  # It is carried because it changes.
            cell.slot.admit(NumberKind(first.cls))
        cell.write(self._entry, first)
        return cell

    def _last_value(self, key: Any, back: _Edge) -> Value:
        """Of a variable that is first set in the loop, and read after it."""
        cell = self._cell(key)
        cell.write(back, read(key, back.variables))
        return cell.read(self._head)


def _name(key: Any) -> Hashable:
    return None if isinstance(key, Literal) else (key[0].path, key[1])
