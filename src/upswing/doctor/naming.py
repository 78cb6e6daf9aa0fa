"""What the user calls a parameter: its path from one of the script's own variables."""

import inspect
import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from torch import Tensor, nn

from upswing.base.sites import frames, is_library

LARGEST_CONTAINER = 64


def paths(parameter: Tensor, layer: nn.Module | None = None) -> list[tuple[str, Tensor]]:
    """The path of each parameter in the largest model that holds this one."""
    holders = [(name, held) for name, held in _named_things(layer) if _holds(held, parameter)]
    if not holders:
        return []
    name, holder = max(holders, key=lambda pair: _size(pair[1]))
    if isinstance(holder, Tensor):
        return [(name, holder)]
    return [(f"{name}.{path}", each) for path, each in holder.named_parameters()]


def _named_things(layer: nn.Module | None) -> Iterator[tuple[str, Any]]:
    """Globals, then locals from the outside in, and last whatever is running, under its class's name."""
    stack = [*frames()][::-1]
    own = [frame for frame in stack if not is_library(frame.f_code.co_filename)]
    for scope in (*(frame.f_globals for frame in own[::-1]), *map(_locals, own)):
        for name, value in list(scope.items()):
            name = type(value).__name__ if name == "self" else name
            yield name, value
            yield from _members(name, value)
    running = (frame.f_locals["self"] for frame in stack if frame.f_code is nn.Module._call_impl.__code__)
    for module in (*running, layer):
        yield type(module).__name__, module


def _locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, asking leaves a copy in the frame, which would keep the script's tensors alive."""
    scope = frame.f_locals
    found = dict(scope)
    # With one more reference, the script has kept its own `locals()`.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(scope) is dict and sys.getrefcount(scope) == 3:
        scope.clear()
    return found


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Models are also kept in lists, in dicts and in agents that are no modules themselves."""
    kind = type(value)
    if kind in (list, tuple, dict) and not name.startswith("__"):
        items = value.items() if kind is dict else enumerate(value)
        modules = ((key, item) for key, item in islice(items, LARGEST_CONTAINER) if issubclass(type(item), nn.Module))
        yield from ((f"{name}[{key!r}]", item) for key, item in modules)
    elif kind.__dictoffset__ and not issubclass(kind, nn.Module | Tensor | type | type(nn)):
        yield from ((f"{name}.{key}", item) for key, item in islice(vars(value).items(), LARGEST_CONTAINER))


def _holds(thing: Any, parameter: Tensor) -> bool:
    is_model = issubclass(type(thing), nn.Module) and hasattr(thing, "_parameters")
    return thing is parameter or (is_model and any(each is parameter for each in thing.parameters()))


def _size(thing: Any) -> int:
    return 0 if isinstance(thing, Tensor) else sum(1 for _ in thing.modules())
