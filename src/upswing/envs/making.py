"""From whatever a user calls an env (an id, `module:name`, a callable, an env) to envs and to a batch."""

import difflib
import functools
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from upswing.base.errors import ConfigError, EnvError, UpswingError
from upswing.envs import tasks
from upswing.envs.plain import PlainEnvs
from upswing.envs.protocol import OLD_API, Envs
from upswing.envs.tasks.compiled import CompiledEnvs
from upswing.envs.tasks.gymnasium_form import TaskEnv
from upswing.envs.tasks.task import Task, TeamTask
from upswing.envs.team import TeamEnvs
from upswing.envs.vector import CopyFinal, VectorEnvs

VectorName = Literal["sync", "async"]


def is_ready(source: Any) -> bool:
    """Whether `source` is an env already, and so cannot be multiplied."""
    return not isinstance(source, str | Task | TeamTask | type) and hasattr(source, "step")


def make_env(source: Any, arguments: Mapping[str, Any] | None = None) -> Any:
    """One Gymnasium env, vector env or PettingZoo parallel env."""
    env = _make(source, arguments or {})
    return env.env() if isinstance(env, Task | TeamTask) else env


def make_envs(
    source: Any,
    arguments: Mapping[str, Any] | None,
    size: int,
    *,
    max_agents: int | None = None,
    vector: VectorName = "sync",
) -> Envs:
    """A batch of `size` envs. A ready env or a vector env brings its own size, and a task is always compiled."""
    first, owned = _make(source, arguments or {}), not is_ready(source)
    if isinstance(first, Task | TeamTask):
        return CompiledEnvs(first, size)
    if isinstance(first, VectorEnv):
        return VectorEnvs(first, owned=owned)
    if owned and (compiled := _as_compiled(first, size)):
        return compiled
    if vector == "async":
        if not owned or not isinstance(first, gymnasium.Env):
            fix = "Give a team workers instead." if owned else "Give its id or a callable, not a ready env."
            raise ConfigError(f"vector='async' makes a Gymnasium env in each of its subprocesses. {fix}")
        first.close()
        make = functools.partial(_make_in_subprocess, source, arguments or {}, os.getpid())
        return VectorEnvs(AsyncVectorEnv([make] * size, autoreset_mode=AutoresetMode.SAME_STEP), owned=True)

    envs = [first, *(_make(source, arguments or {}) for _ in range(size - 1 if owned else 0))]
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise EnvError("The callable returns the same env every time. It must make a new one, or use num_envs=1.")
    if isinstance(first, gymnasium.Env):
        return PlainEnvs(envs, owned=owned)
    return TeamEnvs(envs, max_agents, owned=owned)


def _make_in_subprocess(source: Any, arguments: Mapping[str, Any], parent: int) -> Any:
    if os.getpid() != parent:
        # Ctrl-C reaches every process of a terminal, and the trainer needs its envs to finish the update.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return CopyFinal(_make(source, arguments))


def _as_compiled(env: Any, size: int) -> CompiledEnvs | None:
    """A `Task` under nothing but `gymnasium.make`'s own wrappers can be compiled."""
    limits = []
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        limits += [env._max_episode_steps] if isinstance(env, TimeLimit) else []
        env = env.env
    return CompiledEnvs(env.task, size, min(limits, default=None)) if type(env) is TaskEnv else None


def _make(source: Any, arguments: Mapping[str, Any]) -> Any:
    if is_ready(source) or isinstance(source, Task | TeamTask):
        if arguments:
            raise ConfigError("env_kwargs cannot reach an env that is already made. Give its id or a callable.")
        return _supported(source)
    factory = _find(source) if isinstance(source, str) else source
    if not callable(factory):
        return _make(factory, arguments) if isinstance(factory, Task | TeamTask) else _supported(factory)
    try:
        return _supported(factory(**arguments))
    except UpswingError:
        raise
    except (gymnasium.error.Error, ImportError) as error:
        raise EnvError(f"Cannot make the env {getattr(source, '__name__', source)}: {error}") from None
    except Exception as error:
        cause, place = str(error).partition(" was raised from")[0], traceback.extract_tb(error.__traceback__)[-1]
        raise ConfigError(
            f"Making the env with the arguments {dict(arguments)} raised {type(error).__name__}: {cause} "
            f"({Path(place.filename).name}, line {place.lineno}). Check the arguments against the env's own."
        ) from error


def _find(name: str) -> Any:
    """What a string stands for: a factory of envs, as a rule."""
    prefix, _, id = name.rpartition(":")
    module = _import(prefix, name) if prefix else None
    if id in tasks.TEAMS:
        return lambda **arguments: _team_task(id, **arguments)
    if module is not None and id not in gymnasium.registry and hasattr(module, id):
        return getattr(module, id)
    if id in gymnasium.registry or any(known.rpartition("-v")[0] == id for known in gymnasium.registry):
        return lambda **arguments: gymnasium.make(id, **{"disable_env_checker": True, **arguments})

    known = [
        *gymnasium.registry,
        *tasks.TEAMS,
        *(key for key in dir(module) if module and not key.startswith("_")),
    ]
    close = difflib.get_close_matches(id, known, n=2)
    hint = f"Did you mean {' or '.join(close)}?" if close else 'Give a Gymnasium id, "package:Id" or "module:callable".'
    raise EnvError(f"Unknown env {name!r}. {hint}")


def _team_task(id: str, render_mode: str | None = None, **arguments: Any) -> Any:
    task = tasks.make_task(id, **arguments)
    return task if render_mode is None else task.env(render_mode)


def _import(module: str, name: str) -> Any:
    # The `upswing` command, unlike `python`, does not look in the current folder by itself.
    if "" not in sys.path and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(module.removesuffix(".py"))
    except (ModuleNotFoundError, TypeError) as error:
        raise EnvError(
            f"Cannot import {module!r} for the env {name!r}: {error}. Install it, or run from its folder."
        ) from None


def _supported(env: Any) -> Any:
    """`env`, if it is of a kind that Upswing can run."""
    if isinstance(env, Task | TeamTask | VectorEnv | gymnasium.Env):
        return env
    kind = type(env).__name__
    if hasattr(env, "agent_iter"):
        raise EnvError(
            f"{kind} is a turn-based PettingZoo env. Use its module's parallel_env, or convert it with "
            "pettingzoo.utils.conversions.aec_to_parallel, or turn_based_aec_to_parallel if agents take strict turns."
        )
    if callable(getattr(env, "observation_space", None)) and hasattr(env, "step"):
        return env
    if hasattr(env, "step") and hasattr(env, "reset"):
        raise EnvError(f"{kind} is not a gymnasium.Env; it looks like an env for the old Gym API. {OLD_API}")
    raise EnvError(
        f"Expected an env, but got a {kind}. Give a Gymnasium id, a callable that returns a Gymnasium env or a "
        "PettingZoo parallel env, or a Gymnasium vector env."
    )
