"""`upswing train` and `upswing resume`."""

import argparse
import dataclasses
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from upswing import cli
from upswing.agents.options import aims_from
from upswing.base.errors import ConfigError
from upswing.base.flat_settings import flag_for
from upswing.base.progress import format_number, notice
from upswing.base.settings import option
from upswing.cli.flags import names_in, parse, print_json, read_flags, required
from upswing.runs.folder import CONFIG, RunFolder, fresh_path, require_unused
from upswing.runs.plots import find_runs
from upswing.training.config_files import read_config
from upswing.training.settings import (
    CommandSettings,
    Resolved,
    algo_for,
    flat_settings,
    objective_class,
    over_file,
    refuse_other_algos,
    require_one_budget,
    resolve,
)

if TYPE_CHECKING:
    from upswing import Trainer
    from upswing.agents.recipe import Recipe

TRAIN = (
    "Train an agent. A task's preset, or else the recipe, takes the place of the defaults shown, and each flag holds "
    "one setting fixed. With --algo NAME, this page lists that objective's flags."
)
RESUME = "Go on with a run of any kind from its last checkpoint, or with every seed in a folder of runs."
AGENTS_ONLY = (
    "env",
    "algo",
    "wrappers",
    "data",
    "init_from",
    "eval_env",
    "steps",
    "seconds",
    "workers",
    "ray_address",
    "device",
)


@dataclass(frozen=True)
class TrainSettings(CommandSettings):
    seconds: float | None = option(None, "Train for this long, in place of --steps.", above=0)
    aims: Any = option((), "The course that a run's schedules took, as its config has it.")
    seeds: int = option(1, "Train this many seeds from --seed on, across the cores, and summarise them.", at_least=1)
    run_dir: str | None = option(None, "A new folder for the run; by default one under runs/.")
    ray_address: str | None = option(None, "The workers' Ray cluster, as HOST:PORT or auto; by default a private one.")


@dataclass(frozen=True)
class ResumeFlags:
    run: tyro.conf.Positional[str] = required("The run folder.")
    env: str | None = option(None, "The env again, if it was code or its name imports a module.")
    algo: str | None = option(None, "The objective again, as MODULE:CLASS, if it is your own.")
    wrappers: tuple[str, ...] | None = option(None, "The run's wrappers again, if any of them is your own.")
    data: str | None = option(None, "The run's recorded episodes again, if they have moved.")
    init_from: str | None = option(None, "The run's rule again, as MODULE:FUNCTION, if it has yet to be imitated.")
    eval_env: str | None = option(None, "The env to evaluate on again, if its name imports a module.")
    steps: int | None = option(None, "A new target, counting the steps already taken.", at_least=1)
    seconds: float | None = option(None, "Go on for this long, in place of --steps.", above=0)
    workers: int | None = option(None, "Another number of Ray workers, or 0 for none.", at_least=0)
    ray_address: str | None = option(None, "The Ray cluster for the workers; a run does not keep it.")
    device: str | None = option(None, "Another torch device.")
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "End with one line of JSON: the last metrics and the run folder.")


def train(arguments: Sequence[str]) -> int:
    command, objective, network, options = read(arguments)

    from upswing import Trainer
    from upswing.training.seeds import create_runs

    run_dir = command.run_dir or str(fresh_path(command.env or Path(options.data).name))
    settings: dict[str, Any] = vars(options) | {"progress": command.progress, "ray_address": command.ray_address}
    rest = ResumeFlags(run_dir, progress=command.progress, json=command.json)
    steps = None if command.seconds else command.steps
    budget: dict[str, Any] = {"target_steps": steps, "target_seconds": command.seconds, "aims": aims_from(command.aims)}
    if command.seeds == 1:
        trainer = Trainer(command.env, objective, network, run_dir=run_dir, **settings)
        trainer.recipe = dataclasses.replace(trainer.recipe, **budget)
        return _finish(trainer, rest)

    require_unused(run_dir)
    trainer = Trainer(command.env, objective, network, **settings)  # It finds any bad input once, not once a seed.
    trainer.close()
    runs = create_runs(dataclasses.replace(trainer.recipe, **budget), Path(run_dir), command.seeds)
    rest = dataclasses.replace(rest, env=command.env, algo=command.algo, ray_address=command.ray_address)
    rest = dataclasses.replace(
        rest, eval_env=options.eval_env, init_from=None if options.origin else settings["init_from"]
    )
    return _finish_seeds(runs, Path(run_dir), dataclasses.replace(rest, wrappers=settings["wrappers"] or None))


