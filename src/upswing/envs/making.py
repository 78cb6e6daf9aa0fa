"""From whatever a user calls an env (an id, `module:name`, a callable, an env) to envs and to a batch."""

import dataclasses
import difflib
import functools
import importlib
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from upswing.base.cores import idle_cores, unshared_cores, usable_cores
from upswing.base.errors import ConfigError, EnvError, UpswingError
from upswing.base.guards import Alerts
from upswing.base.imports import import_users
from upswing.envs import tasks
from upswing.envs.compiled.batch import CompiledEnvs
from upswing.envs.families import atari
from upswing.envs.families.catalog import ATARI, MINATAR, Family, family_of, is_id
from upswing.envs.gym_api import OLD_API
from upswing.envs.normalisers import refuse_own_normalisers, running_statistics, switch_off_normalisers
from upswing.envs.plain import PlainEnvs
from upswing.envs.pool.batch import PoolEnvs, StockPoolEnvs, can_fork
from upswing.envs.pool.stock import is_stock
from upswing.envs.preparation import CompileEnv, Preparation, VectorName, prepared
from upswing.envs.protocol import Envs
from upswing.envs.serial import SerialEnvs
from upswing.envs.stable_baselines import StableBaselinesEnv, is_vec_env
from upswing.envs.tasks.batch import task_envs
from upswing.envs.tasks.rules import Rules
from upswing.envs.tasks.states import task_of
from upswing.envs.tasks.task import Task, TeamTask, TurnTask
from upswing.envs.team import TeamEnvs
from upswing.envs.turns import TurnEnvs
from upswing.envs.vector import VectorEnvs, are_distinct

LEAST_GROUP = 2  # Of envs in a process. For fewer, the quickest would save less than the signals cost.


class EnvKind(NamedTuple):
    """What decides an env's preset. `name` is its id, or else `module:Class`."""

    name: str
    takes_turns: bool


def is_ready(source: Any) -> bool:
    """Whether `source` is an env already, and so cannot be multiplied."""
    return not isinstance(source, str | Rules | type) and hasattr(source, "step")


def make_env(source: Any, arguments: Mapping[str, Any] | None = None, preparation: Preparation | None = None) -> Any:
    """One Gymnasium env, vector env or PettingZoo env. Without a `preparation` it is raw, whatever its family."""
    env = make_env_or_task(source, arguments, preparation)
    return env.env() if isinstance(env, Rules) else env


def make_env_or_task(
    source: Any, arguments: Mapping[str, Any] | None, preparation: Preparation | None, *, announce: bool = False
) -> Any:
    """The same, but a team's or a game's task that needs no wrapper stays one. `announce` tells of the preparation."""
    arguments = arguments or {}
    if preparation is None:
        return _make(source, arguments)
    if preparation.version == 1 and preparation.usual and is_id(source) and family_of(source) is ATARI:
        arguments = {"frameskip": 1, **arguments}
    env = _make(source, arguments)
    if isinstance(env, Rules) and (preparation.keep_keys or preparation.drop_keys or preparation.wrappers):
        env = env.env()
    return _supported(prepared(env, preparation, announce=announce))


def identify(source: Any, env: Any) -> EnvKind:
    """What `env` is, which `source` gave. The answer is the same whether that was an id, a callable or the env."""
    name = source if is_id(source) else _name_of(env)
    return EnvKind(name, isinstance(env, TurnTask) or hasattr(env, "agent_iter"))


def make_and_identify(source: Any, arguments: Mapping[str, Any] | None) -> EnvKind:
    """The same with no env at hand. One is made, to see, unless there is an id."""
    if is_id(source):
        return EnvKind(source, takes_turns=False)
    env = _make(source, arguments or {})
    try:
        return identify(source, env)
    finally:
        if not (is_ready(source) or isinstance(env, Rules)):
            env.close()


