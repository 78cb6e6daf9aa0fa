"""Actions as flat rows: first a choice for each discrete sub-action, then the real numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from upswing.base.errors import ConfigError, EnvError
from upswing.nn.spaces.leaves import SpaceLeaf, assemble, assign_columns, choices_of, distinct, leaves_of, name_of


class ActionLayout:
    """The actions of every agent slot. Agents with different spaces get columns of their own.

    The policy's outputs are `logit_count` logits, then a mean for each real column. It acts as if every bounded
    Box were [-1, 1]; `clip(shift + scale * action, low, high)` is what the env gets.

    With `pairs`, the action is `MultiDiscrete([n, m])`, and n * m logits of pairs are added to the first's n.
    """

    def __init__(self, spaces: Sequence[Space[Any]], *, pairs: bool = False) -> None:
        self.spaces, self.role = distinct(spaces)
        self.pairs = pair_shape(spaces[0]) if pairs and len(self.spaces) == 1 else None
        if pairs and not self.pairs:
            raise ConfigError(f"Network.pairs needs the action MultiDiscrete([n, m]), not {spaces[-1]}.")
        self.leaves_by_role = [list(leaves_of(space, "action")) for space in self.spaces]
        every = [leaf for leaves in self.leaves_by_role for leaf in leaves]
        boxes = [leaf for leaf in every if leaf.choices is None]
        others = [leaf for leaf in every if leaf.choices is not None]
        self.discrete = assign_columns(others, 0)
        self.real = assign_columns(boxes, self.discrete.stop)
        self.width, self.real_count = self.real.stop, self.real.stop - self.real.start
        if self.width == 0:
            raise EnvError(f"The action space {spaces[0]} is empty, so there is nothing to learn.")

        self.choices = choices_of(others)
        self._edges = np.concatenate([[0], (self.choices.cumprod() if pairs else self.choices).cumsum()])
        self.logit_count = int(self._edges[-1])
        self.logit_slices = [slice(int(a), int(b)) for a, b in zip(self._edges, self._edges[1:], strict=False)]

        self._is_flat = len(every) == len(others) == 1

        self.low, self.high = np.full(self.width, -np.inf), np.full(self.width, np.inf)
        self.shift, self.scale = np.zeros(self.width), np.ones(self.width)
        for leaf in others:
            self.shift[leaf.columns] = leaf.start
        self.whole = np.ones(self.width, np.bool_)
        for leaf in boxes:
            self.whole[leaf.columns] = leaf.space.dtype.kind != "f"
            self.low[leaf.columns], self.high[leaf.columns] = leaf.space.low.ravel(), leaf.space.high.ravel()
        # Some envs write "no bound" as the largest float.
        bounded = (np.abs(self.low) < 1e30) & (np.abs(self.high) < 1e30)
        self.bounded = [  # The outputs that are the means of each Box with bounds.
            slice(self.logit_count + each.start - self.real.start, self.logit_count + each.stop - self.real.start)
            for each in (leaf.columns for leaf in boxes)
            if each.stop > each.start and bounded[each].all()
        ]
        self.shift[bounded] = (self.high[bounded] + self.low[bounded]) / 2
        self.scale[bounded] = (self.high[bounded] - self.low[bounded]) / 2

    def leaves(self, slot: int = 0) -> list[SpaceLeaf]:
        return self.leaves_by_role[self.role[slot] if len(self.spaces) > 1 else 0]

    def for_batch(self, rows: np.ndarray, slot: int = 0) -> Any:
        """Rows `[B, width]` as a vector env takes them: nested as the space is, with B first in every leaf."""
        batches = {leaf.path: self.decode(leaf, rows) for leaf in self.leaves(slot)}
        return assemble(self.spaces[self.role[slot]], batches.__getitem__)

    def for_each(self, rows: np.ndarray, slot: int = 0) -> list[Any]:
        """Rows `[B, width]` as B values of the space."""
        lists = {leaf.path: unbatch(leaf, self.decode(leaf, rows)) for leaf in self.leaves(slot)}
        if () in lists:
            return lists[()]
        space = self.spaces[self.role[slot]]
        return [
            assemble(space, {path: values[b] for path, values in lists.items()}.__getitem__) for b in range(len(rows))
        ]

    def for_one(self, row: np.ndarray, slot: int = 0) -> Any:
        """A row `[width]` as a value of the space."""
        return self.for_each(row[None], slot)[0]

    def write_mask(self, mask: Any, row: np.ndarray, slot: int = 0) -> None:
        """Set `row [logit_count]` to the legal choices.

        `mask` is flat, with one entry for each choice of each sub-action, or nested as the space is. None, as the
        mask or as a part of it, allows everything. Another role's sub-actions get a single legal choice, which
        adds nothing to a log-probability.
        """
        if self._is_flat and isinstance(mask, np.ndarray) and mask.shape == row.shape and mask.dtype.kind in "biu":
            row[:] = mask
            return
        if self.pairs:
            n, m = self.pairs
            legal = _legal_pairs(mask, n, m, self.leaves())
            row[:n], row[n:] = legal.any(1), legal.ravel()
            return
        row[:] = False
        row[self._edges[:-1]] = True
        leaves = [leaf for leaf in self.leaves(slot) if leaf.choices is not None]
        if not leaves:
            if mask is not None:
                raise EnvError("An action mask was given, but the actions are continuous. Drop the mask.")
            return
        own = row[self._edges[leaves[0].columns.start] : self._edges[leaves[-1].columns.stop]]
        if isinstance(mask, Mapping | tuple) and leaves[0].path and _is_nested(mask):
            legal = np.concatenate([_legal(leaf.pick(mask), [leaf]) for leaf in leaves])
        else:
            legal = _legal(mask, leaves)
        own[:] = legal

    def mask_in(self, legal: np.ndarray) -> np.ndarray:
        """Rows `[..., logit_count]` as an env would give them."""
        return legal[..., self.pairs[0] :].reshape(*legal.shape[:-1], *self.pairs) if self.pairs else legal

    def rules_out(self, legal: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`[N, choices]`: where the masks `legal [N, logit_count]` forbid the choices in `rows [N, width]`."""
        index = self._edges[:-1] + rows[:, self.discrete].astype(np.int64)
        if self.pairs:
            index[:, 1] += index[:, 0] * self.pairs[1]
        return ~np.take_along_axis(legal, index, 1)

    def is_playable(self, row: np.ndarray) -> bool:
        """Whether the mask `row` leaves every sub-action a legal choice."""
        if len(self.choices) == 1:
            return bool(np.count_nonzero(row))
        return self.logit_count == 0 or bool(np.logical_or.reduceat(row, self._edges[:-1]).all())

    def decode(self, leaf: SpaceLeaf, rows: np.ndarray) -> np.ndarray:
        columns, space = leaf.columns, leaf.space
        if isinstance(space, Box):
            values = self.shift[columns] + self.scale[columns] * rows[:, columns]
            values = np.minimum(np.maximum(values, self.low[columns]), self.high[columns])
            values = np.rint(values) if leaf.space.dtype.kind != "f" else values
        else:
            values = rows[:, columns].astype(np.int64) + leaf.start
        return values.astype(space.dtype).reshape(len(rows), *space.shape)


