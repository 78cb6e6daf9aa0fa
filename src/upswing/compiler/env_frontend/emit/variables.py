"""Variables that several paths write. They lie on the stack, and LLVM turns them into registers."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from upswing.compiler.env_frontend.emit.cells import as_record, box, unboxed
from upswing.compiler.env_frontend.emit.ir import Int, Local, as_reg
from upswing.compiler.env_frontend.emit.values import (
    Array,
    Closure,
    Const,
    Generator,
    Literal,
    Record,
    Union,
    Value,
    integer,
)
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state.kinds import MOST_NESTING, InnerKind, Slot


def name_of(key: Any) -> Hashable:
    """For a key of `walk.variables`, the same in every walk."""
    return None if isinstance(key, Literal) else (key[0].path, key[1])


def taken_apart(value: Value) -> tuple[Any, Sequence[Value]]:
    """The form and the parts of a record, an array or a view. While all paths bring one form, it needs no block."""
    value = as_record(value)
    if isinstance(value, Record):
        return (Record, len(value.items), value.cls), value.items
    if isinstance(value, Array):
        words = value.data, value.block, *value.shape, *value.strides
        return (type(value), len(words), value.dtype, value.sources), tuple(map(integer, words))
    if isinstance(value, Generator) and value.is_view and isinstance(value.run, partial):
        return (Generator, 1, value.run.func), value.run.args
    return None, ()


def put_together(form: Any, parts: Sequence[Value]) -> Value:
    if form[0] is Record:
        return Record(tuple(parts), form[2])
    if form[0] is Generator:
        return Generator(partial(form[2], *parts), is_view=True)
    cls, _, dtype, sources = form
    data, block, *sizes = (part.value if isinstance(part, Const) else part.reg for part in parts)
    return cls(dtype, tuple(sizes[: len(sizes) // 2]), tuple(sizes[len(sizes) // 2 :]), data, block, sources)


class Variable:
    """It is read after it has been written on every path. Without a `slot`, it serves one meeting of paths."""

    def __init__(self, slot: Slot | None = None) -> None:
        self.slot, self._is_brief = slot or Slot(walk.inference, is_local=True), slot is None
        self._tag, self._payload = Local(), Local()

    def write(self, value: Value) -> None:
        tag: Int
        if self._is_brief and isinstance(value, Union):
            for kind in value.kinds:
                self.slot.admit(kind)
            tag, payload = value.tag, value.payload
        elif self._is_brief and _needs_no_register(value):
            tag, payload = walk.inference.tag(self.slot.admit(InnerKind(value))), as_reg(0)
        else:
            tag, payload = box(value, self.slot)
        self._tag.set(tag)
        self._payload.set(payload)

    def read(self) -> Value:
        return unboxed(self.slot, self._tag.get, self._payload.get)


def _needs_no_register(inner: Value) -> bool:
    """Whether all that an inner function or a generator uses is in variables, and so is still there after a join."""
    if isinstance(inner, Closure):
        return all(isinstance(default, Const) for default in inner.defaults.values())
    return isinstance(inner, Generator) and inner.uses_only_variables


class Carried:
    """It is read before all that it may hold is known, so that is kept at its `site` for the next attempt."""

    def __init__(self, site: Hashable, depth: int = 0) -> None:
        self._site, self._depth = site, depth
        self.slot = walk.inference.at((site, "slot"), lambda: Slot(walk.inference, is_local=True))
        self._forms: set[Any] = walk.inference.at((site, "forms"), set)
        self._whole, self._parts = Variable(self.slot), list[Carried]()
        self._assumed: list[Any] = []

    @property
    def is_outdated(self) -> bool:
        """Whether it has been used as something less than it has turned out to be."""
        return any(each != self._state() for each in self._assumed) or any(part.is_outdated for part in self._parts)

    def write(self, value: Value) -> None:
        form, parts = taken_apart(value)
        self._forms.add(form if self._depth < MOST_NESTING else None)
        if self._only_form() is None:
            self._whole.write(value)
            return
        self._assumed.append(self._state())
        for part, item in zip(self._parts, parts, strict=True):
            part.write(item)

    def read(self) -> Value:
        self._assumed.append(self._state())
        form = self._only_form()
        return self._whole.read() if form is None else put_together(form, [part.read() for part in self._parts])

    def _only_form(self) -> Any:
        form = next(iter(self._forms)) if len(self._forms) == 1 else None
        if form and not self._parts:
            self._parts = [Carried((self._site, k), self._depth + 1) for k in range(form[1])]
        return form

    def _state(self) -> Any:
        return self._only_form() or self.slot.kinds()
