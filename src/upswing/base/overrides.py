"""Configs that remember which fields they were given, so that they change only those of a task's preset."""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from upswing.base.settings import validate


@dataclass(frozen=True)
class Overrides:
    """The base of objectives and networks. `PPO(lr=1e-3)` names `lr`, even though that is its default."""

    # It is a field so that `dataclasses.replace` hands it on, and the first so that only the changes come before it.
    _named: tuple[str, ...] = dataclasses.field(default=(), repr=False, compare=False, kw_only=True)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        positional = [field.name for field in dataclasses.fields(cls) if field.init and not field.kw_only]
        self = super().__new__(cls)
        if given := (*positional[: len(arguments)], *itertools.takewhile(lambda name: name != "_named", keywords)):
            vars(self)["_given"] = given
        return self

    def __post_init__(self) -> None:
        object.__setattr__(self, "_named", tuple(sorted({*self._named, *vars(self).pop("_given", ())})))
        validate(self)

    def with_settings(self, **changes: Any) -> Self:
        """A copy with other settings. Unlike `dataclasses.replace`, it keeps whatever else a subclass holds."""
        changed = copy.copy(self)
        for name, value in (changes | {"_named": tuple(sorted({*self._named, *changes}))}).items():
            object.__setattr__(changed, name, value)  # It is frozen, and a subclass may have slots.
        return changed


Config = TypeVar("Config", bound=Overrides)


def settings(config: Any) -> dict[str, Any]:
    """The values of a dataclass's public fields, of those that can be given to it."""
    return {field.name: getattr(config, field.name) for field in _settable(config)}


def named(config: Overrides, beyond: type | None = None) -> set[str]:
    """The settings that it was given. A subclass's own `__init__` may give some too, which show by their values.

    Its classes that `beyond` is no subclass of, such as a user's own, name the settings that they have defaults for.
    """
    values = settings(config)
    changed = {field.name for field in _settable(config) if not _is_default(values[field.name], field.default)}
    classes = [kind for kind in type(config).__mro__ if beyond and not issubclass(beyond, kind)]
    given = {*config._named, *vars(config).get("_given", ()), *changed}
    return given.union(*map(inspect.get_annotations, classes)) & values.keys()


def pinned(config: Config) -> Config:
    """A copy that names every setting, so that no preset changes it."""
    own = {name: pinned(value) if isinstance(value, Overrides) else value for name, value in settings(config).items()}
    return config.with_settings(**own)


def overlay(given: Config, base: Overrides, *, without: Container[str] = ()) -> Config:
    """`given`, with what `base` names for each setting that it leaves open, apart from those in `without`."""
    own, taken = named(given, beyond=type(base)), {}
    for name in named(base) & settings(given).keys():
        ours, theirs = getattr(given, name), getattr(base, name)
        if name not in own and name not in without:
            taken[name] = theirs
        elif isinstance(ours, Overrides) and isinstance(theirs, type(ours)):
            taken[name] = overlay(ours, theirs)
    if not taken:
        return given
    result = given.with_settings(**taken)
    result.__post_init__()  # The settings may not fit together, and a subclass may derive something from them.
    return result


def _settable(config: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(config) if field.init and field.name != "_named"]


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str | tuple) and value == default)
