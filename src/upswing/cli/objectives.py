"""From `--algo` to a class."""

import inspect

from upswing.base.errors import ConfigError
from upswing.base.modules import import_users
from upswing.objectives import OBJECTIVES, Objective


def objective_class(name: str) -> type[Objective]:
    """A stock objective by its name, or a user's as `MODULE:CLASS`."""
    if name in OBJECTIVES:
        return OBJECTIVES[name]
    module, _, attribute = name.rpartition(":")
    if not module:
        raise ConfigError(f"--algo must be one of {', '.join(OBJECTIVES)}, or MODULE:CLASS, not {name!r}.")
    members = vars(import_users(module, f"--algo {name}"))
    kinds = {key: kind for key, kind in members.items() if inspect.isclass(kind) and issubclass(kind, Objective)}
    if attribute not in kinds:
        found = f"It has {', '.join(kinds)}." if kinds else "It has none."
        raise ConfigError(f"{module} has no subclass of upswing.Objective named {attribute!r}. {found}")
    if missing := sorted(kinds[attribute].__abstractmethods__):
        raise ConfigError(f"{name} needs the method {missing[0]}.")
    return kinds[attribute]
