"""Branches and loops, and what the variables are where paths meet.

A variable is merged only if it is read afterwards, by adding code to the ends of the paths that lead there.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from upswing.compiler.env_frontend.emit.cells import move_to_heap, unbox
from upswing.compiler.env_frontend.emit.ir import Bit, Block, Int, Local, UnreachableError, code, equal, less, negated
from upswing.compiler.env_frontend.emit.values import NONE, Const, Literal, Union, Value, is_number, to_payload
from upswing.compiler.env_frontend.emit.variables import Carried, Variable, name_of, put_together, taken_apart
from upswing.compiler.env_frontend.emit.walk import Pending, Variables, read, walk
from upswing.compiler.env_frontend.state.kinds import CannotCompileError, Kind, NumberKind


@dataclass(eq=False)
class _Edge:
    """The end of one path to a meeting point."""

    block: Block
    variables: Variables
    value: Value = NONE

    def write(self, variable: Variable | Carried, value: Value) -> None:
        """If that cannot be done, this path alone is left to Python."""
        end, self.block.end = self.block.end, ""
        with code.writing_to(self.block):
            try:
                variable.write(value)
            except UnreachableError:
                code.block = code.new_block()  # Nothing leads to it.
            code.block.end, self.block = end, code.block


class Join:
    """A point where paths meet."""

    def __init__(self) -> None:
        self.edges: list[_Edge] = []
        self._merged: dict[tuple[Literal, ...], Literal] = {}

    def jump(self, value: Value = NONE) -> NoReturn:
        """End the current path here."""
        self.edges.append(_Edge(code.block, walk.variables, value))
        walk.arrivals.append(self)
        raise UnreachableError

    def follow(self, path: Callable[[], Value]) -> None:
        """Compile `path`, and arrive if it gets to its end. Whatever goes wrong in it leaves the others as they are."""
        try:
            self.jump(path() or NONE)
        except UnreachableError:
            pass
        except CannotCompileError:
            raise
        except Exception as error:  # No rule covers it, or Python raises there too.
            walk.note(error)
            code.leave(walk.unhandled())

    def enter(self) -> Value:
        """Go on from here, with the value that the paths bring."""
        if not (edges := self.edges):
            raise UnreachableError
        if len(edges) == 1:
            code.block, walk.variables = edges[0].block, edges[0].variables
            return edges[0].value
        self._head = code.block = code.new_block(functools.reduce(Block.common_parent, (e.block for e in edges)))
        code.goto(code.new_block())
        first, walk.variables = edges[0].variables, dict(edges[0].variables)
        for edge in edges:
            edge.block.end = f"br label %{self._head.name}"
        for edge in edges[1:]:
            changed = [key for key, value in edge.variables.items() if first.get(key) is not value]
            for key in [*changed, *(first.keys() - edge.variables.keys())]:
                walk.variables[key] = Pending(partial(self._merge_variable, key))
        return self._merge([edge.value for edge in edges])

    def _merge_variable(self, key: Any) -> Any:
        found = [read(key, edge.variables) for edge in self.edges]
        if not isinstance(key, Literal):
            return self._merge(found)
        if (contents := self._merge_contents(found)) is None:
            move_to_heap(key)
        return found[0] if contents is None else contents

    def _merge(self, values: Sequence[Value]) -> Value:
        if all(is_same(value, values[0]) for value in values):
            return values[0]
        forms, parts = zip(*map(taken_apart, values), strict=True)
        if forms[0] is not None and len(set(forms)) == 1:
            return put_together(forms[0], self._merge_contents(parts))
        literals = tuple(value for value in values if isinstance(value, Literal))
        if len(literals) == len(values) and (merged := self._merge_literals(literals)):
            return merged
        variable = Variable()
        for edge, value in zip(self.edges, values, strict=True):
            edge.write(variable, value)
        with code.writing_to(self._head):
            return variable.read()

    def _merge_literals(self, literals: tuple[Literal, ...]) -> Literal | None:
        """Those that were made since the paths parted become one, unless that would lose an alias."""
        if literals not in self._merged:
            taken, first = {each for group in self._merged for each in group}, literals[0]
            if any(each.born <= self._head.parent.number or each in taken for each in literals):
                return None
            found = [read(each, edge.variables) for each, edge in zip(literals, self.edges, strict=True)]
            self._merged[literals] = merged = replace(first, born=self._head.number)
            if any(each.cls is not first.cls for each in literals) or (contents := self._merge_contents(found)) is None:
                del self._merged[literals]
                return None
            merged.first = contents
        return self._merged[literals]

    def _merge_contents(self, found: Sequence[Any]) -> Any:
        keys = [list(each) if isinstance(each, dict) else range(len(each)) for each in found]
        if any(each != keys[0] or repr(each) != repr(keys[0]) for each in keys):  # 1 and 1.0 are equal, but differ.
            return None
        merged = {key: self._merge([each[key] for each in found]) for key in keys[0]}
        return merged if isinstance(found[0], dict) else tuple(merged.values())


def is_same(a: Value, b: Value) -> bool:
    if a is b:
        return True
    if is_number(a) and is_number(b) and a.cls is b.cls and type(a) is type(b):
        return to_payload(a.value) == to_payload(b.value) if isinstance(a, Const) else a.reg is b.reg
    return isinstance(a, Const) and isinstance(b, Const) and a.value is b.value


def branch(bit: Bit, then: Callable[[], Value], otherwise: Callable[[], Value] = lambda: NONE) -> Value:
    if isinstance(bit, bool):
        return (then() if bit else otherwise()) or NONE
    return _alternatives(list(zip(code.fork(bit), (then, otherwise), strict=True)))


def switch(number: Int, cases: dict[int, Callable[[], Value]]) -> Value:
    """Any other number leaves the step to Python."""
    if not cases and code.dead_ends:  # No value gets here, which explains less than whatever stopped it.
        raise UnreachableError
    code.guard(bool(cases), "an item of a container that compiled code never fills")
    blocks = {case: code.new_block() for case in cases}
    labels = " ".join(f"i64 {case}, label %{block.name}" for case, block in blocks.items())
    code.block.end = f"switch i64 {number}, label %exit1 [{labels}]"
    return _alternatives([(blocks[case], path) for case, path in cases.items()])


def _alternatives(paths: Sequence[tuple[Block, Callable[[], Value]]]) -> Value:
    join, before = Join(), walk.variables
    walk.branches += 1
    for block, path in paths:
        code.block, walk.variables = block, dict(before)
        join.follow(path)
    return join.enter()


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


def without(union: Union, is_refused: Callable[[Any], bool], reason: str) -> Value:
    """The same value, where it is of none of the kinds that are refused. Those are left to Python."""
    kept = [kind for kind in union.kinds if not is_refused(kind.find())]
    if len(kept) == len(union.kinds):
        return union
    for kind in (kind for kind in union.kinds if kind not in kept):
        code.guard(bool(kept) and negated(equal(union.tag, walk.inference.tag(kind))), reason)
    return unbox(kept[0], union.payload) if len(kept) == 1 else Union(kept, union.tag, union.payload)


def loop(body: Callable[[Join], None]) -> None:
    """Repeat `body(end)` until it arrives at `end`. It is compiled again until all that it carries over is known."""
    site, entry, outer_head = walk.site("loop"), _Edge(code.block, walk.variables), walk.loop_head
    arrivals, dead_ends = len(walk.arrivals), len(code.dead_ends)
    try:
        while not _Loop(entry, site).attempt(body, end := Join()):
            while len(walk.arrivals) > arrivals:  # Nothing leads to that attempt any more.
                walk.arrivals.pop().edges.pop()
            del code.dead_ends[dead_ends:]
    finally:
        walk.loop_head = outer_head
    end.enter()


def count(stop: Callable[[], Int], body: Callable[[Int], Any], counter: Local | None = None) -> None:
    """`body` of 0, 1 and so on, or from where `counter` is. `stop` is asked each time, as the length of a list is."""
    position = counter or Local(first=0)

    def step(end: Join) -> None:
        index = position.get()
        branch(less(index, stop()), lambda: NONE, end.jump)
        position.set(index + 1)
        body(index)

    loop(step)


class _Loop:
    """Variables that the body changes are carried over, if something reads what they held at the top."""

    def __init__(self, entry: _Edge, site: Hashable) -> None:
        self._entry, self._site = entry, site
        self._changed: set[Hashable] = walk.inference.at(site, set)
        self._carried: dict[Any, Carried] = {}
        self._back: _Edge | None = None

    def attempt(self, body: Callable[[Join], None], end: Join) -> bool:
        """False if the body changes what was taken to stay as it is, or in a way that was not foreseen."""
        entry = self._entry
        self._head = code.block = code.new_block(entry.block)
        entry.block.end, walk.loop_head = f"br label %{self._head.name}", self._head.number
        code.goto(code.new_block())
        unset = [(frame, name) for frame in walk.frames for name in frame.names if (frame, name) not in entry.variables]
        keys = [*unset, *(key for key in entry.variables if name_of(key) in self._changed)]
        self._before = entry.variables | {key: Pending(partial(self._carry, key)) for key in keys}
        walk.variables = dict(self._before)
        try:
            body(end)
        except UnreachableError:
            return True
        back, code.block.end = _Edge(code.block, walk.variables), f"br label %{self._head.name}"

        is_foreseen, pending = True, set(keys)
        for key, value in back.variables.items():
            if value is self._before.get(key) or key in pending:
                continue
            if isinstance(key, Literal):
                if key.born < self._head.number:
                    move_to_heap(key)
            elif key in self._before:
                self._changed.add(name_of(key))
                is_foreseen = False
        waiting = list(self._carried)
        self._back, self._is_closed = back, False
        for key in waiting:
            self._carry_back(key, back)
        self._is_closed = True
        return is_foreseen and not any(each.is_outdated for each in self._carried.values())

    def _carry(self, key: Any) -> Value:
        carried = self._carried[key] = Carried((self._site, name_of(key)))
        first = read(key, self._entry.variables)
        if is_number(first):  # It is carried because it changes.
            carried.slot.admit(NumberKind(first.cls))
        self._entry.write(carried, first)
        with code.writing_to(self._head):
            self._before[key].value = value = carried.read()  # What comes back may depend on it.
        if self._back:
            self._carry_back(key, self._back)
            if self._is_closed and carried.is_outdated:
                walk.inference.changed()
        return value

    def _carry_back(self, key: Any, back: _Edge) -> None:
        back.write(self._carried[key], read(key, back.variables))
