"""A user's settings in a run's config. What JSON would change is tagged, so that it comes back as it was given."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Code(NamedTuple):
    """Stands for a function or an object, of which a run keeps only the name."""

    name: str


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple:
        return {"$tuple": encode(list(value))}
    if kind is dict:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [encode(list(pair)) for pair in value.items()]}
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$numpy": [value.dtype.name if value.dtype.kind != "U" else "str", shape, encode(value.tolist())]}
    if isinstance(value, Path):
        return {"$path": str(value)}
    return {"$code": value.name if kind is Code else getattr(value, "__qualname__", kind.__name__)}


def decode(saved: Any) -> Any:
    match saved:
        case list():
            return [decode(item) for item in saved]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items))
        case {"$dict": pairs}:
            return dict(decode(pairs))
        case {"$numpy": [dtype, shape, items]}:
            array = np.array(decode(items), dtype)
            return array[()] if shape is None else array.reshape(shape)
        case {"$path": text}:
            return Path(text)
        case {"$code": name}:
            return Code(name)
        case dict():
            return {key: decode(item) for key, item in saved.items()}
    return saved


def code_names(value: Any) -> list[str]:
    """The names of the parts of a decoded value that were code, and must be given again."""
    if isinstance(value, Code):
        return [value.name]
    if isinstance(value, Mapping):
        return code_names(list(value.items()))
    if isinstance(value, list | tuple):
        return [name for item in value for name in code_names(item)]
    return []


def holds_code(value: Any) -> bool:
    return bool(code_names(value))
