"""A function that calls itself to a depth that is known only at run time, such as a flood fill, cannot be inlined.

It becomes a function in LLVM too. What differs from call to call goes through variables that lie outside it: the
arguments, the result, and the outer variables that it sets.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from upswing.compiler.env_frontend.emit.cells import move_to_heap
from upswing.compiler.env_frontend.emit.exceptions import handled_by
from upswing.compiler.env_frontend.emit.flow import Join, is_same, read, without
from upswing.compiler.env_frontend.emit.ir import Local, UnreachableError, code, less
from upswing.compiler.env_frontend.emit.values import Const, Literal, Ref, Union, Value, is_number, is_tuple
from upswing.compiler.env_frontend.emit.variables import Carried, name_of
from upswing.compiler.env_frontend.emit.walk import Frame, walk
from upswing.compiler.env_frontend.language import outlining
from upswing.compiler.env_frontend.state.kinds import ListKind, ObjectKind

MOST_DEPTH = 500  # At run time.
FEW_LEVELS, MOST_INLINED = 5, 40
MOST_NESTED = 2  # Containers of one kind within each other. Lists may have one more.


def run(definition: Any, frame: Frame, body: Callable[[], Value]) -> Value:
    """Compile the call that `frame` is for, whose arguments are among the variables."""
    frame.definition, recursive = definition, walk.inference.at("recursive calls", set)
    frame.arguments = {name: read((frame, name)) for name in sorted(frame.names) if (frame, name) in walk.variables}
    callers = [each for each in dict.fromkeys(walk.frames[:-1]) if each.definition is definition]
    code.guard(len(callers) < MOST_INLINED, "such deep recursion")
    if frame.package == "upswing":
        _limit_nesting(frame, callers)
        return outlining.run(frame, body)
    # Where nothing has branched on the way, the depth is known, and a few levels are better written out.
    alike = [each for each in callers if _is_alike(each, frame)]
    varying = [each for each in alike if each.recursion or each.branches < frame.branches]
    caller = varying[-1] if varying else alike[0] if len(alike) > FEW_LEVELS else None
    if caller is None:
        return _Function(frame).define(body) if frame.path in recursive else outlining.run(frame, body)
    if caller.recursion is None:
        recursive.add(caller.path)
        walk.inference.changed()
        raise UnreachableError
    code.guard(caller.recursion.is_innermost, "functions that call each other in so many ways")
    return caller.recursion.call(frame)


def _limit_nesting(frame: Frame, callers: list[Frame]) -> None:
    """Upswing's own functions follow containers into one another, whose kinds may allow that without end."""
    reason = "containers that are nested so deeply"
    for name, value in frame.arguments.items() if len(callers) >= MOST_NESTED else ():
        around = [caller.arguments[name] for caller in callers if caller.arguments[name] is not value]
        met = Counter(kind for each in around for kind in _containers_in(each))
        if refused := [kind for kind in _containers_in(value) if met[kind] >= MOST_NESTED + (kind.cls is list)]:
            code.guard(isinstance(value, Union), reason)
            walk.variables[frame, name] = frame.arguments[name] = without(value, refused.__contains__, reason)


def _containers_in(value: Value) -> list[Any]:
    kinds = value.kinds if isinstance(value, Union) else [value.kind] if isinstance(value, Ref) else []
    return [kind.find() for kind in kinds if isinstance(kind, ListKind)]


def _is_alike(caller: Frame, frame: Frame) -> bool:
    """Recursion over what is known now, such as wrappers or the parts of a space, comes to an end by itself."""
    if frame.on_yield or (caller.function, caller.outer, caller.closure) != (
        frame.function,
        frame.outer,
        frame.closure,
    ):
        return False
    return not any(map(_are_unlike, caller.arguments.values(), frame.arguments.values()))


def _are_unlike(a: Value, b: Value) -> bool:
    if is_same(a, b):
        return False
    if isinstance(a, Ref) and isinstance(b, Ref):
        return a.kind is not b.kind and isinstance(a.kind, ObjectKind)
    if is_tuple(a) and is_tuple(b):
        return len(a.items) != len(b.items)
    if isinstance(b, Const) and not (is_number(b) or isinstance(b.value, tuple | None)):
        return not isinstance(a, Union)
    return isinstance(b, Literal) and b.cls is dict


class _Function:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._site, self._before = frame, ("recursion", frame.path), walk.variables
        self._changed: set[Hashable] = walk.inference.at(self._site, set)
        keys = [key for key in self._before if name_of(key) in self._changed]
        self._carried = {key: Carried((self._site, name_of(key))) for key in keys}
        self._result, self._depth, self._start = Carried(self._site), Local(first=0), code.new_block()

    @property
    def is_innermost(self) -> bool:
        return next(frame for frame in reversed(walk.frames) if frame.recursion) is self._frame

    def define(self, body: Callable[[], Value]) -> Value:
        frame, outer = self._frame, (self._frame.returns, walk.loop_head)
        frame.recursion, frame.returns, walk.loop_head = self, Join(), self._start.number
        with suppress(UnreachableError), code.function(self._start), handled_by(()):
            self._inside = self._before | {key: carried.read() for key, carried in self._carried.items()}
            walk.variables = dict(self._inside)
            frame.returns.follow(body)
            self._result.write(frame.returns.enter())
            self._pass_on({key: value for key, value in walk.variables.items() if not self._is_own(key)})
        (frame.returns, walk.loop_head), walk.variables, self._inside = outer, self._before, dict(self._before)
        try:
            return self.call(frame)
        finally:
            if any(each.is_outdated for each in (self._result, *self._carried.values())):
                walk.inference.changed()

    def call(self, frame: Frame) -> Value:
        given = {(self._frame, name): value for name, value in frame.arguments.items()}
        self._pass_on({key: value for key, value in walk.variables.items() if not self._is_own(key)} | given)
        depth = self._depth.get()
        code.guard(less(depth, MOST_DEPTH), "such deep recursion")
        self._depth.set(depth + 1)
        code.call_function(self._start)
        self._depth.set(depth)
        walk.variables.update({key: each.read() for key, each in self._carried.items() if not self._is_own(key)})
        return self._result.read()

    def _is_own(self, key: Any) -> bool:
        return not isinstance(key, Literal) and key[0] is self._frame

    def _pass_on(self, variables: dict[Any, Any]) -> None:
        for key, value in variables.items():
            if key in self._carried:
                self._carried[key].write(read(key, variables))
            elif value is self._inside.get(key):
                continue
            elif isinstance(key, Literal):
                if key.born < self._start.number:
                    move_to_heap(key)
            elif key in self._inside and not is_same(read(key, variables), read(key, self._inside)):
                self._changed.add(name_of(key))
                walk.inference.changed()
