"""Where a walk over the source has got to."""

import itertools
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from upswing.compiler.env_frontend.emit.ir import Local, Reg, code
from upswing.compiler.env_frontend.emit.values import UNSET, Literal
from upswing.compiler.env_frontend.state.constants import Constants
from upswing.compiler.env_frontend.state.kinds import CannotCompileError, Inference

Variables = dict[Any, Any]
MOST_BLOCKS, MOST_SECONDS = 20_000, 20.0
GYMNASIUMS_HELPERS = "gymnasium.spaces", "gymnasium.utils", "gymnasium.logger"


@dataclass(eq=False)
class Frame:
    """One call that is being inlined, or a comprehension. `path` numbers the chain of calls that leads to it."""

    function: Any  # The Python function whose file and globals these are.
    path: int
    names: frozenset[str]  # Its local variables.
    outer: "Frame | None" = None  # The frame that it is defined in.
    closure: Any = None  # Its function's place in the heap, if each env has its own.
    node: Any = None  # What is being compiled.
    shown: str = ""  # The name of the function that this one is written for.
    first_argument: Any = None
    is_captured: bool = False  # Whether its variables may be read after it returns.
    returns: Any = None
    on_yield: Any = None
    definition: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    recursion: Any = None  # The function that calls of itself go to, if it has been made one.
    branches: int = field(default_factory=lambda: walk.branches)  # How many came before it.
    breaks: Any = None
    continues: Any = None

    @property
    def package(self) -> str:
        return str(self.function.__globals__.get("__name__")).partition(".")[0]

    @property
    def is_of_library(self) -> bool:
        module = str(self.function.__globals__.get("__name__"))
        return self.package in sys.stdlib_module_names or module.startswith(GYMNASIUMS_HELPERS)


class Walk:
    """`variables` has every live frame's, by frame and name, and the contents of each `Literal` that has changed."""

    branches: int
    call: Callable[..., Any]  # `calls.call_value`, which the rules need and which needs the rules.

    def begin(self, inference: Inference, constants: Constants, deadline: float) -> None:
        self.inference, self.constants, self._deadline = inference, constants, deadline
        self.in_heap: set[Hashable] = inference.at("literals in the heap", set)
        self._paths_asked = itertools.count()
        self.frames: list[Frame] = []
        self.variables: Variables = {}
        self.handlers: tuple[Any, ...] = ()  # Of the `try` statements around, from the innermost out.
        self.calls, self.functions = Counter[Hashable](), dict[Hashable, Any]()  # By their signatures.
        self.arrivals: list[Any] = []  # The `Join` of each path that has ended.
        self.loop_head = self.branches = 0  # The number of the innermost loop's first block, and a count.
        inference.walk, inference.is_stale = inference.walk + 1, False
        code.begin(self.where)
        self.top = Local()
        self.limit: Reg

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        self.frames.append(frame)
        try:
            yield
        finally:
            self.frames.pop()

    def forget(self, frame: Frame) -> None:
        for name in () if frame.is_captured else frame.names:
            self.variables.pop((frame, name), None)

    def note(self, error: Exception) -> None:
        """A rule has failed, which leaves that path to Python."""
        logging.getLogger("upswing.compiler").debug("A rule failed (%s).", self.where(), exc_info=error)

    def site(self, *purpose: Hashable) -> Hashable:
        """A name for this place in the code that is the same in every walk."""
        return (self.frames[-1].path, id(self.frames[-1].node), *purpose) if self.frames else purpose

    def path(self, function: Hashable) -> int:
        is_late = (
            next(self._paths_asked) % 256 == 0 and time.process_time() > self._deadline
        )  # That clock is slow to read.
        if is_late or len(code.blocks) > MOST_BLOCKS:
            raise CannotCompileError(f"too much code to compile ({self.where()})")
        paths = self.inference.at("paths", dict)
        return int(paths.setdefault((self.site(), function), len(paths)))

    def where(self) -> str:
        """The user's innermost line, or failing that a library's."""
        frames = [frame for frame in reversed(self.frames) if frame.node is not None and frame.package != "upswing"]
        for frame in sorted(frames, key=lambda frame: frame.is_of_library):
            return f"{Path(frame.function.__code__.co_filename).name}, line {frame.node.lineno}"
        return "in what the env returns"

    def unhandled(self) -> str:
        """The reason for a case that none of Upswing's code covers."""
        ours = itertools.takewhile(lambda frame: frame.package == "upswing", reversed(self.frames))
        shown = [frame.shown for frame in ours if frame.shown]
        return f"this use of {shown[-1]}" if shown else "a case that only Python handles"


walk: Walk = Walk()


class Pending:
    """A variable's value, for which code is written when it is first read."""

    def __init__(self, resolve: Callable[[], Any]) -> None:
        self._resolve: Any = resolve
        self.value: Any = None

    def read(self) -> Any:
        if self.value is None:
            self.value = self._resolve()
        return self.value


def read(key: Any, variables: Variables | None = None) -> Any:
    """A variable's value or a `Literal`'s contents."""
    found = (walk.variables if variables is None else variables).get(key)
    if found is None:
        return key.first if isinstance(key, Literal) else UNSET
    return found.read() if isinstance(found, Pending) else found
