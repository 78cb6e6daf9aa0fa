"""One recorded episode as checked arrays. Its T steps count from 0, as the arrays' own indexes do."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, MultiDiscrete

from upswing.agents.sources.checks import LARGEST
from upswing.base.errors import DataError, EnvError
from upswing.envs.families.minigrid import missions_as_words
from upswing.nn.spaces.actions import ActionLayout, is_of_pairs
from upswing.nn.spaces.interface import Interface
from upswing.nn.spaces.leaves import Path, SpaceLeaf, leaves_of, name_of
from upswing.nn.spaces.observations import MASK, without_mask

KEYS = "observations", "actions", "rewards", "terminations", "truncations"
REWARDS, LEGAL = ("rewards",), ("legal",)
ROUNDING = 1e-6  # The share of its range by which an action may pass a bound, as between float32 and float64.


class CheckedEpisode(NamedTuple):
    """`arrays` go by their path, such as `("observations", "arm")`. Observations have T + 1 rows, and the rest T."""

    arrays: dict[Path, np.ndarray]
    terminated: bool


def part_of(episode: Any, key: str) -> Any:
    """A dict's entry, or an attribute as Minari's episodes have them. None if it is absent."""
    return episode.get(key) if isinstance(episode, Mapping) else getattr(episode, key, None)


class EpisodeChecker:
    def __init__(self, interface: Interface, *, pairs: bool = False) -> None:
        self._space = interface.observation_spaces[0]
        self._actions = ActionLayout(interface.action_spaces, pairs=pairs)
        self._shown = list(leaves_of(without_mask(self._space), "obs"))
        if any(leaf.is_sequence for leaf in self._shown):
            raise DataError("Recorded episodes cannot hold a Sequence. Pad its rows with zeros, as a Box.")

    def __call__(self, episode: Any) -> CheckedEpisode:
        """Raises a `DataError` whose message goes on from "Episode 3"."""
        if missing := [key for key in KEYS if part_of(episode, key) is None]:
            raise DataError(f"has no {missing[0]!r}. An episode is a dict of {', '.join(KEYS)}.")
        rewards = _rows("rewards", part_of(episode, "rewards"), ())
        steps = len(rewards)
        if not steps:
            raise DataError("has no steps. Leave it out.")
        _refuse("rewards", rewards, ~(np.abs(rewards, dtype=np.float64) <= LARGEST), "Mend or drop that episode.")
        terminated, _ = (_ends(key, part_of(episode, key), steps) for key in KEYS[3:])

        arrays: dict[Path, np.ndarray] = {REWARDS: _narrowed(rewards, np.dtype(np.float32))}
        for key, leaves in (("observations", self._shown), ("actions", self._actions.leaves())):
            for leaf in leaves:
                name = name_of(key, leaf.path)
                values = _pick(part_of(episode, key), leaf.path, name)
                if leaf.path == ("mission",) and isinstance(leaf.space, MultiDiscrete):
                    values = missions_as_words(values, leaf.size)
                rows = _rows(name, values, leaf.space.shape)
                _require_length(name, len(rows), steps, more=key == "observations")
                arrays[key, *leaf.path] = _in_space(name, rows, leaf, bounded=key == "actions", spare_last=terminated)
        if (masks := self._masks(episode)) is not None:
            arrays[LEGAL] = self._legal(masks, steps)
            self._refuse_illegal(arrays, steps)
        return CheckedEpisode(arrays, terminated)

    def has_pairs(self, episode: Any) -> bool:
        masks = self._masks(episode)
        return bool(_length(masks)) and is_of_pairs(_at(masks, 0), self._actions.spaces[0])

    def _masks(self, episode: Any) -> Any:
        if isinstance(self._space, Dict) and MASK in self._space.spaces:
            return _pick(part_of(episode, "observations"), (MASK,), name_of("observations", (MASK,)))
        with suppress(DataError):
            return _pick(part_of(episode, "infos"), (MASK,), MASK)
        return None

    def _legal(self, masks: Any, steps: int) -> np.ndarray:
        """`[T, logits]`. The mask of the last observation is never acted on."""
        legal = np.ones((steps, self._actions.logit_count), np.bool_)
        if (count := _length(masks)) not in (steps, steps + 1):
            _require_length("action masks", count, steps, more=True)
        if isinstance(masks, np.ndarray) and masks.shape[1:] == legal.shape[1:] and (masks >= 0).all():
            return masks[:steps] != 0
        for step, row in enumerate(legal):
            try:
                self._actions.write_mask(_at(masks, step), row)
            except EnvError as error:
                raise DataError(f"has a bad action mask at step {step:,}. {error}") from None
        return legal

    def _refuse_illegal(self, arrays: Mapping[Path, np.ndarray], steps: int) -> None:
        leaves = [leaf for leaf in self._actions.leaves() if leaf.choices is not None]
        choices = [arrays["actions", *leaf.path].reshape(steps, -1) - leaf.start for leaf in leaves]
        illegal = self._actions.rules_out(arrays[LEGAL], np.concatenate([np.zeros((steps, 0)), *choices], 1))
        advice = "The step's action mask rules that out. Masks line up with observations, not with what follows."
        for leaf in leaves:
            actions = arrays["actions", *leaf.path]
            _refuse(name_of("actions", leaf.path), actions, illegal[:, leaf.columns].reshape(actions.shape), advice)


def _pick(value: Any, path: Path, name: str) -> Any:
    """A leaf's rows, from a nest of arrays as Minari has it, or from a list with a nest for each step."""
    if not path:
        return value
    try:
        if isinstance(value, np.ndarray) and value.ndim > 1 and isinstance(path[0], int):
            return _pick(value[:, path[0]], path[1:], name)
        if isinstance(value, list | np.ndarray) and isinstance(value[0], Mapping | tuple):
            return _pick([step[path[0]] for step in value], path[1:], name)
        return _pick(value[path[0]], path[1:], name)
    except (KeyError, IndexError, TypeError):
        raise DataError(f"has no {name}, which the space has. Nest the data as the space is.") from None


