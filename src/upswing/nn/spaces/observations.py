"""Observations as flat rows of discrete choices and then real numbers, with a second row for the pixels of images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from upswing.base.errors import ConfigError, EnvError
from upswing.nn.network import Entities, ImageForm
from upswing.nn.spaces.actions import ActionLayout
from upswing.nn.spaces.entities import EntityLayout, write_sequence
from upswing.nn.spaces.leaves import SpaceLeaf, assign_columns, choices_of, distinct, leaves_of, name_of

MASK = "action_mask"
MAX_CHANNELS, MIN_SIDE = 16, 5


def image_axes(space: Space[Any], form: ImageForm = "fitted") -> str | None:
    """`HWC`, `CHW` or `HW` for a Box that is an image, with `K` in front for a stack of K frames, else None."""
    if not isinstance(space, Box):
        return None
    shape, is_fitted = space.shape, form == "fitted"
    if len(shape) == 2:
        is_grey = is_fitted and min(shape) > 2 * MAX_CHANNELS and not space.low.any() and space.high.max() in (1, 255)
        return "HW" if is_grey or (space.dtype == np.uint8 and min(shape) > MAX_CHANNELS) else None
    if len(shape) != 3 and not (is_fitted and len(shape) == 4 and shape[0] <= MAX_CHANNELS):
        return None
    first, middle, last = shape[-3:]
    axes, channels, side = ("CHW", first, last) if first < last else ("HWC", last, first)
    return "K" * (len(shape) - 3) + axes if channels <= MAX_CHANNELS and min(middle, side) >= MIN_SIDE else None


def without_mask(space: Space[Any]) -> Space[Any]:
    """A mask in the observation steers the choice of action, and is no input unless it is the only one."""
    if isinstance(space, Dict) and MASK in space.spaces and len(space.spaces) > 1:
        return Dict({key: part for key, part in space.items() if key != MASK})
    return space


class ObservationLayout:
    """The inputs of every agent slot. Agents with different spaces get columns of their own.

    The agent's id and its previous action and reward, where they are inputs, end the discrete and the real columns.
    After them comes the `world`, which only a central critic sees. A choice of -1 means none: no previous action yet,
    or a column of another role. An image's columns are those of the pixels' row. Those of `entities` lie between the
    discrete and the real ones.
    """

    def __init__(
        self,
        spaces: Sequence[Space[Any]],
        previous_action: ActionLayout | None,
        previous_reward: bool,
        *,
        agent_ids: bool = False,
        world_size: int = 0,
        image_form: ImageForm = "fitted",
        entities: tuple[Entities, Space[Any]] | None = None,
    ) -> None:
        """`entities` come with the action space, which a pointer must fit."""
        self.spaces, self._role = distinct([without_mask(space) for space in spaces])
        self._leaves = [list(leaves_of(space, "obs")) for space in self.spaces]
        every = [leaf for leaves in self._leaves for leaf in leaves]
        self.entities = entities and EntityLayout(entities[0], every, entities[1])
        in_set = self.entities.leaves if self.entities else []
        every = [leaf for leaf in every if not any(leaf is each for each in in_set)]
        if unread := [leaf for leaf in every if leaf.is_sequence]:
            key = "/".join(map(str, unread[0].path)) or None
            raise ConfigError(
                f"{name_of('obs', unread[0].path)} is a Sequence. Read it as a set, with "
                f"Network(entities=up.Entities({key!r})), or drop it. A network reads one set."
            )
        if not (in_set or any(leaf.size for leaf in every)):
            raise EnvError(f"The observation space {spaces[0]} is empty. Use Discrete(1) if there is nothing to see.")
        self.images = [leaf for leaf in every if image_axes(leaf.space, image_form)]
        boxes = [leaf for leaf in every if leaf.choices is None and not self.is_image(leaf)]
        others = [leaf for leaf in every if leaf.choices is not None]

        past_choices = previous_action.choices if previous_action else np.zeros(0, np.int64)
        past_numbers = previous_action.width - len(past_choices) if previous_action else 0
        self.choices = np.concatenate([choices_of(others), np.full(int(agent_ids), len(spaces)), past_choices])
        self.agent_id = _after(assign_columns(others, 0), int(agent_ids))
        self.previous_choices = _after(self.agent_id, len(past_choices))
        first_real = assign_columns(in_set, self.previous_choices.stop).stop
        self.previous_numbers = _after(assign_columns(boxes, first_real), past_numbers)
        self.previous_reward = _after(self.previous_numbers, int(previous_reward))
        self.world = _after(self.previous_reward, world_size)
        self.discrete = slice(0, self.previous_choices.stop)
        self.real = slice(first_real, self.world.stop)
        self.width, self.pixel_count = self.real.stop, assign_columns(self.images, 0).stop
        self.pixels_are_bytes = all(leaf.space.dtype in (np.uint8, np.bool_) for leaf in self.images)
        self.looks_back = previous_action is not None or previous_reward

    def leaves(self, slot: int = 0) -> list[SpaceLeaf]:
        return self._leaves[self._role[slot] if len(self.spaces) > 1 else 0]

    def part(self, leaf: SpaceLeaf, rows: Any, pixels: Any) -> Any:
        """A leaf's columns, `[..., leaf.size]`, of `rows [..., width]` or of `pixels [..., pixel_count]`."""
        return (pixels if self.is_image(leaf) else rows)[..., leaf.columns]

    def is_image(self, leaf: SpaceLeaf) -> bool:
        return bool(self.images) and any(leaf is image for image in self.images)

    def write(self, obs: Any, rows: np.ndarray, pixels: np.ndarray, slot: int = 0) -> None:
        """Copy `obs` into `rows` and `pixels`. Any axes before their last are a batch, which `obs` has too."""
        batch = rows.shape[:-1]
        if len(self.spaces) > 1:  # Other roles' columns.
            rows[..., : self.agent_id.start] = -1
            rows[..., self.discrete.stop : self.previous_numbers.start] = pixels[...] = 0
        for leaf in self.leaves(slot):
            if type(obs) is int and not leaf.path and leaf.space.shape == batch == ():
                rows[leaf.columns.start] = obs - leaf.start
                continue
            try:
                if leaf.is_sequence:
                    write_sequence(leaf, leaf.pick(obs), rows[..., leaf.columns])
                    continue
                value = np.asarray(leaf.pick(obs))
                numeric = value.dtype.kind in "biuf"
            except EnvError:
                raise
            except (KeyError, IndexError, TypeError, ValueError):
                numeric = False
            if not numeric:
                raise EnvError(
                    f"{name_of('obs', leaf.path)} is missing or is not numbers: the space wants {leaf.space}, "
                    f"and the observation is {obs!r:.200}."
                )
            if value.shape != (shape := batch + leaf.space.shape) and _squeezed(value.shape) != _squeezed(shape):
                raise EnvError(
                    f"{name_of('obs', leaf.path)} has shape {list(value.shape[len(batch) :])}, but its space says "
                    f"{list(leaf.space.shape)}. Make the two agree."
                )
            value = value.reshape(*batch, leaf.size)
            if self.is_image(leaf):
                _write_pixels(leaf, value, pixels[..., leaf.columns])
            else:
                rows[..., leaf.columns] = value.astype(np.float64) - leaf.start if leaf.is_shifted else value

    def blank(self, rows: np.ndarray) -> None:
        """Clear all but the agent's id, which never changes."""
        rows[..., : self.agent_id.start] = rows[..., self.previous_choices] = -1
        rows[..., self.discrete.stop :] = 0

    def faults(self, rows: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """`[...]`: where an observation holds an inf, a NaN or a choice that its space does not have."""
        bad = self._bad_columns(rows)
        found: Any = bad.any(-1) if bad.any() else np.zeros(rows.shape[:-1], np.bool_)
        return found | ~np.isfinite(pixels).all(-1) if pixels.size and pixels.dtype.kind == "f" else found

    def describe(self, row: np.ndarray, pixels: np.ndarray) -> tuple[str, bool]:
        """An observation's first fault in the env's terms, such as `obs['arm'][2] is nan`, and whether it is finite."""
        bad = self._bad_columns(row)
        for leaf in (leaf for leaves in self._leaves for leaf in leaves):
            if len(offsets := np.flatnonzero(self.part(leaf, bad, ~np.isfinite(pixels)))):
                index = [int(i) for i in np.unravel_index(offsets[0], leaf.space.shape)]
                value = (self.part(leaf, row, pixels) + leaf.start)[offsets[0]]
                outside = f" (outside {leaf.space})" if np.isfinite(value) else ""
                return f"{name_of('obs', leaf.path)}{index or ''} is {value:g}{outside}", bool(outside)
        column = int(bad.argmax())
        if column >= self.world.start:
            return f"entry {column - self.world.start} of the central critic's input is {row[column]:g}", False
        return f"the previous {'action' if column < self.previous_reward.start else 'reward'} is {row[column]:g}", False

    def _bad_columns(self, rows: np.ndarray) -> np.ndarray:
        bad = ~np.isfinite(rows)
        if own := self.agent_id.start:
            choice, lowest = rows[..., :own], -1 if len(self.spaces) > 1 else 0
            bad[..., :own] |= (choice < lowest) | (choice >= self.choices[:own])
        return bad


def _write_pixels(leaf: SpaceLeaf, value: np.ndarray, pixels: np.ndarray) -> None:
    if pixels.dtype != np.uint8 or value.dtype in (np.uint8, np.bool_):
        pixels[...] = value
        return
    with np.errstate(invalid="ignore"):
        pixels[...] = value
    if (lost := value[pixels != value]).size:
        raise EnvError(
            f"{name_of('obs', leaf.path)} holds {lost[0]:g}, which its space, {leaf.space}, cannot. If a wrapper "
            "scales the pixels, give it a float32 space with the new bounds."
        )


def _after(columns: slice, count: int) -> slice:
    return slice(columns.stop, columns.stop + count)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
