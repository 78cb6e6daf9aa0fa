"""What `upswing train` and `upswing sweep` are to train: a preset, then a file's settings, then the flags.

Settings are one flat dict, under the flags' names.
"""

import argparse
import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import tyro

from upswing.agents.options import League, Options
from upswing.base.errors import ConfigError
from upswing.base.progress import notice
from upswing.base.settings import checked, declared, option, validate
from upswing.cli.configs import IMPLIED, converted, read_config, unknown_key
from upswing.cli.flags import Flags, Group, JsonObject, flag_for, json_object, names_in
from upswing.cli.objectives import objective_class
from upswing.envs.wrappers import Withheld, wrapper_from_file
from upswing.nn.network import GTrXL, MemoryName, Network
from upswing.objectives import OBJECTIVES, Objective
from upswing.objectives.base import ScheduleName
from upswing.runs.json_values import holds_code
from upswing.training.presets import DEFAULT_TASK, GAME, Preset, preset_for, preset_for_data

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
    "prepare": Annotated[bool | None, tyro.conf.DisallowNone],
}


@dataclass(frozen=True)
class Command:
    """The flags that both commands have, and that are no options of `Trainer`."""

    env: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="ENV")] = option(
        None, f'A Gymnasium id, "package:Id" or "module:callable"; by default {DEFAULT_TASK}.'
    )
    config: str | None = option(None, "A TOML file of these settings, or a run's config.json. Flags override it.")
    algo: str = option("ppo", f"The objective: {', '.join(OBJECTIVES)}, or your own as MODULE:CLASS.")
    memory: MemoryName | Literal["none"] = option("none", "What carries the past.")
    comm: bool = option(False, "Let a team's agents talk, with CommNet.")
    policies: str | None = option(None, 'separate, or sides as JSON: {"red": ["a", "b"], "blue": ["c"]}.')
    league: bool = option(False, "Also play against frozen earlier selves.")
    steps: int = option(Preset.steps, "Env steps to train for.", at_least=1)
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "End with the result as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self, prefix="")


C = TypeVar("C", bound=Command)


class Chosen(NamedTuple, Generic[C]):
    command: C
    objective: Objective
    network: Network
    options: Options


def gather(program: str, description: str, arguments: Sequence[str], command: type[Command]) -> dict[str, Any]:
    """The settings that the user has given. Which flags there are depends on the objective, so that is read first."""
    peek = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    for flag in ("--config", "--algo", "--data"):
        peek.add_argument(flag)
    first = peek.parse_known_args(arguments)[0]
    filed = read_config(first.config) if first.config else {}
    usual = "awr" if first.data or filed.get("data") else "ppo"
    filed_algo = checked(f"algo in {first.config}", filed.get("algo", usual), str)
    algo = first.algo or filed_algo
    require_trust({"algo": algo} if not first.algo else {}, first.config)

    flags = flags_for({"algo": algo}, command, program)
    for name in names_in(arguments):
        _refuse_if_anothers(name.removeprefix("no_"), flag_for(name), algo, flags)
    given = flags.read(description, arguments, optional=filed)
    given.pop("config", None)
    kept = _left_by(given | {"algo": algo}, filed | {"algo": filed_algo}, flags)
    return from_file(kept, first.config, flags, algo) | given | {"algo": algo}


def from_file(settings: Mapping[str, Any], file: object, flags: Flags, algo: str) -> dict[str, Any]:
    """`settings`, checked. An error names `file`."""
    values = {}
    for name, value in settings.items():
        _refuse_if_anothers(name, f"{name} in {file}", algo, flags)
        if name not in flags.fields or name == "config":
            raise unknown_key(name, flags.fields.keys() - {"config"}, file)
        if holds_code(value):
            again = "the env" if name == "env" else flag_for(name)
            raise ConfigError(f"{name} in {file} was code, which no file keeps. Give {again} on the command line.")
        values[name] = converted(f"{name} in {file}", value, flags.fields[name])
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
    if address := settings.get("ray_address"):
        flags += ["--ray-address", address]
    wrappers = settings.get("wrappers", ())
    if any(isinstance(wrapper_from_file(text), Withheld) for text in wrappers):
        flags += ["--wrappers", *wrappers]
    return flags


