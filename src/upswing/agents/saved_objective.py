"""An objective in a run's config: its name and its settings, never its code."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from upswing.base.errors import ConfigError, RunError, UpswingWarning
from upswing.base.overrides import named, settings
from upswing.base.settings import from_json
from upswing.objectives import OBJECTIVES, Objective, objective_name
from upswing.runs.json_values import decode, encode, holds_code


@dataclass(frozen=True, kw_only=True)
class Absent(Objective):
    """Stands for an objective that needs the user's code. Acting and exporting never ask for it."""

    saved: Mapping[str, Any]

    def refuse(self) -> NoReturn:
        name = self.saved["name"]
        own = [key for key, value in self.saved.items() if holds_code(decode(value))]
        what = f"has your own {' and '.join(own)}" if own else f"is your own ({name})"
        flag = "" if own else f", or --algo {name.replace('__main__', 'MODULE')}"
        raise RunError(
            f"This run's objective {what}, and a run keeps no code. "
            f"Give it again: Trainer.resume(run, objective=...){flag}."
        )

    def targets(self, steps: Any) -> NoReturn:
        self.refuse()

    def loss(self, samples: Any) -> NoReturn:
        self.refuse()


def objective_to_json(objective: Objective) -> dict[str, Any]:
    if isinstance(objective, Absent):
        return dict(objective.saved)
    stored = {name: encode(value) for name, value in settings(objective).items()}
    # The key `name` is the class's, so a setting of that name stands under another.
    return {"name": objective_name(objective), **{"$name" if key == "name" else key: x for key, x in stored.items()}}


def objective_from_json(saved: Mapping[str, Any], given: Objective | type[Objective] | None = None) -> Objective:
    """The run's objective with the run's own settings. `given` brings the class, and any setting that was code."""
    name = saved["name"]
    stored = {key.removeprefix("$"): decode(value) for key, value in saved.items() if key != "name"}
    if name not in OBJECTIVES and ":" not in name:
        raise KeyError(name)
    if given is None and name in OBJECTIVES:
        given = OBJECTIVES[name]
    if given is None or (isinstance(given, type) and holds_code(stored)):
        return Absent(saved=saved)

    kind = given if isinstance(given, type) else type(given)
    wanted = OBJECTIVES[name].__name__ if name in OBJECTIVES else name.replace(":", ".").rpartition(".")[2]
    if kind.__name__ != wanted:
        raise RunError(
            f"This run was trained with {wanted}, and cannot go on with {kind.__name__}. "
            "To train its policy with another objective, start a new run with init_from."
        )
    if isinstance(given, type):
        return from_json(given, stored)
    own = settings(given)
    if unknown := stored.keys() - own.keys():
        raise ConfigError(f"This run's {wanted} has the setting {min(unknown)!r}, and the one given has not.")
    differing = {key: value for key, value in stored.items() if not holds_code(value) and _differ(value, own[key])}
    if chosen := [key for key in differing if key in named(given)]:
        kept = ", ".join(f"{key}={differing[key]!r}" for key in chosen)
        warnings.warn(f"A run goes on with its own settings, so it keeps {kept}.", UpswingWarning, stacklevel=4)
    return given.with_settings(**differing) if differing else given


def _differ(one: Any, other: Any) -> bool:
    return bool(encode(one) != encode(other))
