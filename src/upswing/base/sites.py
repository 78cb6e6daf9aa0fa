"""Places in a user's code, for messages and findings."""

import builtins
import dis
import functools
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any, NamedTuple

RELAY = "<relay>"
CORE_PACKAGES = "upswing", "torch", "numpy", "gymnasium"
LIBRARY_FOLDERS = (
    Path(__file__).parents[1],
    Path(sysconfig.get_path("stdlib")),
    *map(Path, site.getsitepackages()),
)


class Site(NamedTuple):
    file: str
    line: int

    def seen_from(self, other: "Site") -> str:
        """This place, in the words of a message that is about `other`."""
        return f"line {self.line}" if self.file == other.file else f"{Path(self.file).name}:{self.line}"


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    path = Path(file)
    return (
        file.startswith("<frozen")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.is_relative_to(folder) for folder in LIBRARY_FOLDERS)
    )


def current_site(depth: int = 1) -> Site:
    """The innermost line on the stack that is not a library's, looking from `depth` frames up."""
    frame = sys._getframe(depth)
    while is_library(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    # This runs for every operation, and a named tuple's own constructor takes twice as long.
    return tuple.__new__(Site, (frame.f_code.co_filename, frame.f_lineno or 0))


@functools.lru_cache(maxsize=4096)
def caller_at(site: Site) -> Callable[[Callable[..., Any], Any, Any], Any]:
    """It calls `function(*args, **kwargs)` as if from `site`, so that a warning names that line and not a hook's."""
    call = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    code = call.replace(co_filename=site.file, co_firstlineno=site.line, co_name=RELAY)
    return FunctionType(code, {"__name__": "__main__", "__builtins__": builtins})


def users_line() -> str:
    """`loss.py, line 12`: the current site, in words."""
    return place(*current_site())


def frames() -> Iterator[FrameType]:
    """The frames on the stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def definition_of(function: object) -> tuple[str, int] | tuple[None, None]:
    """The file and line that define a function, as a finding takes them."""
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code is not None else (None, None)


def is_users(module: object) -> bool:
    """Whether the module of this name may hold a user's network or loss, as one that is installed may too."""
    package = str(module).partition(".")[0]
    return package not in CORE_PACKAGES and package not in sys.stdlib_module_names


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