def resume(arguments: Sequence[str]) -> int:
    """A run that is no agent's goes to its own command, with all the flags."""
    named = next((each for each in arguments if os.access(Path(each, CONFIG), os.R_OK)), None)
    if named is not None and (kind := RunFolder.open(named).kind) != "agent":
        return int(import_module(f"upswing.cli.{'text' if kind == 'tune' else kind}").resume(arguments))
    (options,) = parse("upswing resume", RESUME, arguments, ResumeFlags)
    require_one_budget(vars(options))
    runs, folder = find_runs([options.run]), Path(options.run)
    if runs[0].path != folder:
        _require_seeds(runs, folder, options.env)
        return _finish_seeds(runs, folder, options)

    from upswing import Trainer

    again = "wrappers", "data", "init_from", "eval_env", "workers", "ray_address", "device", "progress"
    changes = {name: getattr(options, name) for name in again}
    objective = None if options.algo is None else objective_class(options.algo)
    return _finish(Trainer.resume(folder, options.env, objective=objective, **changes), options)


def read(arguments: Sequence[str]) -> Resolved[TrainSettings]:
    return resolve(gather("upswing train", TRAIN, arguments, TrainSettings), TrainSettings)


def gather(program: str, description: str, arguments: Sequence[str], command: type[CommandSettings]) -> dict[str, Any]:
    """The settings in the flags and in their --config. Which flags there are depends on --algo, so that comes first."""
    peek = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    for flag in ("--config", "--algo", "--data"):
        peek.add_argument(flag)
    first = peek.parse_known_args(arguments)[0]
    filed = read_config(first.config) if first.config else {}
    algo = algo_for(vars(first), filed, first.config)

    env = tyro.conf.Positional[str | None]
    flat = flat_settings(algo, command, env=env, prepare=Annotated[bool | None, tyro.conf.DisallowNone])
    for name in names_in(arguments):
        refuse_other_algos(name.removeprefix("no_"), flag_for(name), algo, flat)
    given = read_flags(program, description, arguments, flat, optional=filed) | {"algo": algo}
    given.pop("config", None)
    return over_file(given, filed, first.config, flat)


def _finish(trainer: "Trainer", options: ResumeFlags) -> int:
    """Train up to the target, and say where the result is."""
    target = trainer.recipe.target_steps
    try:
        if not (options.steps or options.seconds) and target and trainer.steps >= target:
            notice(f"{options.run} has reached its {target:,} steps. To go on, give a larger --steps, or --seconds.")
        else:
            trainer.train(options.steps, seconds=options.seconds)
    finally:
        trainer.close()
    if options.progress:
        notice(f"Saved. Evaluate it with: {_eval_command(trainer.recipe, options.run)}")
    if options.json:
        facts = {"run_dir": options.run, "seed": trainer.recipe.seed, "engine": trainer.engine_name}
        facts["env_engine"] = trainer.env_engine
        print_json(trainer.metrics | facts)
    return 0


def _eval_command(recipe: "Recipe", run_dir: str) -> str:
    words = ["upswing", "eval", run_dir]
    if recipe.opponent:
        words += ["--opponent", recipe.opponent]
    if recipe.env is None or ":" in recipe.env:
        words += ["--env", recipe.env or "ENV"]
    return shlex.join([*words, *recipe.wrapper_flags()])


def _finish_seeds(runs: Sequence[RunFolder], folder: Path, options: ResumeFlags) -> int:
    from upswing.training.seeds import finish_runs, summarise

    flags = _agent_flags(options)
    jobs = {run: partial(_resume_seed, [str(run.path.absolute()), "--no-progress", *flags]) for run in runs}
    hint = shlex.join(["upswing", "resume", str(folder), *flags])
    finish_runs(jobs, steps=options.steps, progress=options.progress, resume_hint=hint)
    summary = summarise(runs, folder)
    if options.json:
        print_json(summary)
        return 0
    for row in summary["runs"]:
        scores = ", ".join(f"{name} {_shown(row.get(name))}" for name in summary["scores"] or ["return"])
        print(f"{row['run_dir']}: {scores} after {_shown(row['steps'])} steps")
    for name, spread in summary["scores"].items():
        print(f"Mean {name} {_shown(spread['mean'])}, std {_shown(spread['std'])} over {len(runs)} seeds.")
    print(f"Curves: {summary['picture']}")
    return 0


def _resume_seed(arguments: Sequence[str], _: object) -> int:
    return cli.main(["resume", *arguments])


def _require_seeds(runs: Sequence[RunFolder], folder: Path, env: str | None) -> None:
    from upswing.agents.recipe import Recipe

    if any(run.kind != "agent" or run.path.name != f"seed-{run.config.get('seed')}" for run in runs):
        raise ConfigError(f"{folder} holds runs, but is not one. Give one of them, such as {runs[0].path}.")
    if (recipe := Recipe.of(runs[0])).plays_env:
        recipe.env_to_use(env)  # Fails once here, not once for each seed.


def _agent_flags(options: ResumeFlags) -> list[str]:
    """The flags that were given, of those that only an agent's run takes."""
    flags = []
    for name in AGENTS_ONLY:
        if isinstance(value := getattr(options, name), tuple):
            flags += [flag_for(name), *value]
        elif value is not None:
            flags.append(f"{flag_for(name)}={value}")
    return flags


def _shown(number: float | None) -> str:
    return "unknown" if number is None else format_number(number)
