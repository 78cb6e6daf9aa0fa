"""Observations, masks and flags with a leading batch axis, as Gymnasium's vector envs give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upswing.base.errors import ConfigError, EnvError
from upswing.envs.protocol import find_mask, write_mask
from upswing.envs.rollout import Rollout
from upswing.nn.spaces.leaves import SpaceLeaf, name_of
from upswing.nn.spaces.observations import MASK

BLOCK = 64  # The rows that the native engine takes at once.


def batch_size(obs: Any, leaf: SpaceLeaf) -> int:
    """The length of the axis that `obs` has in front of the shape of its `leaf`."""
    try:
        shape = (len(leaf.pick(obs)), *leaf.space.shape) if leaf.is_sequence else np.shape(leaf.pick(obs))
    except (KeyError, IndexError, TypeError, ValueError):
        shape = ()
    if len(shape) != len(leaf.space.shape) + 1 or not shape[0]:
        wanted = ", ".join(map(str, ["B", *leaf.space.shape]))
        raise EnvError(
            f"{name_of('obs', leaf.path)} must be an array of shape [{wanted}] with at least one row, and the batch is "
            f"{obs!r:.200}. Stack each part of the observations, or use act for a single one."
        )
    return shape[0]


def padded_size(size: int) -> int:
    """Each size is compiled by itself, so there are few: powers of two up to a block, and then four to a doubling."""
    power = 1 << (size - 1).bit_length()
    unit = min(power, max(BLOCK, power // 8))
    return -(-size // unit) * unit


def for_each_row(name: str, given: Any, size: int, kinds: str) -> np.ndarray:
    """`[size]`, from one value for all rows or one for each. `kinds` are the kinds of dtype that it may have."""
    values = np.asarray(given)
    if values.shape not in ((), (size,)) or values.dtype.kind not in kinds:
        what = "a flag" if kinds == "b" else "a number"
        raise ConfigError(f"{name} takes {what} for each of the batch's {size} rows, and is {given!r:.80}.")
    return values if values.ndim else np.full(size, values)


def write_masks(rollout: Rollout, slot: int, size: int, obs: Any, info: Any, mask: Any) -> None:
    """Of the first `size` envs that are `valid`. A vector env's `info` says which of them have a mask at all."""
    actions, masks, wanted = rollout.actions, find_mask(obs, info, mask), rollout.valid[0, :size, slot]
    if masks is None and len(actions.spaces) == 1:
        return
    has_mask = np.ones(size, np.bool_)
    if isinstance(info, dict) and masks is info.get(MASK):
        has_mask = for_each_row(f"info['_{MASK}']", info.get(f"_{MASK}", True), size, "b")
    legal = rollout.legal[0, :size, slot]
    is_flat = isinstance(masks, np.ndarray) and masks.shape == legal.shape and masks.dtype.kind in "biu"
    if is_flat and legal.size and len(actions.spaces) == 1:
        rollout.note_mask()
        np.copyto(legal, masks, "unsafe", (wanted & has_mask)[:, None])
        if np.logical_or.reduceat(legal, [each.start for each in actions.logit_slices], 1).all():
            return
    for b in np.flatnonzero(wanted).tolist():  # Any other form, and the message for a row with no legal action.
        write_mask(rollout, 0, b, slot, _row(masks, b, size) if has_mask[b] else None)


def _row(masks: Any, b: int, size: int) -> Any:
    if masks is None:
        return None
    if isinstance(masks, Mapping):
        return {key: _row(part, b, size) for key, part in masks.items() if not _is_flags(key, masks)}
    if isinstance(masks, tuple):
        return tuple(_row(part, b, size) for part in masks)
    if np.isscalar(masks) or len(masks) != size or np.isscalar(masks[b]):
        raise EnvError(f"A batch's mask needs a row for each of its {size} observations, and is {masks!r:.80}.")
    return masks[b]


def _is_flags(key: Any, masks: Mapping[Any, Any]) -> bool:
    """Beside each entry of its info, a vector env puts one that says which envs gave it."""
    return isinstance(key, str) and key.startswith("_") and key[1:] in masks
