"""Applies a `Preparation` to an env."""

import difflib
import functools
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from upswing.base.errors import ConfigError, UpswingError
from upswing.base.modules import import_users
from upswing.base.progress import notice
from upswing.envs.families import frames, minigrid
from upswing.envs.families.catalog import ATARI, BOX2D, MINATAR, MINIGRID, Family
from upswing.envs.keys import with_keys
from upswing.envs.naming import missing
from upswing.envs.normalisers import take_over
from upswing.envs.preparation import Preparation, Wrapper, read_wrapper, wrapper_text
from upswing.nn.spaces.observations import image_axes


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


def prepared(env: Any, preparation: Preparation, *, announce: bool = False) -> Any:
    """`env` under the wrappers that `preparation` calls for, or itself if it came from here.

    With `announce`, the user is told what is done.
    """
    if getattr(env, DONE, None) == preparation:
        return env
    raw, single = env, _one_of(env) if preparation.version > 1 else env
    usual = usual_for(single)
    is_applied = usual is not None and _is_wanted(usual, env, single, preparation)
    if usual and is_applied:
        env = _in_each(env, functools.partial(_applied, usual, preparation))
    if preparation.keep_keys or preparation.drop_keys:
        env = with_keys(env, preparation.keep_keys, preparation.drop_keys)
    env = functools.reduce(_wrapped, preparation.wrappers, env)
    normalised = take_over(env) if preparation.version > 1 else set()
    if env is not raw:
        setattr(env, DONE, preparation)
    for line in _account(preparation, usual, is_applied, normalised) if announce else ():
        notice(line)
    return env


def _one_of(env: Any) -> Any:
    """To look at: one of a vector env's own envs, if those can be prepared. Otherwise `env`."""
    if type(env) is SyncVectorEnv:
        return env.envs[0]
    if type(env) is AsyncVectorEnv and image_axes(env.single_observation_space):
        with closing(env.env_fns[0]()) as sample:
            return sample
    return env


def _in_each(env: Any, wrap: Callable[[Any], Any]) -> Any:
    """`wrap(env)`, or for a vector env another of its kind, whose envs are wrapped."""
    if isinstance(env, SyncVectorEnv):
        return SyncVectorEnv([functools.partial(wrap, each) for each in env.envs], autoreset_mode=env.autoreset_mode)
    if isinstance(env, AsyncVectorEnv):
        makers: Any = [lambda make=make: wrap(make()) for make in env.env_fns]
        return AsyncVectorEnv(makers, context=env.context, autoreset_mode=env.autoreset_mode)
    return wrap(env)


def _is_wanted(usual: Usual, env: Any, single: Any, preparation: Preparation) -> bool:
    if not usual.optional:
        return True
    if preparation.version == 1 or preparation.usual is False:
        return bool(preparation.usual)
    if not frames.has_raw_frames(single):
        return False
    if preparation.usual or not preparation.wrappers:
        return True
    # Only a wrapper that has been made shows what it does. Making one leaves the env beneath it as it was.
    wrapped = functools.reduce(_wrapped, preparation.wrappers, env)
    if env is not single:
        return bool(wrapped.observation_space == env.observation_space)
    return frames.has_raw_frames(wrapped)


def _applied(usual: Usual, preparation: Preparation, env: Any) -> Any:
    apply = frames.prepare_atari_on_top if usual.family is ATARI and preparation.version == 1 else usual.apply
    try:
        return apply(env)
    except DependencyNotInstalled:
        raise missing(usual.family, f"Preparing {usual.family.name}") from None


def _account(preparation: Preparation, usual: Usual | None, is_applied: bool, normalised: set[str]) -> list[str]:
    said = []
    if usual and is_applied:
        said.append(f"Prepared as usual for {usual.family.name}: {usual.summary}.")
    elif usual and preparation.usual is not False:
        said.append(f"Not prepared as usual for {usual.family.name}, since you have chosen the observations yourself.")
    elif preparation.usual:
        said.append("This env needs no preparation, so `prepare` changes nothing.")
    changes = {"Keys kept": preparation.keep_keys, "Keys dropped": preparation.drop_keys}
    changes["Wrappers"] = tuple(map(wrapper_text, preparation.wrappers))
    said += [f"{what}: {', '.join(names)}." for what, names in changes.items() if names]
    if normalised:
        said.append(
            f"The policy normalises {' and '.join(sorted(normalised))} in place of the env's wrappers, and keeps the "
            "statistics. For your own loop, take the env from agent.make_env."
        )
    return said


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
