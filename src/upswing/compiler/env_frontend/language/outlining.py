"""A large function that is called from several places with arguments of the same kinds is compiled only once.

That saves time in the walk, and more in LLVM, whose work grows faster than the size of a function.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from upswing.compiler.env_frontend.emit.flow import Join
from upswing.compiler.env_frontend.emit.ir import Local, Reg, UnreachableError, code
from upswing.compiler.env_frontend.emit.values import (
    Array,
    Const,
    Literal,
    Number,
    Record,
    Ref,
    Union,
    Value,
    is_number,
    to_payload,
)
from upswing.compiler.env_frontend.emit.walk import Frame, read, walk
from upswing.compiler.env_frontend.language import effects
from upswing.compiler.env_frontend.state.kinds import ConstantKind, InnerKind

LARGE = 300  # Instructions.


class _InlineOnlyError(Exception):
    """A generator, an inner function or a `Literal` means something only in the function that it is made in."""


def run(frame: Frame, body: Callable[[], Value]) -> Value:
    """Whether to inline is decided by what the walk before has seen."""
    arguments = Record(tuple(frame.arguments.values()))
    try:
        signature = frame.function, _signature(arguments)
    except _InlineOnlyError:
        return body()
    if not _can_stand_alone(frame):
        return body()
    walk.calls[signature] += 1
    size, is_shared = code.size, frame.function in _repeated_in(walk.inference.walk - 1)
    try:
        if is_shared and signature not in walk.functions:
            walk.functions[signature] = _Function(frame, arguments, body)
        return walk.functions[signature].call(arguments) if is_shared else body()
    finally:
        if walk.calls[signature] > 1 and (is_shared or code.size - size > LARGE):
            _repeated_in(walk.inference.walk).add(frame.function)


def _repeated_in(number: int) -> Any:
    """The large functions that the walk with this number has called more than once."""
    return walk.inference.at(("repeated", number), set)


def _can_stand_alone(frame: Frame) -> bool:
    """Upswing's own versions of library functions do not, so that a reason names the line that calls them."""
    is_bound = frame.outer or frame.closure or frame.on_yield or frame.shown or walk.handlers or effects.is_watching()
    is_recursive = any(each.recursion for each in walk.frames)
    return not (is_bound or is_recursive or frame.function in walk.inference.at("inline only", set))


class _Function:
    def __init__(self, frame: Frame, arguments: Record, body: Callable[[], Value]) -> None:
        self._start, self._arguments = code.new_block(), arguments  # Their ids are in the signature.
        self._result: Value = None
        self._outputs: list[Local] = []
        outer = frame.returns, walk.variables, walk.loop_head
        frame.returns, walk.loop_head = Join(), self._start.number
        with suppress(UnreachableError), code.function(self._start):
            given = _mapped(arguments, lambda reg: code.parameter(self._start, reg.type))
            walk.variables = {(frame, name): value for name, value in zip(frame.arguments, given.items, strict=True)}
            frame.returns.follow(body)
            try:
                self._result = _mapped(frame.returns.enter(), self._output)
            except _InlineOnlyError:
                walk.inference.at("inline only", set).add(frame.function)
                walk.inference.changed()
        frame.returns, walk.variables, walk.loop_head = outer

    def call(self, arguments: Record) -> Value:
        regs: list[Reg] = []
        _mapped(arguments, regs.append)
        code.call_function(self._start, *regs)
        if self._result is None:
            raise UnreachableError
        outputs = iter(self._outputs)
        return _mapped(self._result, lambda _: next(outputs).get())

    def _output(self, reg: Reg) -> Reg:
        with code.writing_to(code.entry):  # Which puts it on the stack of the step, where every caller can reach it.
            self._outputs.append(output := Local(reg.type, Reg(reg.type, "undef")))
        output.set(reg)
        return reg


def _signature(value: Value) -> Any:
    """All that is known about it now."""
    if isinstance(value, Const):
        return (
            (value.cls, to_payload(value.value))
            if is_number(value)
            else (ConstantKind(value.value).family, value.sources)
        )
    if isinstance(value, Number | Ref):
        return value.cls if isinstance(value, Number) else value.kind
    if isinstance(value, Union) and not _may_be_inner(value):
        return Union, *map(_description, value.kinds)
    if isinstance(value, Record):
        return Record, value.cls, *map(_signature, value.items)
    if isinstance(value, Array):
        words = (
            None if isinstance(word, Reg) else word for word in (*value.shape, *value.strides, value.data, value.block)
        )
        return type(value), value.dtype, value.sources, *words
    raise _InlineOnlyError


def _may_be_inner(union: Union) -> bool:
    return any(isinstance(kind, InnerKind) for kind in union.kinds)


def _description(kind: Any) -> Hashable:
    """Each slot has its own copy of the kind of a number or a constant."""
    return kind.find() if kind.is_pointer else (kind.family, kind.sources, getattr(kind, "constant", None))


def _mapped(value: Value, change: Callable[[Reg], Any], seen: dict[Literal, Literal] | None = None) -> Value:
    """The same value in other registers. A `Literal` is made anew."""
    seen = {} if seen is None else seen

    def word(number: Any) -> Any:
        return change(number) if isinstance(number, Reg) else number

    match value:
        case Const():
            return value
        case Number():
            return replace(value, reg=word(value.reg))
        case Ref():
            return replace(value, address=word(value.address))
        case Union() if not _may_be_inner(value):
            return replace(value, tag=word(value.tag), payload=word(value.payload))
        case Record():
            return replace(value, items=tuple(_mapped(item, change, seen) for item in value.items))
        case Array():
            shape, strides = (tuple(map(word, sizes)) for sizes in (value.shape, value.strides))
            return replace(value, shape=shape, strides=strides, data=word(value.data), block=word(value.block))
        case Literal() if value not in seen:
            made = seen[value] = replace(value, born=code.block.number)
            contents = read(value)
            items = [_mapped(item, change, seen) for item in (contents if value.cls is list else contents.values())]
            made.first = tuple(items) if value.cls is list else dict(zip(contents, items, strict=True))
        case Literal():
            pass
        case _:
            raise _InlineOnlyError
    return seen[value]
