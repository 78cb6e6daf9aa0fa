"""A whole sweep: from its settings to its folder, with the best settings and a picture in it."""

import shlex
import typing
from collections.abc import Container, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from upswing.base.cores import usable_cores
from upswing.base.errors import ConfigError, RunError
from upswing.base.imports import require
from upswing.base.processes import Job, ProcessPool
from upswing.base.progress import format_number, notice
from upswing.base.settings import hint, option
from upswing.runs.folder import CONFIG, RunFolder, fresh_path, require_unused
from upswing.runs.json_values import decode, encode
from upswing.runs.lifecycle import seed_or_drawn
from upswing.runs.signals import sigterm_as_exit
from upswing.runs.storage import write_bytes
from upswing.training.config_files import as_toml, read_table, settings_of
from upswing.training.settings import (
    CommandSettings,
    flat_settings,
    from_file,
    resolve,
    trusting_flags,
)
from upswing.training.sweeps.earlier import starting_settings
from upswing.training.sweeps.picture import draw_sweep
from upswing.training.sweeps.search import FRESH_SEEDS, Finalist, Line, Search, require_optuna
from upswing.training.sweeps.space import Axis, read_axis, stock_space
from upswing.training.sweeps.trial import TrialPlan

GRACE = 2.0  # Seconds that a trial has to end by itself.
BEST, PICTURE = "best.toml", "sweep.png"
EFFORT = "trials", "finalists", "seeds", "prune", "jobs"  # These may change when a sweep goes on.
NOT_OF_TRIALS = *EFFORT, "progress", "json", "seed", "run_dir", "space"
UNSEARCHABLE = *NOT_OF_TRIALS, "env", "algo", "steps", "data"


@dataclass(frozen=True)
class SweepSettings(CommandSettings):
    trials: int = option(50, "Settings to try, each for up to --steps.", at_least=1, below=FRESH_SEEDS)
    space: str | Mapping[str, Any] | None = option(None, "A TOML file of what to search, in place of the stock space.")
    finalists: int = option(3, "How many of the best trials are trained again on fresh seeds.", at_least=1)
    seeds: int = option(3, "Fresh seeds for each of them.", at_least=1)
    prune: bool = option(True, "Stop a trial that is behind the median.")
    jobs: int | None = option(None, "Trials to run at once; by default one for each core.", at_least=1)
    run_dir: str | None = option(None, "A folder for the sweep; by default a new one under runs/.")


class SweepResult(NamedTuple):
    """`finalists` are best first. `best` has the winner's value of each setting that was searched."""

    folder: Path
    start: Mapping[str, Any]
    trials: list[Line]
    finalists: list[Finalist]
    best: dict[str, Any]


def run_sweep(given: Mapping[str, Any], as_flags: Container[str]) -> SweepResult:
    """Begin a sweep, or go on with the one in its folder. `as_flags` names the settings that came from no file."""
    own, objective, _, options = resolve(given, SweepSettings)
    if own.env is None:
        raise ConfigError("A sweep scores each trial by playing it, so give the env beside --data.")
    fixed = {name: value for name, value in given.items() if name not in NOT_OF_TRIALS}
    if own.space is None:
        stock = stock_space(objective)
        # A run's config has every setting, so it is only where the search starts.
        held = as_flags if stock.keys() <= fixed.keys() else fixed
        space = {name: axis for name, axis in stock.items() if name not in held}
    else:
        space = dict(own.space) if isinstance(own.space, Mapping) else read_table(Path(own.space))
        space = {name.replace("-", "_"): axis for name, axis in space.get("space", space).items()}
    config = {"settings": encode(fixed | {"env": own.env, "steps": own.steps}), "space": space}

    folder = Path(own.run_dir or fresh_path(f"sweep-{own.env}"))
    if (folder / CONFIG).exists() and (run := RunFolder.open(folder)).kind == "sweep":
        _require_same(run, config, options.seed)
        effort = run.config["conduct"] | {name: given[name] for name in EFFORT if name in given}
        return _run(run.config | {"conduct": effort}, folder, run, progress=own.progress)
    require_unused(folder)
    effort = {name: getattr(own, name) for name in EFFORT}
    config |= {"conduct": effort, "seed": seed_or_drawn(options.seed), "inherits_preset": True}
    return _run(config, folder, None, progress=own.progress)


