"""Which of the user's lines is running."""

import functools
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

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
