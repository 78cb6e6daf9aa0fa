"""From the flat settings of `upswing train` and `upswing sweep` to an objective, a network and a trainer's options.

Settings are one dict, under the flags' names. They go on top of the env's preset: first a file's, then the flags.
"""

import dataclasses
import inspect
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from upswing.agents.options import League, Options, names_function
from upswing.base.errors import ConfigError
from upswing.base.flat_settings import FlatSettings, Group, JsonObject, flag_for, json_object
from upswing.base.imports import import_users
from upswing.base.progress import notice
from upswing.base.settings import checked, declared, option, validate
from upswing.envs.families.catalog import is_id
from upswing.envs.wrappers import Withheld, wrapper_from_file
from upswing.nn.network import Entities, MemoryName, Network
from upswing.objectives import OBJECTIVES, Objective
from upswing.objectives.base import ScheduleName
from upswing.runs.folder import RunFolder
from upswing.runs.json_values import holds_code
from upswing.training.config_files import SECTION_IMPLIES, converted, unknown_key
from upswing.training.presets import DEFAULT_TASK, Preset, preset_for, preset_for_data

KINDS = {  # Where Python takes more than a flag can.
    "lr_schedule": ScheduleName,
    "entropy_schedule": ScheduleName,
    "env_kwargs": JsonObject,
    "wrappers": tuple[str, ...],
    "data": str | None,
    "space": str | None,
    "image_form": None,
    "normalize_encoder": None,
    "preparation_version": None,
    "aims": None,
    "limits": JsonObject,
    **dict.fromkeys(("init_from", "eval_env", "best_by", "key", "present"), str | None),
}
# A flag for one of these settings leaves out those of a file's that go with it.
REPLACES = {
    "steps": ("seconds", "aims"),
    "seconds": ("steps", "aims"),
    "hidden": ("critic_hidden",),
    "activation": ("critic_activation",),
    "comm_symbols": ("comm_attention",),
    "comm_fully_connected": ("comm_attention",),
}


@dataclass(frozen=True)
class CommandSettings:
    """The settings that both commands have, and that are no options of `Trainer`."""

    env: str | None = option(None, f'A Gymnasium id, "package:Id" or "module:callable"; by default {DEFAULT_TASK}.')
    config: str | None = option(None, "A TOML file of these settings, or a run's config.json. Flags override it.")
    algo: str = option("ppo", f"The objective: {', '.join(OBJECTIVES)}, or your own as MODULE:CLASS.")
    memory: MemoryName | Literal["none"] = option("none", "What carries the past.")
    comm: bool = option(False, "Let a team's agents talk, with CommNet.")
    entities: bool = option(False, "Read the observation, or its --entities-key, as a set of rows.")
    policies: str | None = option(None, 'separate, or sides as JSON: {"red": ["a", "b"], "blue": ["c"]}.')
    league: bool = option(False, "Also play against frozen earlier selves.")
    steps: int = option(Preset.steps, "Env steps to train for.", at_least=1)
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "End with the result as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self, prefix="")


C = TypeVar("C", bound=CommandSettings)


class Resolved(NamedTuple, Generic[C]):
    command: C
    objective: Objective
    network: Network
    options: Options


def algo_for(given: Mapping[str, Any], filed: Mapping[str, Any], file: object) -> str:
    """The name of the objective, on which it depends what other settings there are."""
    algo: str = checked(f"algo in {file}", filed.get("algo", _usual_algo(given, filed)), str)
    if given.get("algo"):
        return str(given["algo"])
    require_trust({"algo": algo}, file)
    return algo


def over_file(given: Mapping[str, Any], filed: Mapping[str, Any], file: object, flat: FlatSettings) -> dict[str, Any]:
    """The settings in a file, checked, with those `given` as flags on top. Those include `algo`."""
    algo, filed_algo = given["algo"], filed.get("algo", _usual_algo(given, filed))
    pointless = _switched_off(given)
    replaced = {*given, *(other for name in REPLACES if name in given for other in REPLACES[name])}
    if "aims" not in flat.fields:  # A sweep's trials all have the same steps.
        replaced |= {"aims", "seconds"}
    kept = {name: value for name, value in filed.items() if name not in replaced and not name.startswith(pointless)}
    if algo != filed_algo:
        theirs = declared(OBJECTIVES[filed_algo]) if filed_algo in OBJECTIVES else kept
        if lacking := [name for name in kept if name in theirs and name not in flat.fields]:
            notice(f"Left out, since {algo} has no such settings: {', '.join(lacking)}.")
            kept = {name: value for name, value in kept.items() if name not in lacking}
    return from_file(kept, file, flat, algo) | dict(given)


def from_file(settings: Mapping[str, Any], file: object, flat: FlatSettings, algo: str) -> dict[str, Any]:
    """`settings`, checked. An error names `file`."""
    values = {}
    for name, value in settings.items():
        refuse_other_algos(name, f"{name} in {file}", algo, flat)
        if name not in flat.fields or name == "config":
            raise unknown_key(name, flat.fields.keys() - {"config"}, file)
        if holds_code(value):
            again = "the env" if name == "env" else flag_for(name)
            raise ConfigError(f"{name} in {file} was code, which no file keeps. Give {again} on the command line.")
        values[name] = converted(f"{name} in {file}", value, flat.fields[name])
    require_trust(values, file)
    return values


