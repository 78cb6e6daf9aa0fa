"""Sets attributes of envs that are being played, as a curriculum does."""

import copy
import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from upswing.base.errors import ConfigError

INNER = "env", "aec_env"  # What Gymnasium's and PettingZoo's wrappers call the env beneath them.


def set_attributes(envs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    """Each env gets copies of its own, on the outermost layer that has the name. If one has not, none is changed."""
    owners = [(_owner(env, name), name) for env in envs for name in attributes]
    for owner, name in owners:
        setattr(owner, name, copy.deepcopy(attributes[name]))


def unknown_attribute(name: str, known: Sequence[str] = ()) -> ConfigError:
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "Give it a first value in the env's __init__."
    return ConfigError(f"The env has no attribute {name!r}, so setting it would change nothing. {advice}")


def _owner(env: Any, name: str) -> Any:
    """A wrapper that only passes look-ups on does not count, since the env would not see what is set on it."""
    layers = list(_layers(env))
    for layer in layers:
        found = getattr(type(layer), name, None)
        if isinstance(found, property) and found.fset is None:
            continue
        if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name):
            return layer
    if any(hasattr(type(layer), name) for layer in layers):
        raise ConfigError(f"The env's {name!r} is a property that cannot be set. Set the attribute that it reads.")
    raise unknown_attribute(name, [each for layer in layers for each in dir(layer) if not each.startswith("__")])


def _layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        env = next((own[name] for name in INNER if hasattr(own.get(name), "step")), None)
