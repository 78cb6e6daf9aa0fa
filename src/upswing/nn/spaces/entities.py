"""A set of rows within an observation: its columns, and the same spaces with another number of rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from upswing.base.errors import ConfigError, EnvError
from upswing.nn.network import Entities
from upswing.nn.spaces.actions import pair_shape
from upswing.nn.spaces.leaves import Path, SpaceLeaf, name_of, parts_of

MOST_ROWS = 64  # Of a Sequence that nothing else bounds.


class EntityLayout:
    """It finds the set's `leaves` among an observation's. A Sequence is padded, with a column that marks its rows.

    Otherwise a leaf of flags may say which rows are present, and failing that, a row of zeros is padding.
    """

    def __init__(self, config: Entities, leaves: Sequence[SpaceLeaf], action_space: Space[Any]) -> None:
        self.leaf, self.pointer = _find(config.key, leaves), config.pointer
        space, name = self.leaf.space, name_of("obs", self.leaf.path)
        if not isinstance(space, Box) or not space.shape:
            raise ConfigError(f"Entities reads a Box [rows, features] or a Sequence of a Box, but {name} is {space}.")
        choices = _first_choices(action_space) if config.pointer else None
        if self.leaf.is_sequence:
            self.leaf.resize(choices or config.most or MOST_ROWS)
        self.count, self.width = self.leaf.space.shape[0], math.prod(space.shape[1:]) - self.leaf.is_sequence
        if choices not in (None, self.count):
            raise ConfigError(
                f"The pointer picks one of the {self.count} rows of {name}, but the action has {choices} choices. "
                "For a further choice, such as waiting, give it a row of its own."
            )
        self.flags = None if config.present is None else _find(config.present, leaves)
        if self.flags and (self.leaf.is_sequence or self.flags.space.shape != (self.count,)):
            raise ConfigError(f"Entities.present must name one flag for each row of a padded Box, unlike {name}'s.")
        self.leaves = [self.leaf, self.flags] if self.flags else [self.leaf]
        self.knows_padding = self.leaf.is_sequence or self.flags is not None

    def split(self, obs: Any) -> tuple[Any, Any]:
        """From arrays or tensors `[N, width]` to the rows `[N, count, features]`, and which are present."""
        rows = obs[:, self.leaf.columns].reshape(-1, self.count, self.leaf.size // self.count)
        if self.leaf.is_sequence:
            return rows[..., :-1], rows[..., -1] != 0
        return rows, obs[:, self.flags.columns] != 0 if self.flags else (rows != 0).any(-1)

    def count_for(self, obs: Any, mask: Any, *, batched: bool) -> int:
        """The rows to make room for. Where `obs` does not say, writing it will name the fault."""
        try:
            sets = self.leaf.pick(obs) if batched else [self.leaf.pick(obs)]
            if not self.leaf.is_sequence:
                return np.shape(sets)[1] if np.shape(sets)[2:] == self.leaf.space.shape[1:] else self.count
            if self.pointer and isinstance(mask, np.ndarray | list):
                return np.shape(mask)[batched]
            most = max(map(len, sets))
        except (LookupError, TypeError, ValueError):
            return self.count
        return self.count if most <= self.count else 2 ** math.ceil(math.log2(most))

    def count_in(self, observation_space: Any, action_space: Any) -> int:
        """The same for an env's spaces."""
        try:
            if not self.leaf.is_sequence:
                return int(self.leaf.pick(observation_space).shape[0])
            return _first_choices(action_space) if self.pointer else self.count
        except (LookupError, TypeError, ConfigError):
            return self.count

    def resized(self, observation_space: Any, action_space: Any, count: int) -> tuple[Space[Any], Space[Any]]:
        for leaf in () if self.leaf.is_sequence else self.leaves:
            observation_space = _replaced(observation_space, leaf.path, _with_rows(leaf.space, count))
        return observation_space, _with_choices(action_space, count) if self.pointer else action_space


def write_sequence(leaf: SpaceLeaf, value: Any, out: np.ndarray) -> None:
    """Copy a Sequence's rows into `out [..., leaf.size]`, whose other axes are a batch of them."""
    if out.ndim > 1:
        for b in range(len(out)):
            write_sequence(leaf, value[b], out[b])
        return
    (most, width), name = leaf.space.shape, name_of("obs", leaf.path)
    rows, count = out.reshape(most, width), len(value)
    if count > most:
        raise EnvError(
            f"{name} has {count} rows, and there is room for {most}. With a pointer, the action needs a choice for "
            "each. Otherwise give Entities(most=...), or use agent.resized(rows)."
        )
    rows[:] = 0
    if count:
        given = np.asarray(value)
        if given.size != count * (width - 1):
            raise EnvError(f"{name} has rows of shape {list(given.shape[1:])}, but its space has {width - 1} numbers.")
        rows[:count, :-1], rows[:count, -1] = given.reshape(count, width - 1), 1


def _find(key: str | int | None, leaves: Sequence[SpaceLeaf]) -> SpaceLeaf:
    by_key = {"/".join(map(str, leaf.path)): leaf for leaf in leaves}
    wanted = next(iter(by_key)) if key is None and len(by_key) == 1 else str(key)
    if wanted not in by_key:
        has = "is not nested, so give None" if "" in by_key else f"has {', '.join(map(repr, by_key))}"
        raise ConfigError(f"Entities asks for obs[{key!r}], but the observation {has}.")
    return by_key[wanted]


def _first_choices(space: Any) -> int:
    if isinstance(space, Discrete):
        return int(space.n)
    if pairs := pair_shape(space):
        return pairs[0]
    raise ConfigError(f"A pointer needs the action Discrete(rows) or MultiDiscrete([rows, n]), not {space}.")


def _with_choices(space: Any, count: int) -> Space[Any]:
    if isinstance(space, Discrete):
        return Discrete(count, start=space.start)
    return MultiDiscrete([count, space.nvec[1]], space.dtype, start=space.start)


def _with_rows(space: Any, count: int) -> Space[Any]:
    if not isinstance(space, Box):
        return MultiBinary(count)
    low, high = (np.broadcast_to(end, (count, *space.shape[1:])) for end in (space.low.min(0), space.high.max(0)))
    return Box(low, high, dtype=space.dtype)


def _replaced(space: Any, path: Path, new: Space[Any]) -> Space[Any]:
    if not path:
        return new
    parts: Mapping[Any, Any] = dict(parts_of(space)) | {path[0]: _replaced(space[path[0]], path[1:], new)}
    return Dict(dict(parts)) if isinstance(space, Dict) else Tuple(parts.values())