def resume_sweep(run: RunFolder) -> SweepResult:
    if again := trusting_flags(decode(run.config["settings"])):
        raise RunError(
            f"This sweep runs code ({shlex.join(again)}), and a file alone never makes Upswing import it. "
            f"Give the command that began it again, with --run-dir {shlex.quote(str(run.path))}."
        )
    return _run(run.config, run.path, run, progress=True)


def listed(scores: Sequence[float | None]) -> str:
    return ", ".join("failed" if score is None else format_number(score) for score in scores)


def _run(config: Mapping[str, Any], folder: Path, run: RunFolder | None, *, progress: bool) -> SweepResult:
    require_optuna()
    require("tomli_w", extra="sweep", purpose="A sweep")
    start = starting_settings(config)
    space = _read_space(config["space"], start)
    effort = SweepSettings(**{name: value for name, value in config["conduct"].items() if name in EFFORT})
    cores = usable_cores()
    jobs = effort.jobs or min(cores, max(effort.trials, (effort.finalists + 1) * effort.seeds))

    def plan_for(settings: Mapping[str, Any]) -> TrialPlan:
        tried = _checked(settings, start)
        base = starting_settings(config, talks=True) if tried.get("comm") else start
        own, objective, network, options = resolve(base | tried, SweepSettings)
        return TrialPlan(start["env"], objective, network, options, own.steps)

    def job_for(settings: Mapping[str, Any], seed: int) -> Job:
        return plan_for(settings).job(seed, threads=max(1, cores // jobs))

    with sigterm_as_exit(), ProcessPool(jobs, reuse=True, grace=GRACE) as pool:
        # Bad input is found once, and before there is a folder.
        with closing(plan_for({}).trainer(config["seed"], progress=progress)) as trainer:
            if trainer.recipe.open:  # The first update shows what the recipe chooses.
                trainer.train(start["steps"], callback=lambda _: True)
            at_start = {name: value for name, value in settings_of(trainer.recipe).items() if name in space}
        with run or RunFolder.create(folder, "sweep", config) as run:
            try:
                run.update_config(config)
                if progress:
                    notice(f"Searching {', '.join(space)}, {jobs} at a time. Seed: {config['seed']}.")
                search = Search(run, space, job_for, pool, prune=effort.prune, progress=progress)
                search.search(effort.trials)
                finalists = search.confirm(effort.finalists, effort.seeds)
                winner = finalists[0]
                best = at_start if winner.trial is None else _checked(winner.settings, start)
                write_bytes(folder / BEST, as_toml(start | best, _comment(winner, search)).encode())
                draw_sweep(search, space, finalists, folder / PICTURE)
            except (KeyboardInterrupt, SystemExit):
                notice(f"The trials that ended are kept. To go on, give the same command with --run-dir {folder}")
                raise
    return SweepResult(folder, start, search.trials, finalists, best)


def _read_space(written: Mapping[str, Any], start: Mapping[str, Any]) -> dict[str, Axis]:
    if not written:
        raise ConfigError("There is nothing to search: the space is empty, or every setting in it was given.")
    fields, space = flat_settings(start["algo"], SweepSettings).fields, {}
    for name, axis in written.items():
        if name in UNSEARCHABLE:
            raise ConfigError(f"{name} cannot be searched, since trials would not compare. Run a sweep for each.")
        kind = hint(fields[name].owner, fields[name].field.name) if name in fields else None
        space[name] = read_axis(f"{name} in the space", axis, whole=int in (kind, *typing.get_args(kind)))
        for example in space[name].examples:
            _checked({name: example}, start)
    return space


def _checked(settings: Mapping[str, Any], start: Mapping[str, Any]) -> dict[str, Any]:
    return from_file(settings, "the space", flat_settings(start["algo"], SweepSettings), start["algo"])


def _require_same(run: RunFolder, config: Mapping[str, Any], seed: int | None) -> None:
    ours = config["settings"] | {"seed": run.config["seed"] if seed is None else seed}
    theirs = run.config["settings"] | {"seed": run.config["seed"]}
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name):
            had = f"{name} = {theirs[name]}" if name in theirs else f"no {name} given"
            raise RunError(f"{run.path} holds a sweep with {had}, and trials must compare. Choose another folder.")
    if config["space"] != run.config["space"]:
        raise RunError(f"{run.path} holds a sweep of another space. Choose another folder.")


def _comment(winner: Finalist, search: Search) -> str:
    what = "No trial beat the starting settings" if winner.trial is None else f"Trial {winner.trial}"
    return f"{what}, in a sweep of {len(search.trials)}. Scores on fresh seeds: {listed(winner.scores)}."
