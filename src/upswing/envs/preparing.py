"""Applies a `Preparation` to an env."""

import difflib
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium.error import DependencyNotInstalled

from upswing.base.errors import ConfigError, UpswingError
from upswing.base.modules import import_users
from upswing.config.families import ATARI, BOX2D, MINATAR, MINIGRID, Family
from upswing.config.preparation import Preparation, Wrapper, read_wrapper, wrapper_text
from upswing.envs.families import frames, minigrid
from upswing.envs.keys import with_keys
from upswing.envs.naming import missing


class Usual(NamedTuple):
    """A family's preparation. One that is `optional` changes spaces on which the env could be trained as it is."""

    family: Family
    apply: Callable[[Any], Any]
    summary: str
    optional: bool


USUAL = {  # By the name of a class that the env is built on.
    "MiniGridEnv": Usual(MINIGRID, minigrid.Coded, "the view as codes, and the mission as words", False),
    "BaseEnv": Usual(MINATAR, frames.Drawn, "the board as it is, drawn larger", False),
    "AtariEnv": Usual(ATARI, frames.prepare_atari, "every 4th frame, grey, at 84x84, in stacks of 4", True),
    "CarRacing": Usual(BOX2D, frames.prepare_car_racing, "every 2nd frame, grey, in stacks of 2", True),
}
DONE = "upswing_preparation"


def usual_for(env: Any) -> Usual | None:
    for kind in type(env.unwrapped).__mro__ if isinstance(env, gymnasium.Env) else ():
        if (usual := USUAL.get(kind.__name__)) and kind.__module__.startswith(usual.family.module):
            return None if usual.family is MINIGRID and not minigrid.has_text(env) else usual
    return None


def prepared(env: Any, preparation: Preparation) -> Any:
    """`env` under the wrappers that `preparation` calls for, or itself if it came from here."""
    if getattr(env, DONE, None) == preparation:
        return env
    raw = env
    if (usual := usual_for(env)) and (preparation.usual or not usual.optional):
        try:
            env = usual.apply(env)
        except DependencyNotInstalled:
            raise missing(usual.family, f"Preparing {usual.family.name}") from None
    if preparation.keep_keys or preparation.drop_keys:
        env = with_keys(env, preparation.keep_keys, preparation.drop_keys)
    for wrapper in preparation.wrappers:
        env = _wrapped(env, wrapper)
    if env is not raw:
        setattr(env, DONE, preparation)
    return env


def account(env: Any, preparation: Preparation) -> list[str]:
    """What to tell the user about how the raw `env` is prepared."""
    usual, said = usual_for(env), []
    if usual and (preparation.usual or not usual.optional):
        said.append(f"Prepared as usual for {usual.family.name}: {usual.summary}.")
    elif usual and env.observation_space == env.unwrapped.observation_space and not preparation.wrappers:
        said.append(f"These are raw frames. With --prepare, or prepare=True, it is {usual.summary}, as is usual.")
    elif preparation.usual and not usual:
        said.append("This env needs no preparation, so `prepare` changes nothing.")
    changes = {"Keys kept": preparation.keep_keys, "Keys dropped": preparation.drop_keys}
    changes["Wrappers"] = tuple(map(wrapper_text, preparation.wrappers))
    return said + [f"{what}: {', '.join(names)}." for what, names in changes.items() if names]


def _wrapped(env: Any, wrapper: Wrapper) -> Any:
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