def require_trust(settings: Mapping[str, Any], file: object) -> None:
    """A file alone never makes Upswing import a module, or take code from another machine."""
    if again := trusting_flags(settings):
        raise ConfigError(
            f"{file} names code to run, and a file alone never makes Upswing import it. "
            f"If you trust it, give it again on the command line: {shlex.join(again)}"
        )


def trusting_flags(settings: Mapping[str, Any]) -> list[str]:
    """Those of `settings` that only the command line can give."""
    flags = []
    if ":" in (env := settings.get("env") or ""):
        flags.append(env)
    if ":" in (algo := settings.get("algo", "")):
        flags += ["--algo", algo]
    if ":" in (other := settings.get("eval_env") or ""):
        flags += ["--eval-env", other]
    if names_function(rule := settings.get("init_from") or ""):
        flags += ["--init-from", rule]
    if address := settings.get("ray_address"):
        flags += ["--ray-address", address]
    wrappers = settings.get("wrappers", ())
    if any(isinstance(wrapper_from_file(text), Withheld) for text in wrappers):
        flags += ["--wrappers", *wrappers]
    return flags


def resolve(settings: Mapping[str, Any], command: type[C]) -> Resolved[C]:
    """`settings` on top of their env's preset."""
    require_one_budget(settings)
    env = settings.get("env") or (None if settings.get("data") else DEFAULT_TASK)
    preset = _preset(env, settings)
    flat = flat_settings(settings["algo"], command, preset)
    chosen, options, objective, network, gtrxl, comm, entities, league = flat.fill({**settings, "env": env})
    if gtrxl != preset.gtrxl and chosen.memory != "gtrxl":
        raise ConfigError("The --gtrxl-... flags need --memory gtrxl.")
    if comm != preset.comm and not chosen.comm:
        raise ConfigError("The --comm-... flags need --comm.")
    if league != League() and not chosen.league:
        raise ConfigError("The --league-... flags need --league.")
    sides = chosen.policies if chosen.policies in (None, "separate") else json_object("--policies", chosen.policies)
    options = dataclasses.replace(options, policies=sides, league=league if chosen.league else None)
    memory = {"none": None, "gtrxl": gtrxl}.get(chosen.memory, chosen.memory)
    network = dataclasses.replace(network, memory=memory, comm=comm if chosen.comm else None)
    network = dataclasses.replace(network, entities=entities if chosen.entities or entities != Entities() else None)
    return Resolved(chosen, preset.objective_for(objective), network, options)


def require_one_budget(settings: Mapping[str, Any]) -> None:
    if settings.get("steps") and settings.get("seconds"):
        raise ConfigError("Give one budget: steps or seconds, not both.")


def flat_settings(
    algo: str, command: type[CommandSettings], preset: Preset | None = None, **kinds: Any
) -> FlatSettings:
    """Every setting that there is with this objective. `kinds` replace annotations, as `KINDS` do."""
    preset = preset or Preset()
    memory: Any = "gtrxl" if preset.network.gtrxl else preset.network.memory or "none"
    return FlatSettings(
        command(
            memory=memory, comm=bool(preset.network.comm), entities=bool(preset.network.entities), steps=preset.steps
        ),
        Group(Options(), without=("policies", "league")),
        objective_class(algo),
        Group(
            dataclasses.replace(preset.network, memory=None), without=("memory", "comm", "encoder", "entities", "head")
        ),
        Group(preset.gtrxl, "gtrxl_"),
        Group(preset.comm, "comm_"),
        Group(preset.network.entities or Entities(), "entities_"),
        Group(League(), "league_"),
        kinds=KINDS | kinds,
    )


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


def _usual_algo(given: Mapping[str, Any], filed: Mapping[str, Any]) -> str:
    return "awr" if given.get("data") or filed.get("data") else "ppo"


def _switched_off(given: Mapping[str, Any]) -> tuple[str, ...]:
    """The prefixes of the settings that `given` makes pointless, as another --memory does `gtrxl_`."""
    return tuple(
        f"{section}_"
        for section, needs in SECTION_IMPLIES.items()
        if any(given.get(name, value) != value for name, value in needs.items())
    )


def refuse_other_algos(name: str, called: str, algo: str, flat: FlatSettings) -> None:
    owners = [other for other, kind in OBJECTIVES.items() if name in declared(kind)]
    if owners and name not in flat.fields:
        raise ConfigError(f"{called} is not an option of {algo}. It needs --algo {' or '.join(owners)}.")


def _preset(env: str | None, settings: Mapping[str, Any]) -> Preset:
    """The one that `Trainer` takes. Of a `module:callable`, only what it makes can tell."""
    takes_turns = False
    if env and not is_id(env):
        from upswing.envs.making import make_and_identify  # It loads torch.

        env, takes_turns = make_and_identify(env, settings.get("env_kwargs"))
    preset = preset_for_data(env) if settings.get("data") else preset_for(env, takes_turns)
    if not settings.get("init_from"):
        return preset
    if names_function(settings["init_from"]):
        return preset.careful()

    from upswing.agents.recipe import KIND, Recipe

    return preset.starting_from(Recipe.of(RunFolder.open(settings["init_from"], KIND)).network)
