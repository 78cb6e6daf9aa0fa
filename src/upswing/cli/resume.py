"""`upswing resume`, and the end that it shares with `upswing train`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from upswing import cli
from upswing.base.errors import ConfigError
from upswing.base.progress import format_number, notice
from upswing.base.settings import option, validate
from upswing.cli.flags import flag_for, parse, print_json, required
from upswing.cli.objectives import objective_class
from upswing.runs.folder import RunFolder
from upswing.runs.plots import find_runs

if TYPE_CHECKING:
    from upswing import Trainer

DESCRIPTION = "Go on with a run of any kind from its last checkpoint, or with every seed in a folder of runs."
AGENTS_ONLY = "env", "algo", "wrappers", "data", "steps", "workers", "ray_address", "device"


@dataclass(frozen=True)
class Command:
    run: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")] = required("The run folder.")
    env: str | None = option(None, "The env again, if it was code or its name imports a module.")
    algo: str | None = option(None, "The objective again, as MODULE:CLASS, if it is your own.")
    wrappers: tuple[str, ...] | None = option(None, "The run's wrappers again, if any of them is your own.")
    data: str | None = option(None, "The run's recorded episodes again, if they have moved.")
    steps: int | None = option(None, "A new target, counting the steps already taken.", at_least=1)
    workers: int | None = option(None, "Another number of Ray workers, or 0 for none.", at_least=0)
    ray_address: str | None = option(None, "The Ray cluster for the workers; a run does not keep it.")
    device: str | None = option(None, "Another torch device.")
    progress: bool = option(True, "Show progress on standard error.")
    json: bool = option(False, "End with one line of JSON: the last metrics and the run folder.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing resume", DESCRIPTION, arguments, Command)
    runs, folder = find_runs([options.run]), Path(options.run)
    if runs[0].path != folder:
        _require_seeds(runs, folder, options.env)
        return finish_seeds(runs, folder, options)
    if runs[0].kind != "agent":
        return _resume_other(runs[0], options)

    from upswing import Trainer

    changes = {
        name: getattr(options, name) for name in ("wrappers", "data", "workers", "ray_address", "device", "progress")
    }
    objective = None if options.algo is None else objective_class(options.algo)
    return finish(Trainer.resume(folder, options.env, objective=objective, **changes), options)


def finish(trainer: "Trainer", options: Command) -> int:
    """Train up to the target, and say where the result is."""
    target = options.steps or trainer.recipe.target_steps
    try:
        if options.steps is None and target and trainer.steps >= target:
            notice(f"{options.run} has reached its {target:,} steps. To go on, give a larger --steps.")
        else:
            trainer.train(target)
    finally:
        trainer.close()
    env, facts = trainer.recipe.env or "", {"seed": trainer.recipe.seed, "engine": trainer.engine_name}
    if options.progress:
        again = [*(["--env", env or "ENV"] if ":" in env or not env else []), *trainer.recipe.wrapper_flags()]
        against = ["--opponent", "random"] if trainer.recipe.interface.takes_turns or trainer.recipe.league else []
        notice(f"Saved. Evaluate it with: {shlex.join(['upswing', 'eval', options.run, *against, *again])}")
    if options.json:
        print_json({**trainer.metrics, "run_dir": options.run, **facts})
    return 0


def finish_seeds(runs: Sequence[RunFolder], folder: Path, options: Command) -> int:
    from upswing.training.seeds import finish_runs, summarise

    flags = _given(options)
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


def _resume_other(run: RunFolder, options: Command) -> int:
    command = "text" if run.kind == "tune" else run.kind
    if flags := _given(options) or (options.json and ["--json"]):
        own = command if run.kind == "sweep" else f"{command} resume"
        raise ConfigError(
            f"{flags[0].partition('=')[0]} is for an agent's run. For this one, see: upswing {own} --help"
        )
    with run:
        return int(import_module(f"upswing.cli.{command}").resume(run))


def _given(options: Command) -> list[str]:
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