def make_envs(
    source: Any,
    arguments: Mapping[str, Any] | None,
    size: int,
    *,
    max_agents: int | None = None,
    vector: VectorName = "sync",
    processes: int | None = None,
    preparation: Preparation | None = None,
    first: Any = None,
) -> Envs:
    """A batch of `size` envs in Python. A ready or a vector env brings its own size, and a task stays in this process.

    A "pool" shares them out among `processes`, by default one for each core, and "async" gives each env its own.
    With "auto", Atari games are `ale_py`'s vector env, and envs that play alike anywhere are pooled on the idle cores.
    `first` is the first of them, if `make_env_or_task` has made it already.
    """
    make, owned = functools.partial(make_env_or_task, source, arguments, preparation), not is_ready(source)
    first = make() if first is None else first
    if isinstance(first, TeamTask | TurnTask):
        return task_envs(first, size)
    is_current = preparation is not None and preparation.version > 1
    if found := running_statistics(first):
        if is_current:
            refuse_own_normalisers(first)
        Alerts().warn(found[1].code, found[1].message)
    is_ours = _is_out_of_reach(source, preparation)
    plays_anywhere = vector in ("auto", "pool") and is_ours and can_fork() and is_stock(first)
    if vector == "auto" and plays_anywhere:
        processes = _processes_that_pay(size, processes or idle_cores())
        vector = "pool" if processes > 1 else "sync"
    batch: Envs
    if isinstance(first, VectorEnv):
        batch = VectorEnvs(first, owned=owned)
    elif vector == "auto" and is_ours and (games := atari.vector_env_like(first, size, processes or unshared_cores())):
        first.close()
        batch = VectorEnvs(games, owned=True)
    elif vector in ("auto", "sync") or (owned and task_of(first)):
        others = [make() for _ in range(size - 1)] if owned else []
        batch = _adapter([first, *others], max_agents, owned=owned)
    elif owned:
        count = min(size, size if vector == "async" else processes or usable_cores())
        batch = _pool(StockPoolEnvs if plays_anywhere and count > 1 else PoolEnvs, make, first, size, count, max_agents)
    else:
        raise ConfigError(
            f"vector={vector!r} makes envs in each of its subprocesses. Give the id or a callable, not a ready env."
        )
    if is_current:
        batch.interface = dataclasses.replace(batch.interface, normalised=tuple(sorted(switch_off_normalisers(first))))
    return batch


def compiled(batch: Envs, wanted: CompileEnv, *, announce: bool = False, delay: int = 0) -> Envs:
    """`batch`, to be compiled as far as that is `wanted` and safe."""
    if isinstance(batch, SerialEnvs):
        delay = 0 if wanted is True or task_of(batch.envs[0]) else delay
        envs = CompiledEnvs(batch, required=wanted is True, announce=announce, delay=delay)
        envs.obstacle = None if wanted else "compile_env=False"
        return envs
    if wanted is True:
        batch.close()
        raise ConfigError("compile_env=True needs envs in this process, and neither a vector env nor a pool.")
    return batch


def _name_of(env: Any) -> str:
    inner = getattr(env, "unwrapped", env)
    if isinstance(spec := getattr(inner, "spec", None), EnvSpec):
        return spec.id
    if isinstance(inner, StableBaselinesEnv) and hasattr(inner.venv.unwrapped, "envs"):
        return _name_of(inner.venv.unwrapped.envs[0])
    if isinstance(inner, SyncVectorEnv):
        return _name_of(inner.envs[0])
    if isinstance(inner, AsyncVectorEnv):
        with closing(inner.env_fns[0]()) as sample:
            return _name_of(sample)
    return f"{type(inner).__module__}:{type(inner).__qualname__}"


def _is_out_of_reach(source: Any, preparation: Preparation | None) -> bool:
    """Whether no code of the user's has a hand in making the envs. Any that has may keep hold of them."""
    wrappers = preparation.wrappers if preparation else ()
    return is_id(source) and all(isinstance(wrapper, str) and ":" not in wrapper for wrapper in wrappers)


def _processes_that_pay(size: int, cores: int) -> int:
    """A step waits for the largest group, so these are the fewest that leave it as small as it can be."""
    largest = max(LEAST_GROUP, math.ceil(size / cores))
    return math.ceil(size / largest)


def _pool(
    kind: type[PoolEnvs], make: Callable[[], Any], first: Any, size: int, processes: int, max_agents: int | None
) -> PoolEnvs:
    registered = gymnasium.registry.get(_name_of(first))
    make_group = functools.partial(_make_group, make, max_agents, registered)
    return kind(make_group, _adapter([first], max_agents, owned=True), first, size, processes)


