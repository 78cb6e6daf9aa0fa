"""What is done to an env between making it and playing it."""

import functools
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import gymnasium
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from upswing.base.progress import notice
from upswing.envs.families import frames, minigrid
from upswing.envs.families.catalog import ATARI, BOX2D, MINATAR, MINIGRID, Family
from upswing.envs.normalisers import switch_off_normalisers
from upswing.envs.wrappers import Wrapper as Wrapper
from upswing.envs.wrappers import (
    apply_wrapper,
    with_keys,
    wrapper_text,
)
from upswing.nn.spaces.observations import image_axes

CompileEnv = Literal["auto"] | bool
VectorName = Literal["auto", "sync", "pool", "async"]


@dataclass(frozen=True)
class Preparation:
    """In this order: the family's `usual` preparation, the choice of keys, then the wrappers from the inside out.

    With `usual` None, raw frames are prepared unless the wrappers change them. `version` is 1 in saved runs whose envs
    kept their own normalisers, and whose Atari games, if given as code, skipped frames themselves.
    """

    usual: bool | None = None
    keep_keys: tuple[str, ...] = ()
    drop_keys: tuple[str, ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    version: int = 2


class FamilyPreparation(NamedTuple):
    """One that is `optional` changes spaces on which the env could be trained as it is."""

    family: Family
    apply: Callable[[Any], Any]
    summary: str
    optional: bool


BY_ENV_CLASS = {  # By the name of a class that the env is built on.
    "MiniGridEnv": FamilyPreparation(
        MINIGRID, minigrid.CodedObservation, "the view as codes, and the mission as words", False
    ),
    "BaseEnv": FamilyPreparation(MINATAR, frames.EnlargedRender, "the board as it is, drawn larger", False),
    "AtariEnv": FamilyPreparation(ATARI, frames.prepare_atari, "every 4th frame, grey, at 84x84, in stacks of 4", True),
    "CarRacing": FamilyPreparation(BOX2D, frames.prepare_car_racing, "every 2nd frame, grey, in stacks of 2", True),
}


APPLIED = "upswing_preparation"


def _usual_for(env: Any) -> FamilyPreparation | None:
    if not isinstance(env, gymnasium.Env):
        return None
    for kind in type(env.unwrapped).__mro__:
        usual = BY_ENV_CLASS.get(kind.__name__)
        if usual and kind.__module__.startswith(usual.family.module):
            return None if usual.family is MINIGRID and not minigrid.has_text(env) else usual
    return None


def prepared(env: Any, preparation: Preparation, *, announce: bool = False) -> Any:
    """`env` under the wrappers that `preparation` calls for, or itself if it came from here.

    With `announce`, the user is told what is done.
    """
    if getattr(env, APPLIED, None) == preparation:
        return env
    raw = env
    single = _one_of(env) if preparation.version > 1 else env
    usual = _usual_for(single)
    is_applied = usual is not None and _is_wanted(usual, env, single, preparation)
    if usual and is_applied:
        env = _in_each(env, functools.partial(_apply_usual, usual, preparation))
    if preparation.keep_keys or preparation.drop_keys:
        env = with_keys(env, preparation.keep_keys, preparation.drop_keys)
    env = functools.reduce(apply_wrapper, preparation.wrappers, env)
    normalised = switch_off_normalisers(env) if preparation.version > 1 else set()
    if env is not raw:
        setattr(env, APPLIED, preparation)
    if announce:
        for line in _description(preparation, usual, is_applied, normalised):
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


def _is_wanted(usual: FamilyPreparation, env: Any, single: Any, preparation: Preparation) -> bool:
    if not usual.optional:
        return True
    if preparation.version == 1 or preparation.usual is False:
        return bool(preparation.usual)
    if not frames.has_raw_frames(single):
        return False
    if preparation.usual or not preparation.wrappers:
        return True
    # Only a wrapper that has been made shows what it does. Making one leaves the env beneath it as it was.
    wrapped = functools.reduce(apply_wrapper, preparation.wrappers, env)
    if env is not single:
        return bool(wrapped.observation_space == env.observation_space)
    return frames.has_raw_frames(wrapped)


def _apply_usual(usual: FamilyPreparation, preparation: Preparation, env: Any) -> Any:
    apply = frames.prepare_atari_on_top if usual.family is ATARI and preparation.version == 1 else usual.apply
    try:
        return apply(env)
    except DependencyNotInstalled:
        raise usual.family.not_installed(f"Preparing {usual.family.name}") from None


def _description(
    preparation: Preparation, usual: FamilyPreparation | None, is_applied: bool, normalised: set[str]
) -> list[str]:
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