def _rows(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`[n, *shape]`. Axes of length 1 may be there or not."""
    try:
        rows = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        rows = np.array(None)
    if rows.dtype == object and rows.ndim and isinstance(value, np.ndarray):
        return _rows(name, rows.tolist(), shape)
    if rows.ndim == 0 or rows.dtype.kind not in "biuf" or (len(rows) and not _fit(rows[0], shape)):
        return _name_misfit(name, value, shape)
    return rows.reshape(len(rows), *shape)


def _fit(entry: Any, shape: tuple[int, ...]) -> bool:
    try:
        array = np.asarray(entry)
    except (ValueError, TypeError, RuntimeError):
        return False
    return array.dtype.kind in "biuf" and array.squeeze().shape == tuple(size for size in shape if size != 1)


def _name_misfit(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    wanted = f"numbers of shape {list(shape)}" if shape else "one number"
    if isinstance(value, list | tuple | np.ndarray) and _length(value):
        for step, entry in enumerate(value):
            if not _fit(entry, shape):
                found = f"of shape {list(entry.shape)}" if getattr(entry, "ndim", 0) else f"= {entry!r:.60}"
                raise DataError(f"has {name} {found} at step {step:,}, but each step needs {wanted}.")
    raise DataError(f"has {name} = {value!r:.60}, but needs an array with {wanted} for each step.")


def _require_length(name: str, count: int, steps: int, *, more: bool = False) -> None:
    wanted = steps + 1 if more else steps
    if count != wanted:
        step = min(count, wanted)
        raise DataError(
            f"has {count:,} {name} for {steps:,} rewards, so step {step:,} is "
            f"{'missing' if count == step else 'one too many'}. An episode of T steps has T + 1 observations, the "
            "last being where it ended, and T of all else."
        )


def _ends(key: str, value: Any, steps: int) -> bool:
    flags = _rows(key, value, ())
    _require_length(key, len(flags), steps)
    if flags.dtype != np.bool_:
        _refuse(key, flags, (flags != 0) & (flags != 1), "It must be True or False.")
    _refuse(key, flags, flags[:-1], "Only an episode's last step can end it. Split the episode there.")
    return bool(flags[-1])


def _in_space(name: str, rows: np.ndarray, leaf: SpaceLeaf, *, bounded: bool, spare_last: bool) -> np.ndarray:
    """`rows` in a small dtype. As in an env, observations may pass a Box's bounds, and a terminal one is never used."""
    space = leaf.space
    if rows.dtype.kind == "f":
        _refuse(name, rows, ~(np.abs(rows) <= np.finfo(np.float32).max), "Mend or drop that episode.")
    if leaf.choices is not None:
        low = np.reshape(leaf.start, space.shape) if np.ndim(leaf.start) else leaf.start
        high = low + leaf.choices.reshape(space.shape) - 1
        outside = (rows < low) | (rows > high)
        if rows.dtype.kind == "f":
            outside |= rows % 1 != 0
        dtype = np.promote_types(np.min_scalar_type(np.min(low)), np.min_scalar_type(np.max(high)))
    else:
        dtype = np.dtype(np.float32) if space.dtype.kind == "f" else space.dtype
        with np.errstate(invalid="ignore"):
            outside = np.zeros(1, np.bool_) if dtype.kind == "f" or rows.dtype == dtype else rows.astype(dtype) != rows
        if bounded:
            span = space.high.astype(np.float64) - space.low
            slack = ROUNDING * np.where(span < LARGEST, span, 0)
            outside = outside | (rows < space.low - slack) | (rows > space.high + slack)
    if outside.any():
        used = outside[: len(rows) - 1] if spare_last and not bounded else outside
        clip = " Record the action that the env took, after any clipping." if bounded and leaf.choices is None else ""
        _refuse(name, rows, used, f"That is outside the space, {space}.{clip}")
    return _narrowed(rows, dtype)


def _narrowed(rows: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return rows if rows.itemsize < dtype.itemsize else rows.astype(dtype, copy=False)


def _refuse(name: str, rows: np.ndarray, bad: np.ndarray, advice: str) -> None:
    if bad.any():
        step, *index = np.argwhere(bad)[0].tolist()
        entry = f", entry {index}" if index else ""
        raise DataError(f"has {name} = {rows[step, *index]} at step {step:,}{entry}. {advice}")


def _length(nest: Any) -> int:
    if isinstance(nest, Mapping | tuple) and nest:
        return _length(next(iter(nest.values())) if isinstance(nest, Mapping) else nest[0])
    return len(nest) if isinstance(nest, list) or getattr(nest, "shape", None) else 0


def _at(nest: Any, step: int) -> Any:
    if isinstance(nest, Mapping):
        return {key: _at(part, step) for key, part in nest.items()}
    return tuple(_at(part, step) for part in nest) if isinstance(nest, tuple) else nest[step]