def pair_shape(space: Space[Any]) -> tuple[int, int] | None:
    """That of a mask over pairs, if the space can have one."""
    if isinstance(space, MultiDiscrete) and space.shape == (2,):
        return int(space.nvec[0]), int(space.nvec[1])
    return None


def is_of_pairs(mask: Any, space: Space[Any]) -> bool:
    """Two masks in a tuple are one for each choice, as in Gymnasium. So are two of two in a list."""
    if isinstance(mask, list) and pair_shape(space) != (2, 2) and len({np.shape(row) for row in mask}) == 1:
        mask = np.asarray(mask)
    return isinstance(mask, np.ndarray) and mask.shape == pair_shape(space)


def unbatch(leaf: SpaceLeaf, batch: np.ndarray) -> list[Any]:
    return batch.tolist() if isinstance(leaf.space, Discrete) else [batch[b, ...] for b in range(len(batch))]


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, Mapping) or not all(np.isscalar(part) for part in mask)


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and _is_nested(mask):
        return np.concatenate([_flatten(part) for part in mask])
    return np.asarray(mask).ravel()


def _legal_pairs(mask: Any, n: int, m: int, leaves: list[SpaceLeaf]) -> np.ndarray:
    if mask is not None and not isinstance(mask, tuple):
        flat = _flatten(mask)
        if len(flat) == n * m and (n * m != n + m or np.ndim(mask) == 2):
            if np.ndim(mask) == 2 and np.shape(mask) != (n, m):
                raise EnvError(f"The mask has the shape {list(np.shape(mask))}, but the pairs are [{n}, {m}].")
            return _flags(flat).reshape(n, m)
    each = _legal(mask, leaves)
    return each[:n, None] & each[n:]


def _legal(mask: Any, leaves: list[SpaceLeaf]) -> np.ndarray:
    count = int(choices_of(leaves).sum())
    if mask is None:
        return np.ones(count, np.bool_)
    flat = _flatten(mask)
    if isinstance(leaves[0].space, MultiBinary) and 2 * len(flat) == count and len(leaves) == 1:
        return np.stack([flat != 1, flat != 0], axis=-1).ravel()  # Gymnasium's form: 0, 1, or 2 for either.
    if len(flat) != count:
        name = name_of("action", leaves[0].path if len(leaves) == 1 else ())
        pairs = " For a mask over pairs, give Network(pairs=True)." * is_of_pairs(mask, leaves[0].space)
        raise EnvError(f"The mask has {len(flat)} entries, but {name} has {count} choices. Give one for each.{pairs}")
    return _flags(flat)


def _flags(flat: np.ndarray) -> np.ndarray:
    if flat.dtype.kind == "f" and not (flat >= 0).all():
        raise EnvError("The mask has negative or NaN entries. Give 1 for a legal action and 0 for an illegal one.")
    return flat != 0
