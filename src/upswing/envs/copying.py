"""Quick ways between Python envs and a rollout, with all that depends on the spaces alone worked out beforehand.

Their plain twins are `observe` and `ActionLayout.for_each`, which are compiled with an env and explain every error.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple
from numpy import ndarray

from upswing.envs.protocol import write_mask
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.actions import ActionLayout, unbatch
from upswing.nn.spaces.leaves import Path, SpaceLeaf, parts_of
from upswing.nn.spaces.observations import MASK

Place = tuple[int, int, int]  # A row, an env and an agent's slot.
Decoder = Callable[[ndarray], Sequence[Any]]

BYTES = frozenset(map(np.dtype, "?B"))
WHOLE = frozenset(map(np.dtype, "?" + np.typecodes["AllInteger"]))
REAL = WHOLE | frozenset(map(np.dtype, np.typecodes["Float"]))
NUMBERS = frozenset({bool, int, float, *(dtype.type for dtype in REAL)})


class Target(NamedTuple):
    """Where a leaf goes: `view [rows, B, A, *shape]`, less its `start` if it has one."""

    path: Path
    shape: tuple[int, ...]
    dtypes: frozenset[np.dtype[Any]]
    start: Any
    view: ndarray


class Copier:
    """Copies observations and masks into one rollout at once, since an env may write its next over them.

    It takes those that plainly fit their spaces. For any other it returns False, and `observe` is to be asked.
    """

    def __init__(self, rollout: Rollout) -> None:
        self.rollout, self._obs, self._legal = rollout, rollout.obs, rollout.legal
        layout, actions = rollout.observations, rollout.actions
        # As plain tuples, which Python unpacks faster.
        self._targets = [(*self._target(leaf),) for leaf in layout.leaves()]
        self._has_roles = len(layout.spaces) > 1 or len(actions.spaces) > 1
        self._mask_shape = (actions.logit_count,) if actions.logit_count and not actions.pairs else None
        self._first_logits = np.array([logits.start for logits in actions.logit_slices], np.intp)
        self._is_nested = any(leaf.path for leaf in actions.leaves())
        self._decoders = [decoder(actions, slot) for slot in range(rollout.agents)]

    def fits(self, rollout: Rollout) -> bool:
        return rollout is self.rollout and rollout.obs is self._obs

    def actions(self, t: int, envs: slice, slot: int = 0) -> Sequence[Any]:
        """What the agent in `slot` of each of `envs` takes at step t, as values of its space."""
        return self._decoders[slot](self.rollout.action[t, envs, slot])

    def show(self, place: Place, obs: Any, info: Any = None, mask: Any = None) -> bool:
        """As `observe`. Whether the mask leaves a legal action is for `check_masks` to see."""
        if self._has_roles:
            return False
        try:
            for path, shape, dtypes, start, view in self._targets:
                value = obs
                for key in path:
                    value = value[key]
                if shape or type(value) not in NUMBERS:
                    if type(value) is not ndarray:
                        value = np.asarray(value)
                    if value.dtype not in dtypes or (value.shape != shape and (value.ndim or shape != (1,))):
                        return False
                view[place] = value if start is None else value - start
        except (LookupError, TypeError, ValueError, OverflowError):
            return False
        if mask is None and isinstance(obs, dict):
            mask = obs.get(MASK)
        if mask is None and isinstance(info, dict):
            mask = info.get(MASK)
        return mask is None or self._copy_mask(place, mask)

    def check_masks(self, row: int, envs: slice) -> None:
        """Refuse a mask in `row` that leaves no legal action. One look serves all of `envs`."""
        rollout = self.rollout
        if not (rollout.masked and self._mask_shape):
            return
        is_open = np.logical_or.reduceat(self._legal[row, envs], self._first_logits, -1)
        if np.count_nonzero(is_open) < is_open.size:
            for b, a in np.argwhere(~is_open.all(-1) & rollout.valid[row, envs]).tolist():
                write_mask(rollout, row, envs.start + b, a, self._legal[row, envs.start + b, a].copy())

    def _copy_mask(self, place: Place, mask: Any) -> bool:
        if place[0] > self.rollout.steps:  # Nothing is chosen on a final observation.
            return True
        if type(mask) is not ndarray:
            try:
                mask = np.concatenate(mask) if type(mask) is tuple and not self._is_nested else np.asarray(mask)
            except (TypeError, ValueError):
                return False
        if mask.shape != self._mask_shape:
            return False
        if mask.dtype not in WHOLE and not (mask.dtype in REAL and mask[mask.argmin()] >= 0):
            return False
        self._legal[place], self.rollout.masked = mask, True
        return True

    def _target(self, leaf: SpaceLeaf) -> Target:
        rollout, shape = self.rollout, leaf.space.shape
        columns = rollout.observations.part(leaf, rollout.obs, rollout.pixels)
        start = np.reshape(leaf.start, shape).astype(np.float64)[()] if leaf.is_shifted else None
        dtypes = BYTES if columns.dtype == np.uint8 else REAL
        return Target(leaf.path, shape, dtypes, start, columns.reshape(*columns.shape[:3], *shape))


def decoder(layout: ActionLayout, slot: int = 0) -> Decoder:
    """A function from rows `[N, width]` to N values of a slot's action space."""
    leaves = {leaf.path: leaf for leaf in layout.leaves(slot)}

    def of(space: Space[Any], path: Path) -> Decoder:
        if not isinstance(space, Dict | Tuple):
            return _leaf_decoder(layout, leaves[path])
        keys = [key for key, _ in parts_of(space)]
        parts = [of(part, (*path, key)) for key, part in parts_of(space)]

        def tuples(rows: ndarray) -> Sequence[Any]:
            return list(zip(*[part(rows) for part in parts], strict=True)) if parts else [()] * len(rows)

        def dicts(rows: ndarray) -> Sequence[Any]:
            values: list[dict[Any, Any]] = [{} for _ in range(len(rows))]
            for key, part in zip(keys, parts, strict=True):
                for value, own in zip(values, part(rows), strict=True):
                    value[key] = own
            return values

        return dicts if isinstance(space, Dict) else tuples

    return of(layout.spaces[layout.role[slot]], ())


def _leaf_decoder(layout: ActionLayout, leaf: SpaceLeaf) -> Decoder:
    if isinstance(leaf.space, Discrete) and not leaf.is_shifted:
        column = leaf.columns.start
        return lambda rows: rows[:, column].astype(np.int64).tolist()
    if leaf.space.shape:
        return lambda rows: list(layout.decode(leaf, rows))
    return lambda rows: unbatch(leaf, layout.decode(leaf, rows))