def _make_group(make: Callable[[], Any], max_agents: int | None, registered: EnvSpec | None, size: int) -> Envs:
    """One subprocess's envs. If it was started afresh, it lacks an id that the trainer registered at run time."""
    if registered:
        gymnasium.registry.setdefault(registered.id, registered)
    return _adapter([make() for _ in range(size)], max_agents, owned=True)


def _adapter(envs: Sequence[Any], max_agents: int | None, *, owned: bool) -> Envs:
    if not are_distinct(envs):
        raise EnvError("The callable returns the same env every time. It must make a new one, or use num_envs=1.")
    if isinstance(envs[0], gymnasium.Env):
        return PlainEnvs(envs, owned=owned)
    if hasattr(envs[0], "agent_iter"):
        return TurnEnvs(envs, owned=owned)
    return TeamEnvs(envs, max_agents, owned=owned)


def _make(source: Any, arguments: Mapping[str, Any]) -> Any:
    if is_ready(source) or isinstance(source, Rules):
        if arguments:
            raise ConfigError("env_kwargs cannot reach an env that is already made. Give its id or a callable.")
        return _supported(source)
    factory = _find(source) if isinstance(source, str) else source
    if not callable(factory):
        return _make(factory, arguments) if isinstance(factory, Rules) else _supported(factory)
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
    """What a registered id, `package:Id` or `module:callable` stands for: as a rule, a factory of envs."""
    prefix, _, id = name.rpartition(":")
    if family := family_of(name):
        _register(family, id)
    module = import_users(prefix, f"the env {name!r}", EnvError) if prefix else None
    if id in tasks.MULTI_AGENT:
        return lambda **arguments: _team_task(id, **arguments)
    if module is not None and id not in gymnasium.registry and hasattr(module, id):
        return getattr(module, id)
    if id in gymnasium.registry or any(known.rpartition("-v")[0] == id for known in gymnasium.registry):
        return lambda **arguments: gymnasium.make(id, **{"disable_env_checker": True, **arguments})

    known = [*gymnasium.registry, *tasks.MULTI_AGENT]
    if module is not None:
        known += [key for key in dir(module) if not key.startswith("_")]
    close = difflib.get_close_matches(id, known, n=2)
    hint = f"Did you mean {' or '.join(close)}?" if close else 'Give a Gymnasium id, "package:Id" or "module:callable".'
    raise EnvError(f"Unknown env {name!r}. {hint}")


def _register(family: Family, id: str) -> None:
    """The module comes from our own table, so an id in a run's config cannot choose what is imported."""
    spec = gymnasium.registry.get(id)
    if spec and not str(spec.entry_point).startswith(family.module):
        return  # Someone's own env, under a name like the family's.
    try:
        module = importlib.import_module(family.module)
    except (ModuleNotFoundError, DependencyNotInstalled):
        raise family.not_installed(f"The {family.name} task {id}") from None
    if family is MINATAR and not spec and "MinAtar/Breakout-v1" not in gymnasium.registry:
        module.register_envs()


def _team_task(id: str, render_mode: str | None = None, **arguments: Any) -> Any:
    task = tasks.make_task(id, **arguments)
    return task if render_mode is None else task.env(render_mode)


def _supported(env: Any) -> Any:
    """`env`, if it is of a kind that Upswing can run."""
    if isinstance(env, Task):
        return env.env()
    if isinstance(env, Rules | VectorEnv | gymnasium.Env):
        return env
    if is_vec_env(env):
        return StableBaselinesEnv(env)
    kind = type(env).__name__
    if callable(getattr(env, "observation_space", None)) and hasattr(env, "step"):
        return env
    if hasattr(env, "step") and hasattr(env, "reset"):
        raise EnvError(f"{kind} is not a gymnasium.Env; it looks like an env for the old Gym API. {OLD_API}")
    raise EnvError(
        f"Expected an env, but got a {kind}. Give a Gymnasium id, a callable that returns a Gymnasium env or a "
        "PettingZoo env, or a Gymnasium vector env."
    )
