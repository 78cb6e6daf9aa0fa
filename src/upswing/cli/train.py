"""`upswing train`."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import tyro

from upswing.base.errors import ConfigError
from upswing.cli.flags import Group, JsonObject, json_object, parse
from upswing.cli.objectives import objective_class
from upswing.config.fields import declared, option, validate
from upswing.config.league import League
from upswing.config.network import GTrXL, MemoryName, Network
from upswing.config.training import Options
from upswing.objectives import OBJECTIVES, Objective
from upswing.objectives.base import ScheduleName
from upswing.training.presets import DEFAULT_TASK, Preset, preset_for

DESCRIPTION = (
    "Train an agent. A built-in or standard task brings tuned settings in place of the defaults shown, and each "
    "flag changes one of them. With --algo NAME, this page lists that objective's flags."
)
KINDS = {  # Where Python takes more than a flag can.
    "lr_schedule": ScheduleName,
    "entropy_schedule": ScheduleName,
    "env_kwargs": JsonObject,
    "wrappers": tuple[str, ...],
}


@dataclass(frozen=True)
class Command:
    """The flags that are no options of `Trainer`."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")] = option(
        DEFAULT_TASK, 'A Gymnasium id, "package:Id" or "module:callable".'
    )
    algo: str = option("ppo", f"The objective: {', '.join(OBJECTIVES)}, or your own as MODULE:CLASS.")
    memory: MemoryName | Literal["none"] = option("none", "What carries the past.")
    comm: bool = option(False, "Let a team's agents talk, with CommNet.")
    policies: str | None = option(None, 'separate, or sides as JSON: {"red": ["a", "b"], "blue": ["c"]}.')
    league: bool = option(False, "Also play against frozen earlier selves.")
    steps: int = option(Preset.steps, "Env steps to train for.", at_least=1)
    seeds: int = option(1, "Train this many seeds from --seed on, across the cores, and summarise them.", at_least=1)
    run_dir: str | None = option(None, "A new folder for the run; by default one under runs/.")
    ray_address: str | None = option(None, "The workers' Ray cluster, as HOST:PORT or auto; by default a private one.")
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "End with one line of JSON: the last metrics and the run folder.")

    def __post_init__(self) -> None:
        validate(self)


class Choices(NamedTuple):
    command: Command
    objective: Objective
    network: Network
    options: Options


def main(arguments: Sequence[str]) -> int:
    command, objective, network, options = read(arguments)

    from upswing import Trainer
    from upswing.cli import resume
    from upswing.runs.folder import fresh_path, require_unused
    from upswing.training.seeds import create_runs

    run_dir = command.run_dir or str(fresh_path(command.env))
    settings: dict[str, Any] = vars(options) | {"progress": command.progress, "ray_address": command.ray_address}
    rest = resume.Options(run_dir, progress=command.progress, json=command.json)
    if command.seeds == 1:
        trainer = Trainer(command.env, objective, network, run_dir=run_dir, **settings)
        return resume.finish(trainer, dataclasses.replace(rest, steps=command.steps))

    require_unused(run_dir)
    trainer = Trainer(command.env, objective, network, **settings)  # It finds any bad input once, not once a seed.
    trainer.close()
    runs = create_runs(dataclasses.replace(trainer.recipe, target_steps=command.steps), Path(run_dir), command.seeds)
    rest = dataclasses.replace(rest, env=command.env, algo=command.algo, ray_address=command.ray_address)
    return resume.finish_seeds(runs, Path(run_dir), dataclasses.replace(rest, wrappers=settings["wrappers"] or None))


def read(arguments: Sequence[str]) -> Choices:
    """The flags are read twice: first to learn which env they are for, then on top of that env's preset."""
    peek = argparse.ArgumentParser("upswing train", add_help=False, allow_abbrev=False)
    peek.add_argument("--algo", default="ppo")
    peek.add_argument("--init-from")
    first = peek.parse_known_args(arguments)[0]
    kind = objective_class(first.algo)
    _refuse_flags_of_others(arguments, first.algo, kind)
    inherited = _network_of(first.init_from) if first.init_from else None
    preset = preset_for(_read_over(Preset(network=inherited or Network()), kind, arguments).command.env)
    if inherited:
        preset = dataclasses.replace(preset, network=inherited, comm=inherited.comm or preset.comm)
    return _read_over(preset, kind, arguments)


def _network_of(run_dir: str) -> Network:
    from upswing.runs.folder import RunFolder
    from upswing.runs.recipe import Recipe

    return Recipe.of(RunFolder.open(run_dir, "agent")).network


def _read_over(preset: Preset, kind: type[Objective], arguments: Sequence[str]) -> Choices:
    memory: Any = "gtrxl" if preset.network.gtrxl else preset.network.memory or "none"
    usual_gtrxl = preset.network.gtrxl or GTrXL()
    command, options, objective, network, gtrxl, comm, league = parse(
        "upswing train",
        DESCRIPTION,
        arguments,
        Command(memory=memory, comm=preset.network.comm is not None, steps=preset.steps),
        Group(Options(), without=("policies", "league")),
        preset.objective if type(preset.objective) is kind else kind,
        Group(preset.network, without=("memory", "comm", "encoder", "image_form")),
        Group(usual_gtrxl, "gtrxl_"),
        Group(preset.comm, "comm_"),
        Group(League(), "league_"),
        kinds=KINDS,
    )
    if gtrxl != usual_gtrxl and command.memory != "gtrxl":
        raise ConfigError("The --gtrxl-... flags need --memory gtrxl.")
    if comm != preset.comm and not command.comm:
        raise ConfigError("The --comm-... flags need --comm.")
    if league != League() and not command.league:
        raise ConfigError("The --league-... flags need --league.")
    sides = command.policies if command.policies in (None, "separate") else json_object("--policies", command.policies)
    options = dataclasses.replace(options, policies=sides, league=league if command.league else None)
    memory = {"none": None, "gtrxl": gtrxl}.get(command.memory, command.memory)
    network = dataclasses.replace(network, memory=memory, comm=comm if command.comm else None)
    return Choices(command, objective, network, options)


def _refuse_flags_of_others(arguments: Sequence[str], algo: str, kind: type[Objective]) -> None:
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("--")):
        field = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        owners = [name for name, other in OBJECTIVES.items() if field in declared(other)]
        if owners and field not in {own.name for own in dataclasses.fields(kind)}:
            raise ConfigError(f"{flag} is not an option of {algo}. It needs --algo {' or '.join(owners)}.")
