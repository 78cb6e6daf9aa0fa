"""Compiled code makes no text. It knows some by heart, as tokens, and notes what the others would be made from."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from upswing.compiler.env_frontend.data.scalars import as_index
from upswing.compiler.env_frontend.emit.flow import each, switch
from upswing.compiler.env_frontend.emit.ir import code, less, unsupported
from upswing.compiler.env_frontend.emit.values import DTYPES, Const, Number, Record, Union, Value, is_tuple
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state import objects
from upswing.compiler.env_frontend.state.kinds import TEXT, ConstantKind, NumberKind, Text

MOST_TOKENS = 16  # That one expression may give.
MOST_DEPTH = 5  # Of texts that are made from one another.


def text_from(function: Callable[..., str], /, *parts: Value, **named: Value) -> Value:
    """A text that is kept, as for rendering, is made when Python takes over."""
    if named:
        function, parts = _with_names(function, *named), (*parts, *named.values())
    recipe = Record((Const(function), *parts), Text)
    if not _is_kept(Record(parts)):
        return Const(TEXT)
    code.guard(any(_can_be_made(recipe, k) for k in range(MOST_DEPTH)), "an exception")
    return _spelled(recipe, _unless_growing) if _count(recipe) <= MOST_TOKENS and not _numbers(recipe) else recipe


def _can_be_made(recipe: Record, choice: int) -> bool:
    """Tried on an example, so that a mistake such as `"age " + age` is raised where it is made."""

    def example(part: Value) -> Any:
        if isinstance(part, Union):
            kind = part.kinds[choice % len(part.kinds)]
            return kind.value if isinstance(kind, ConstantKind) else kind.cls(1)
        if isinstance(part, Record):
            return objects.record_from([*map(example, part.items)], part.cls)
        return part.value if isinstance(part, Const) else part.cls(1) if isinstance(part, Number) else ()

    try:
        example(recipe)
    except (TypeError, ValueError, LookupError):
        return False
    return True


def _unless_growing(text: str) -> Value:
    """As under `log += "x"`, where each walk would meet one more token."""
    made = walk.inference.at(walk.site("texts"), set)
    made.add(text)
    is_growing = sum(text.startswith(earlier) for earlier in made) > MOST_DEPTH
    return Const(TEXT if is_growing else text)


@cache
def _with_names(function: Callable[..., str], *names: str) -> Callable[..., str]:
    """It takes its last arguments by place."""
    return lambda *parts: function(*parts[: -len(names)], **dict(zip(names, parts[-len(names) :], strict=True)))


def as_token(value: Value) -> Value:
    """For a text that is compared or looked up, such as `f"agent_{k}"`. Anything else stays as it is."""
    can_be_spelled = isinstance(value, Record) and value.cls is Text and _count(value) <= MOST_TOKENS**2
    return _spelled(value, Const) if can_be_spelled and _numbers(value) <= 1 else value


def _is_kept(part: Value, depth: int = 0) -> bool:
    """Whether it will be the same when Python takes over. A text that grows on and on is not."""
    if isinstance(part, Union):
        return all(isinstance(kind, NumberKind) or _is_token(kind) for kind in part.kinds)
    if isinstance(part, Const):
        return part.value is not TEXT and objects.is_immutable(part.value)
    if isinstance(part, Record) and (part.cls in (Text, slice) or is_tuple(part)):
        return depth < MOST_DEPTH and all(_is_kept(item, depth + 1) for item in part.items)
    return isinstance(part, Number) or (part.cls is tuple and all(map(_is_text, part.kind.items.kinds())))


def _is_text(kind: Any) -> bool:
    return kind.cls in (str, Text)


def _is_token(kind: Any) -> bool:
    return isinstance(kind, ConstantKind) and _is_kept(Const(kind.value))


def _count(part: Value) -> float:
    """How many texts it may be."""
    if isinstance(part, Union):
        return sum(1 if _is_token(kind) else _count_of_numbers(kind.cls) for kind in part.kinds)
    if isinstance(part, Record):
        return math.prod(map(_count, part.items))
    return _count_of_numbers(part.cls) if isinstance(part, Number) else 1 if isinstance(part, Const) else math.inf


def _count_of_numbers(cls: type) -> float:
    return MOST_TOKENS if DTYPES[cls].kind in "iu" else math.inf


def _numbers(part: Value) -> int:
    if isinstance(part, Union):
        return not all(map(_is_token, part.kinds))
    return sum(map(_numbers, part.items)) if isinstance(part, Record) else isinstance(part, Number)


def _spelled(value: Value, then: Callable[[Any], Value]) -> Value:
    """`then` of each Python object that it may be."""
    if isinstance(value, Union):
        return each(value, lambda one: _spelled(one, then))
    if isinstance(value, Number):
        number = as_index(value)
        code.guard(less(-1, number) & less(number, MOST_TOKENS), f"using {TEXT}")
        return switch(number, {k: partial(then, value.cls(k)) for k in range(MOST_TOKENS)})
    if isinstance(value, Const):
        return then(value.value)

    def complete(*done: Any) -> Value:
        if len(done) < len(value.items):
            return _spelled(value.items[len(done)], partial(complete, *done))
        try:
            whole = objects.record_from(done, value.cls)
        except (TypeError, ValueError, LookupError):
            unsupported("an exception")
        return then(whole)

    return complete()
