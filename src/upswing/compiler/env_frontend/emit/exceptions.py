"""Exceptions that the env itself catches. They are jumps, and carry nothing but their class.

Any other is left to Python, as is a failed `guard`: Python then plays the whole step, handlers and all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

from upswing.compiler.env_frontend.emit.flow import Join, branch
from upswing.compiler.env_frontend.emit.ir import Bit, code, unsupported
from upswing.compiler.env_frontend.emit.values import NONE, Value
from upswing.compiler.env_frontend.emit.walk import walk

Path = Callable[[], Value]


class Handler(NamedTuple):
    classes: Any
    join: Join | None  # None leaves them to Python.


TO_PYTHON = Handler(BaseException, None)


@contextmanager
def handled_by(handlers: tuple[Handler, ...]) -> Iterator[None]:
    before, walk.handlers = walk.handlers, handlers
    try:
        yield
    finally:
        walk.handlers = before


def _join_for(cls: type) -> Join | None:
    return next((handler.join for handler in walk.handlers if issubclass(cls, handler.classes)), None)


def is_caught(cls: type) -> bool:
    return _join_for(cls) is not None


def throw(cls: type, reason: str = "an exception") -> NoReturn:
    join = _join_for(cls)
    if join is None:
        unsupported(reason)
    join.jump()


def require(bit: Bit, cls: type, reason: str) -> None:
    """Where `bit` does not hold, Python raises `cls`."""
    if is_caught(cls):
        branch(bit, lambda: NONE, partial(throw, cls))
    else:
        code.guard(bit, reason)


def catching(body: Path, clauses: Sequence[tuple[Any, Path]], otherwise: Path | None = None) -> Value:
    """A `try` statement with a value. Each clause has the classes that it catches."""
    handlers, after = tuple(Handler(classes, Join()) for classes, _ in clauses), Join()

    def attempt() -> Value:
        with handled_by((*handlers, *walk.handlers)):
            result = body()
        return otherwise() if otherwise else result

    def handle(join: Any, clause: Path) -> Value:
        join.enter()
        return clause()

    after.follow(attempt)
    for handler, (_, clause) in zip(handlers, clauses, strict=True):
        after.follow(partial(handle, handler.join, clause))
    return after.enter()


def finishing(body: Path, finish: Path) -> None:
    """`finish` is compiled for each way out of `body`. An exception that passes through is left to Python."""
    frame, after = walk.frames[-1], Join()
    targets = after, frame.returns, frame.breaks, frame.continues
    exits = Join(), Join(), Join(), Join()
    _, frame.returns, frame.breaks, frame.continues = exits
    with handled_by((TO_PYTHON, *walk.handlers)):
        exits[0].follow(body)
    _, frame.returns, frame.breaks, frame.continues = targets

    def leave(way: Join) -> Value:
        value = way.enter()
        finish()
        return value

    for way, target in zip(exits, targets, strict=True):
        if way.edges:
            target.follow(partial(leave, way))
    after.enter()
