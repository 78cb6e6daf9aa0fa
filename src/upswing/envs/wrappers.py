"""The wrappers that a user asks for: by name or as code, and for choosing the keys of a Dict observation."""

import ast
import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import gymnasium
from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv, VectorWrapper

from upswing.base.errors import ConfigError, RunError, UpswingError
from upswing.base.imports import import_users
from upswing.nn.spaces.observations import MASK

Wrapper = str | Callable[[Any], Any]
GYMNASIUM = "gymnasium.wrappers"
STOCK = re.compile(r"(gymnasium|minigrid|popgym)\.wrappers(\.\w+)?")


class WrapperCall(NamedTuple):
    """A wrapper as text names it: `Name`, `Name(4, key="value")` or `module:Name(...)`."""

    module: str
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]

    @property
    def is_stock(self) -> bool:
        """Whether a file may ask for it: it is in a known package, and writes nothing."""
        return bool(STOCK.fullmatch(self.module)) and self.name != "RecordVideo"


def read_wrapper(text: str) -> WrapperCall:
    try:
        head, bracket, rest = text.strip().partition("(")
        module, _, name = head.rpartition(":" if ":" in head else ".")
        call: Any = ast.parse(name + (bracket + rest or "()"), mode="eval").body
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return WrapperCall(module or GYMNASIUM, call.func.id, [*map(ast.literal_eval, call.args)], keywords)
    except (SyntaxError, ValueError, AttributeError, TypeError):
        raise ConfigError(
            f"Cannot read the wrapper {text!r}. Write Name or module:Name, with any arguments as plain Python "
            'values, as in "FrameStackObservation(stack_size=4)".'
        ) from None


@dataclass(frozen=True)
class Withheld:
    """Stands for a wrapper that only a file has named, since a file alone never makes Upswing run code."""

    text: str

    def __call__(self, env: Any) -> NoReturn:
        raise RunError(
            f"The env needs the wrapper {self.text}, and a file alone never makes Upswing import or run it. If you "
            "trust it, give all the wrappers again: --wrappers, or wrappers=."
        )


def wrapper_text(wrapper: Wrapper) -> str:
    """How a wrapper stands in a run's config. Of code, only the name is kept."""
    if isinstance(wrapper, str):
        return wrapper
    if isinstance(wrapper, Withheld):
        return wrapper.text
    named: Any = wrapper if hasattr(wrapper, "__qualname__") else type(wrapper)
    return f"{named.__module__}:{named.__qualname__}"


def wrapper_from_file(text: str) -> Wrapper:
    try:
        return text if read_wrapper(text).is_stock else Withheld(text)
    except ConfigError:
        return Withheld(text)


def apply_wrapper(env: Any, wrapper: Wrapper) -> Any:
    try:
        result = _from_text(wrapper)(env) if isinstance(wrapper, str) else wrapper(env)
    except UpswingError:
        raise
    except Exception as error:
        raise ConfigError(f"The wrapper {wrapper_text(wrapper)} raised {type(error).__name__}: {error}") from error
    if not hasattr(result, "step"):
        raise ConfigError(f"The wrapper {wrapper_text(wrapper)} must return an env, not {result!r:.80}.")
    return result


def _from_text(text: str) -> Callable[[Any], Any]:
    call = read_wrapper(text)
    module = import_users(call.module, f"the wrapper {text!r}")
    found: Any = getattr(module, call.name, None)
    if not callable(found) or (call.is_stock and not (isinstance(found, type) and issubclass(found, gymnasium.Env))):
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(call.name, dir(module), 1))
        raise ConfigError(f"{call.module} has no wrapper {call.name}.{hint}")
    return lambda env: found(env, *call.arguments, **call.keywords)


def with_keys(env: Any, keep: Sequence[str], drop: Sequence[str]) -> Any:
    """`env` with only the keys in `keep`, if there are any, and none of `drop`. `outer/inner` is a nested key."""
    if isinstance(env, gymnasium.Env):
        return _SelectKeys(env, _selected_spaces([env.observation_space], keep, drop)[0])
    # Adapters read only what a space lists, so the observations of the other kinds can stay as they are.
    if isinstance(env, VectorEnv):
        wrapped = VectorWrapper(env)
        (wrapped.single_observation_space,) = _selected_spaces([env.single_observation_space], keep, drop)
        return wrapped
    return _SelectAgentsKeys(env, keep, drop)


class _SelectKeys(gymnasium.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], space: Space[Any]) -> None:
        super().__init__(env)
        self.observation_space = space

    def observation(self, observation: Any) -> Any:
        return _part(self.observation_space, observation)


class _SelectAgentsKeys:
    """A PettingZoo env, parallel or turn-based. A key need only be in one of its agents' observations."""

    def __init__(self, env: Any, keep: Sequence[str], drop: Sequence[str]) -> None:
        self.env, self._keys = env, (keep, drop)
        if agents := getattr(env, "possible_agents", None):
            _selected_spaces([env.observation_space(agent) for agent in agents], keep, drop)

    def observation_space(self, agent: Any) -> Space[Any]:
        return _narrowed(self.env.observation_space(agent), *self._keys)

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("env"), name)


def _selected_spaces(spaces: Sequence[Space[Any]], keep: Sequence[str], drop: Sequence[str]) -> list[Space[Any]]:
    known = sorted({path for space in spaces for path in _paths(space)})
    if not known:
        raise ConfigError(f"Keys can be kept or dropped only in a Dict observation, and this one is {spaces[0]}.")
    for key in (*keep, *drop):
        if key not in known:
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(key, known, 1))
            raise ConfigError(f"The observation has no key {key!r}, only {', '.join(known)}.{hint}")
    chosen = [_narrowed(space, keep, drop) for space in spaces]
    if any(isinstance(space, Dict) and not space.spaces for space in chosen):
        raise ConfigError(f"No key of the observation is left. Keep at least one of {', '.join(known)}.")
    return chosen


def _narrowed(space: Space[Any], keep: Sequence[str], drop: Sequence[str], above: str = "") -> Space[Any]:
    if not isinstance(space, Dict):
        return space
    parts = {}
    for key, part in space.items():
        path = f"{above}{key}"
        whole = not keep or path in keep or path == MASK
        if path not in drop and (whole or any(kept.startswith(f"{path}/") for kept in keep)):
            parts[key] = _narrowed(part, () if whole else keep, drop, f"{path}/")
    return Dict(parts)


def _paths(space: Space[Any], above: str = "") -> list[str]:
    if not isinstance(space, Dict):
        return []
    return [path for key, part in space.items() for path in (f"{above}{key}", *_paths(part, f"{above}{key}/"))]


def _part(space: Space[Any], value: Any) -> Any:
    return {key: _part(part, value[key]) for key, part in space.items()} if isinstance(space, Dict) else value
