"""A nested space as a list of leaves, each of which owns some columns of a flat row."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from upswing.base.errors import EnvError

Path = tuple[str | int, ...]
MAX_CHOICES = 2**24  # float32 holds every whole number up to here.


@dataclass
class SpaceLeaf:
    """A Box's columns hold its numbers. Any other leaf's hold choices counted from 0, `choices` of them each.

    One that `is_sequence` stands for a Sequence as a Box `[rows, features + 1]`, with no rows until it is resized.
    """

    path: Path
    space: Any
    choices: np.ndarray | None
    start: Any
    columns: slice
    is_sequence: bool = False

    def __post_init__(self) -> None:
        self.size: int = math.prod(self.space.shape)
        self.is_shifted = bool(np.any(self.start))  # Whether any of its choices are not counted from 0.

    def resize(self, rows: int) -> None:
        self.space = Box(-np.inf, np.inf, (rows, self.space.shape[1]))
        self.size = math.prod(self.space.shape)

    def pick(self, value: Any) -> Any:
        """This leaf's part of a value of the whole space."""
        for key in self.path:
            value = value[key]
        return value


def name_of(what: str, path: Path) -> str:
    return what + "".join(f"[{key!r}]" for key in path)


def leaves_of(space: Space[Any], what: str, path: Path = ()) -> Iterator[SpaceLeaf]:
    """The leaves, with no columns yet. `what` is `obs` or `action`, for messages."""
    if isinstance(space, Dict | Tuple):
        for key, part in parts_of(space):
            yield from leaves_of(part, what, (*path, key))
        return
    if what == "obs" and isinstance(space, spaces.Sequence) and isinstance(space.feature_space, Box):
        rows = Box(-np.inf, np.inf, (0, math.prod(space.feature_space.shape) + 1))
        yield SpaceLeaf(path, rows, None, 0, slice(0), is_sequence=True)
        return
    start: Any
    if isinstance(space, Box):
        choices, start = None, 0
    elif isinstance(space, Discrete):
        choices, start = np.array([space.n], np.int64), int(space.start)
    elif isinstance(space, MultiDiscrete):
        choices, start = space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64)
    elif isinstance(space, MultiBinary):
        choices, start = np.full(math.prod(space.shape), 2), 0
    else:
        raise EnvError(_unsupported(space, what, path))
    if choices is not None and choices.max(initial=0) > MAX_CHOICES:
        raise EnvError(f"{name_of(what, path)} has over {MAX_CHOICES:,} choices, the limit. Split it into parts.")
    yield SpaceLeaf(path, space, choices, start, slice(0))


def assign_columns(leaves: Sequence[SpaceLeaf], first: int) -> slice:
    """Lay `leaves` side by side from column `first`, and return the columns that they take."""
    stop = first
    for leaf in leaves:
        leaf.columns = slice(stop, stop + leaf.size)
        stop += leaf.size
    return slice(first, stop)


def choices_of(leaves: Sequence[SpaceLeaf]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *(leaf.choices for leaf in leaves if leaf.choices is not None)])


def assemble(space: Space[Any], value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value nested as `space` is, from the value of each leaf."""
    if not isinstance(space, Dict | Tuple):
        return value_at(path)
    parts = {key: assemble(part, value_at, (*path, key)) for key, part in parts_of(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def distinct(spaces: Sequence[Space[Any]]) -> tuple[list[Space[Any]], list[int]]:
    """The different spaces among a team's, and which of them each agent has."""
    kinds: list[Space[Any]] = []
    for space in spaces:
        if space not in kinds:
            kinds.append(space)
    return kinds, [kinds.index(space) for space in spaces]


def parts_of(space: Dict | Tuple) -> list[tuple[Any, Any]]:
    # Sorted, because two Dict spaces are equal whatever their order.
    return sorted(space.items(), key=lambda item: str(item[0])) if isinstance(space, Dict) else list(enumerate(space))


def _unsupported(space: Any, what: str, path: Path) -> str:
    if type(space).__module__.startswith("gym."):
        return f"The {what} space comes from the old gym package. Build it from gymnasium.spaces."
    if what == "obs" and path and all(isinstance(key, str) for key in path):
        key = "/".join(map(str, path))
        fix = f"Drop it with --drop-keys {key}, drop_keys=[{key!r}] or gymnasium.wrappers.FilterObservation."
    else:
        wrapper = "TransformObservation" if what == "obs" else "TransformAction"
        fix = f"Drop or convert it with gymnasium.wrappers.{wrapper}."
    return (
        f"{name_of(what, path)} is a {type(space).__name__} space, which cannot be encoded. Box, Discrete, "
        f"MultiDiscrete and MultiBinary can, also nested in Dict and Tuple, and Entities reads a Sequence of a Box. "
        f"{fix}"
    )
