"""What is done to an env between making it and playing it."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from upswing.base.errors import ConfigError, RunError

Wrapper = str | Callable[[Any], Any]

GYMNASIUM = "gymnasium.wrappers"
STOCK = re.compile(r"(gymnasium|minigrid|popgym)\.wrappers(\.\w+)?")
VectorName = Literal["sync", "pool", "async"]


@dataclass(frozen=True)
class Preparation:
    """In this order: the family's `usual` preparation, the choice of keys, then the wrappers from the inside out.

    With `usual` None, raw frames are prepared unless the wrappers change them. `version` is 1 in saved runs whose envs
    kept their own normalisers, and whose Atari games, if given as code, skipped frames themselves.
    """

    usual: bool | None = None
    keep_keys: tuple[str, ...] = ()
    drop_keys: tuple[str, ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    version: int = 2


class WrapperCall(NamedTuple):
    """A wrapper as text names it: `Name`, `Name(4, key="value")` or `module:Name(...)`."""

    module: str
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]

    @property
    def is_stock(self) -> bool:
        """Whether a file may ask for it: it is in a known package, and writes nothing."""
        return bool(STOCK.fullmatch(self.module)) and self.name != "RecordVideo"


def read_wrapper(text: str) -> WrapperCall:
    try:
        head, bracket, rest = text.strip().partition("(")
        module, _, name = head.rpartition(":" if ":" in head else ".")
        call: Any = ast.parse(name + (bracket + rest or "()"), mode="eval").body
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return WrapperCall(module or GYMNASIUM, call.func.id, [*map(ast.literal_eval, call.args)], keywords)
    except (SyntaxError, ValueError, AttributeError, TypeError):
        raise ConfigError(
            f"Cannot read the wrapper {text!r}. Write Name or module:Name, with any arguments as plain Python "
            'values, as in "FrameStackObservation(stack_size=4)".'
        ) from None


@dataclass(frozen=True)
class Withheld:
    """Stands for a wrapper that only a file has named, since a file alone never makes Upswing run code."""

    text: str

    def __call__(self, env: Any) -> NoReturn:
        raise RunError(
            f"The env needs the wrapper {self.text}, and a file alone never makes Upswing import or run it. If you "
            "trust it, give all the wrappers again: --wrappers, or wrappers=."
        )


def wrapper_text(wrapper: Wrapper) -> str:
    """How a wrapper stands in a run's config. Of code, only the name is kept."""
    if isinstance(wrapper, str | Withheld):
        return wrapper if isinstance(wrapper, str) else wrapper.text
    named: Any = wrapper if hasattr(wrapper, "__qualname__") else type(wrapper)
    return f"{named.__module__}:{named.__qualname__}"


def wrapper_from_file(text: str) -> Wrapper:
    try:
        return text if read_wrapper(text).is_stock else Withheld(text)
    except ConfigError:
        return Withheld(text)
