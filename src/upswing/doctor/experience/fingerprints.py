"""An observation is known by its bits as float32, which survive any buffer, list or shuffle."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[Any]


def numbers(value: Any, dtype: Any = np.float64) -> Numbers:
    """A copy, as an array."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.element_size() == 2 else value).numpy()
    return np.array(value, dtype)


def row_keys(value: Any, rows: int) -> list[int]:
    data = numbers(value, np.float32).tobytes()
    width = len(data) // rows
    return [hash(data[start : start + width]) for start in range(0, len(data), width)] if width else [0] * rows


def observation_keys(observations: Any, rows: int, space: Any) -> list[tuple[int, ...]]:
    """For each row, the keys of the forms in which a network may be shown it."""
    if isinstance(observations, Mapping):
        leaves = [leaf for name, leaf in observations.items() if name != "action_mask" and _is_numeric(leaf)]
        if not leaves:
            return [()] * rows
        whole = np.hstack([numbers(leaf).reshape(rows, -1) for leaf in leaves])
        return list(zip(*(row_keys(form, rows) for form in (whole, *leaves)), strict=True))
    if not _is_numeric(observations):
        return [()] * rows
    keys = row_keys(observations, rows)
    if type(space).__name__ == "Discrete":
        states = numbers(observations, np.int64).reshape(rows).tolist()
        return [(key, _one_hot_key(state, int(space.n))) for key, state in zip(keys, states, strict=True)]
    return [(key,) for key in keys]


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(np.isscalar(part) and not isinstance(part, str) for part in value)
    return isinstance(value, Tensor) or np.asarray(value).dtype.kind in "biuf"


@functools.lru_cache(maxsize=4096)
def _one_hot_key(state: int, states: int) -> int:
    return row_keys(np.arange(min(states, 2**16)) == state, 1)[0]
