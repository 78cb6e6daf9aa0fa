"""Places in a user's code, for messages."""

import dis
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

LIBRARIES = "upswing", "torch", "numpy"


def users_line(frame: FrameType | None = None) -> str | None:
    """`loss.py, line 12`: the innermost place in the stack that is in no library of ours."""
    frame = frame or inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARIES:
        frame = frame.f_back
    return frame and _place(frame.f_code.co_filename, frame.f_lineno)


def returning_line(function: Callable[..., Any]) -> str:
    """The place of a function's last `return`."""
    code = inspect.unwrap(function).__code__
    lines = [each.positions.lineno for each in dis.get_instructions(code) if each.positions and "RETURN" in each.opname]
    return _place(code.co_filename, max(filter(None, lines), default=code.co_firstlineno))


def _place(path: str, line: int) -> str:
    return f"{Path(path).name}, line {line}"