def resolve(settings: Mapping[str, Any], command: type[C]) -> Chosen[C]:
    """`settings` on top of their env's preset."""
    env = settings.get("env") or (None if settings.get("data") else DEFAULT_TASK)
    preset = preset_for_data(env) if settings.get("data") else _preset_of(env, settings.get("env_kwargs"))
    if settings.get("init_from"):
        preset = preset.starting_from(_network_of(settings["init_from"]))
    chosen, options, objective, network, gtrxl, comm, league = flags_for(settings, command, preset=preset).fill(
        {**settings, "env": env}
    )
    if gtrxl != (preset.network.gtrxl or GTrXL()) and chosen.memory != "gtrxl":
        raise ConfigError("The --gtrxl-... flags need --memory gtrxl.")
    if comm != preset.comm and not chosen.comm:
        raise ConfigError("The --comm-... flags need --comm.")
    if league != League() and not chosen.league:
        raise ConfigError("The --league-... flags need --league.")
    sides = chosen.policies if chosen.policies in (None, "separate") else json_object("--policies", chosen.policies)
    options = dataclasses.replace(options, policies=sides, league=league if chosen.league else None)
    memory = {"none": None, "gtrxl": gtrxl}.get(chosen.memory, chosen.memory)
    network = dataclasses.replace(network, memory=memory, comm=comm if chosen.comm else None)
    return Chosen(chosen, preset.objective_for(objective), network, options)


def flags_for(
    settings: Mapping[str, Any], command: type[Command], program: str = "upswing", *, preset: Preset | None = None
) -> Flags:
    kind, preset = objective_class(settings["algo"]), preset or Preset()
    memory: Any = "gtrxl" if preset.network.gtrxl else preset.network.memory or "none"
    return Flags(
        program,
        command(memory=memory, comm=preset.network.comm is not None, steps=preset.steps),
        Group(Options(), without=("policies", "league")),
        kind,
        Group(dataclasses.replace(preset.network, memory=None), without=("memory", "comm", "encoder")),
        Group(preset.network.gtrxl or GTrXL(), "gtrxl_"),
        Group(preset.comm, "comm_"),
        Group(League(), "league_"),
        kinds=KINDS,
    )


def _left_by(given: Mapping[str, Any], filed: Mapping[str, Any], flags: Flags) -> dict[str, Any]:
    """The file's settings that the flags neither replace nor make pointless, as another --memory does `gtrxl_...`."""
    gone = tuple(
        f"{part}_"
        for part, needs in IMPLIED.items()
        for name, value in needs.items()
        if given.get(name, value) != value
    )
    kept = {name: value for name, value in filed.items() if name not in given and not name.startswith(gone)}
    if given["algo"] == filed["algo"]:
        return kept
    own = declared(OBJECTIVES[filed["algo"]]) if filed["algo"] in OBJECTIVES else kept
    if lacking := [name for name in kept if name in own and name not in flags.fields]:
        notice(f"Left out, since {given['algo']} has no such settings: {', '.join(lacking)}.")
    return {name: value for name, value in kept.items() if name not in lacking}


def _refuse_if_anothers(name: str, called: str, algo: str, flags: Flags) -> None:
    owners = [other for other, kind in OBJECTIVES.items() if name in declared(kind)]
    if owners and name not in flags.fields:
        raise ConfigError(f"{called} is not an option of {algo}. It needs --algo {' or '.join(owners)}.")


def _preset_of(env: Any, arguments: Mapping[str, Any] | None) -> Preset:
    """A game of the user's is known by nothing but what its `module:callable` makes."""
    if (preset := preset_for(env)) != Preset() or ":" not in env:
        return preset
    from upswing.envs.making import takes_turns

    return GAME if takes_turns(env, arguments or {}) else preset


def _network_of(run_dir: str) -> Network:
    from upswing.agents.recipe import Recipe
    from upswing.runs.folder import RunFolder

    return Recipe.of(RunFolder.open(run_dir, "agent")).network
