"""Places in a user's code, for messages."""

import dis
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

LIBRARIES = "upswing", "torch", "numpy", "gymnasium"


def users_line(frame: FrameType | None = None) -> str | None:
    """`loss.py, line 12`: the innermost place in the stack that is in no library of ours."""
    frame = frame or inspect.currentframe()
    while frame and not is_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame and place_of(frame)


def is_users(module: object) -> bool:
    """Whether the module of this name is neither Python's own nor one of the libraries that ours is made of."""
    package = str(module).partition(".")[0]
    return package not in LIBRARIES and package not in sys.stdlib_module_names


def place_of(code: FrameType | Callable[..., Any]) -> str:
    """The line that a frame is on, or where a function begins."""
    if isinstance(code, FrameType):
        return place(code.f_code.co_filename, code.f_lineno)
    return place(code.__code__.co_filename, code.__code__.co_firstlineno)


def returning_line(function: Callable[..., Any]) -> str:
    """The place of a function's last `return`."""
    code = inspect.unwrap(function).__code__
    lines = [each.positions.lineno for each in dis.get_instructions(code) if each.positions and "RETURN" in each.opname]
    return place(code.co_filename, max(filter(None, lines), default=code.co_firstlineno))


def place(path: str, line: int) -> str:
    return f"{Path(path).name}, line {line}"
