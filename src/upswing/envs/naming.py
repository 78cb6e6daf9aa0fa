"""What a string stands for: a registered id, `package:Id` or `module:callable`."""

import difflib
import importlib
from typing import Any

import gymnasium
from gymnasium.error import DependencyNotInstalled

from upswing.base.errors import EnvError
from upswing.base.modules import import_users
from upswing.envs import tasks
from upswing.envs.families.catalog import MINATAR, Family, family_of


def find(name: str) -> Any:
    """A factory of envs, as a rule."""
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

    known = [
        *gymnasium.registry,
        *tasks.MULTI_AGENT,
        *(key for key in dir(module) if module and not key.startswith("_")),
    ]
    close = difflib.get_close_matches(id, known, n=2)
    hint = f"Did you mean {' or '.join(close)}?" if close else 'Give a Gymnasium id, "package:Id" or "module:callable".'
    raise EnvError(f"Unknown env {name!r}. {hint}")


def missing(family: Family, what: str) -> EnvError:
    return EnvError(f"{what} needs a package that is not installed. Run: pip install {family.requirement}")


def _register(family: Family, id: str) -> None:
    """The module comes from our own table, so an id in a run's config cannot choose what is imported."""
    spec = gymnasium.registry.get(id)
    if spec and not str(spec.entry_point).startswith(family.module):
        return  # Someone's own env, under a name like the family's.
    try:
        module = importlib.import_module(family.module)
    except (ModuleNotFoundError, DependencyNotInstalled):
        raise missing(family, f"The {family.name} task {id}") from None
    if family is MINATAR and not spec and "MinAtar/Breakout-v1" not in gymnasium.registry:
        module.register_envs()


def _team_task(id: str, render_mode: str | None = None, **arguments: Any) -> Any:
    task = tasks.make_task(id, **arguments)
    return task if render_mode is None else task.env(render_mode)
