"""Envs that are known to play alike in any process: Gymnasium's own MuJoCo and Box2D tasks, under its own wrappers.

They draw only from their own generators, and touch nothing outside themselves. Of any other code that is not known,
and no inspection would make it sure.
"""

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import gymnasium

from upswing.envs.families.catalog import BOX2D, MUJOCO
from upswing.envs.normalisers import wrappers_of
from upswing.envs.variables import Variable, is_data, is_installed, unreachable_change

WRAPPERS = {
    *("ClipAction", "ClipReward", "DelayObservation", "DtypeObservation", "FlattenObservation"),
    *("FrameStackObservation", "GrayscaleObservation", "MaxAndSkipObservation", "NormalizeObservation"),
    *("NormalizeReward", "OrderEnforcing", "RecordEpisodeStatistics", "RescaleAction", "RescaleObservation"),
    *("ReshapeObservation", "ResizeObservation", "TimeAwareObservation", "TimeLimit"),
}
SHOWING = "render_mode", "verbose"  # Arguments with which an env draws or prints.


def is_stock(env: Any) -> bool:
    """Whether `env`, which was made from an id, is such a one, and no code of the user's has been patched into it."""
    spec = env.unwrapped.spec if isinstance(env, gymnasium.Env) else None
    if not (spec and isinstance(spec.entry_point, str) and any(f.holds(spec.entry_point) for f in (MUJOCO, BOX2D))):
        return False
    return (
        all(type(layer).__name__ in WRAPPERS and _is_gymnasiums(type(layer)) for layer in wrappers_of(env))
        and all(map(_is_constant, spec.kwargs.values()))
        and not any(spec.kwargs.get(name) for name in SHOWING)
        and not any(map(_is_patch, _variables(env)))
        and not _has_mujoco_callbacks()
    )


class Constants:
    """The values in a stock env's modules and classes, such as LunarLander's `MAIN_ENGINE_POWER`.

    A curriculum may set them while the env is played, and then the other processes must follow.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._code = env, {each.name: each.value for each in _variables(env) if not is_data(each.value)}

    def current(self) -> list[Variable]:
        found = []
        for each in _variables(self._env):
            if self._code.get(each.name, ...) is each.value:
                continue
            if hasattr(each.value, "is_hook"):  # The doctor's, which only listens.
                continue
            if not is_data(each.value):
                raise unreachable_change(each.name, "in subprocesses")
            found.append(each)
        return found


def _variables(env: Any) -> Iterator[Variable]:
    """Those of the classes of the env and its wrappers, and of the modules of the env's own."""
    classes = (kind for layer in (*wrappers_of(env), env.unwrapped) for kind in type(layer).__mro__)
    for kind in filter(_is_gymnasiums, dict.fromkeys(classes)):
        homes: dict[tuple[str, ...], Any] = {(kind.__module__, kind.__name__): kind}
        if kind.__module__.startswith("gymnasium.envs."):
            homes[kind.__module__,] = sys.modules[kind.__module__]
        for home, holder in homes.items():
            for name, value in vars(holder).items():
                if not name.startswith("__") or isinstance(value, FunctionType):
                    yield Variable(f"{home[-1]}.{name}", value, (*home, name))


def _is_patch(variable: Variable) -> bool:
    """A method must be Gymnasium's. What a module holds may also come from another library."""
    value = variable.value.fget if isinstance(variable.value, property) else variable.value
    value = getattr(value, "__func__", value)
    if not callable(value):
        return False
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else getattr(value, "__module__", "")
    package, is_method = str(module).partition(".")[0], len(variable.home) == 3
    return package != "gymnasium" and (is_method or not is_installed(package))


def _is_gymnasiums(kind: type) -> bool:
    return kind.__module__.startswith("gymnasium.")


def _is_constant(value: Any) -> bool:
    """Unlike a list or an array, which its owner could change."""
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, int | float | str | None)


def _has_mujoco_callbacks() -> bool:
    mujoco = sys.modules.get("mujoco")
    return any(getattr(mujoco, name)() for name in dir(mujoco) if name.startswith("get_mjcb_"))
