"""`upswing sweep`."""

import shlex
import typing
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upswing.base.cores import usable_cores
from upswing.base.errors import ConfigError, RunError
from upswing.base.extras import require
from upswing.base.processes import Job, ProcessPool
from upswing.base.progress import format_number, notice
from upswing.base.settings import hint, option
from upswing.cli import settings as shared
from upswing.cli.configs import as_toml, read_table, settings_of
from upswing.cli.flags import names_in, print_json
from upswing.cli.objectives import objective_class
from upswing.runs.folder import CONFIG, RunFolder, fresh_path, require_unused
from upswing.runs.json_values import decode, encode
from upswing.runs.lifecycle import seed_or_drawn
from upswing.runs.signals import sigterm_as_exit
from upswing.runs.storage import write_bytes
from upswing.training.sweeps.picture import draw_sweep
from upswing.training.sweeps.search import FRESH_SEEDS, Finalist, Search, require_optuna
from upswing.training.sweeps.space import Axis, read_axis, stock_space
from upswing.training.sweeps.trial import TrialPlan

DESCRIPTION = (
    "Search for good settings, confirm the best on fresh seeds, and write them to best.toml. It takes the flags of "
    "upswing train, and a setting that is given is held fixed. The same command goes on with a sweep that stopped."
)
GRACE = 2.0  # Seconds that a trial has to end by itself.
BEST, PICTURE = "best.toml", "sweep.png"
CONDUCT = "trials", "finalists", "seeds", "prune", "jobs", "progress", "json"  # These may change when a sweep goes on.
UNSEARCHABLE = *CONDUCT, "env", "algo", "steps", "seed", "run_dir", "space", "data"


@dataclass(frozen=True)
class Command(shared.Command):
    trials: int = option(50, "Settings to try, each for up to --steps.", at_least=1, below=FRESH_SEEDS)
    space: str | Mapping[str, Any] | None = option(None, "A TOML file of what to search, in place of the stock space.")
    finalists: int = option(3, "How many of the best trials are trained again on fresh seeds.", at_least=1)
    seeds: int = option(3, "Fresh seeds for each of them.", at_least=1)
    prune: bool = option(True, "Stop a trial that is behind the median.")
    jobs: int | None = option(None, "Trials to run at once; by default one for each core.", at_least=1)
    run_dir: str | None = option(None, "A folder for the sweep; by default a new one under runs/.")


def main(arguments: Sequence[str]) -> int:
    given = shared.gather("upswing sweep", DESCRIPTION, arguments, Command)
    command, objective, _, options = shared.resolve(given, Command)
    if command.env is None:
        raise ConfigError("A sweep scores each trial by playing it, so give the env beside --data.")
    fixed = {name: value for name, value in given.items() if name not in (*CONDUCT, "run_dir", "space", "seed")}
    if command.space is None:
        # A run's config has every setting, so it is only where the search starts.
        stock = stock_space(objective)
        held = names_in(arguments) if stock.keys() <= fixed.keys() else fixed
        space = {name: axis for name, axis in stock.items() if name not in held}
    else:
        space = dict(command.space) if isinstance(command.space, Mapping) else read_table(Path(command.space))
        space = {name.replace("-", "_"): axis for name, axis in space.get("space", space).items()}
    config = {
        "settings": encode(fixed | {"env": command.env, "steps": command.steps}),
        "space": space,
        "inherits_preset": True,
        "own_space": command.space is not None,
        "conduct": {name: getattr(command, name) for name in CONDUCT[:-2]},
    }
    folder = Path(command.run_dir or fresh_path(f"sweep-{command.env}"))
    if (folder / CONFIG).exists() and (run := RunFolder.open(folder)).kind == "sweep":
        _require_same(run, config | ({} if options.seed is None else {"seed": options.seed}))
        conduct = run.config["conduct"] | {name: given[name] for name in CONDUCT if name in given}
        return _finish(run.config | {"conduct": conduct}, folder, run)
    require_unused(folder)
    config |= {"seed": seed_or_drawn(options.seed)}
    return _finish(
        config | {"conduct": config["conduct"] | {"progress": command.progress, "json": command.json}}, folder
    )


def resume(run: RunFolder) -> int:
    """For `upswing resume`."""
    if again := shared.trusting_flags(decode(run.config["settings"])):
        raise RunError(
            f"This sweep runs code ({shlex.join(again)}), and a file alone never makes Upswing import it. "
            f"Give the command that began it again, with --run-dir {shlex.quote(str(run.path))}."
        )
    return _finish(run.config, run.path, run)


def _finish(config: Mapping[str, Any], folder: Path, run: RunFolder | None = None) -> int:
    require_optuna()
    require("tomli_w", extra="sweep", purpose="A sweep")
    start = _starting_settings(config)
    command = Command(**{name: value for name, value in config["conduct"].items() if name in CONDUCT})
    space = _read_space(config["space"], start)
    config = {**config, "conduct": {name: getattr(command, name) for name in CONDUCT[:-2]}}

    def plan_for(settings: Mapping[str, Any]) -> TrialPlan:
        chosen, *parts = shared.resolve(start | _checked(settings, start), Command)
        return TrialPlan(start["env"], *parts, chosen.steps)  # type: ignore[arg-type, call-arg]

    cores = usable_cores()
    jobs = command.jobs or min(cores, max(command.trials, (command.finalists + 1) * command.seeds))

    def job_for(settings: Mapping[str, Any], seed: int) -> Job:
        return plan_for(settings).job(seed, threads=max(1, cores // jobs))

    with sigterm_as_exit(), ProcessPool(jobs, reuse=True, grace=GRACE) as pool:
        # Bad input is found once, and before there is a folder.
        with closing(plan_for({}).trainer(config["seed"], progress=command.progress)) as trainer:
            usual = settings_of(trainer.recipe)
        run = run or RunFolder.create(folder, "sweep", config)
        try:
            run.update_config(config)
            if command.progress:
                notice(f"Searching {', '.join(space)}, {jobs} at a time. Seed: {config['seed']}.")
            search = Search(run, space, job_for, pool, prune=command.prune, progress=command.progress)
            search.search(command.trials)
            finalists = search.confirm(command.finalists, command.seeds)
            # With a space of the user's own, the answer is to come from it.
            best = next(each for each in finalists if each.trial is not None or not config["own_space"])
            found = _checked(best.settings, start) or {name: usual[name] for name in space}
            write_bytes(folder / BEST, as_toml(start | found, _comment(best, search)).encode())
            draw_sweep(search, space, finalists, best, folder / PICTURE)
        except (KeyboardInterrupt, SystemExit):
            notice(f"The trials that ended are kept. To go on, give the same command with --run-dir {folder}")
            raise
        finally:
            run.release()
    _report(search, finalists, best._replace(settings=found), folder, start, as_json=command.json)
    return 0


def _starting_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """In a sweep that does not say otherwise, an objective of another class than the preset's took nothing from it."""
    start = decode(config["settings"])
    if config.get("inherits_preset") or start["algo"] == ("awr" if start.get("data") else "ppo"):
        return dict(start)
    kind, fields = objective_class(start["algo"]), shared.flags_for(start, Command).fields
    defaults = {name: field.default for name, field in fields.items() if field.owner is kind and field.kind}
    return defaults | ({} if start.get("data") else {"rollout_steps": kind.default_rollout_steps}) | dict(start)


def _read_space(written: Mapping[str, Any], start: Mapping[str, Any]) -> dict[str, Axis]:
    if not written:
        raise ConfigError("There is nothing to search: the space is empty, or every setting in it was given.")
    fields, space = shared.flags_for(start, Command).fields, {}
    for name, axis in written.items():
        if name in UNSEARCHABLE:
            raise ConfigError(f"{name} cannot be searched, since trials would not compare. Run a sweep for each.")
        kind = hint(fields[name].owner, fields[name].field.name) if name in fields else None
        space[name] = read_axis(f"{name} in the space", axis, whole=int in (kind, *typing.get_args(kind)))
        for example in space[name].examples:
            _checked({name: example}, start)
    return space


def _checked(settings: Mapping[str, Any], start: Mapping[str, Any]) -> dict[str, Any]:
    return shared.from_file(settings, "the space", shared.flags_for(start, Command), start["algo"])


def _require_same(run: RunFolder, config: Mapping[str, Any]) -> None:
    ours, theirs = (each["settings"] | {"seed": each.get("seed", run.config["seed"])} for each in (config, run.config))
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name):
            had = f"{name} = {theirs[name]}" if name in theirs else f"no {name} given"
            raise RunError(f"{run.path} holds a sweep with {had}, and trials must compare. Choose another folder.")
    if config["space"] != run.config["space"]:
        raise RunError(f"{run.path} holds a sweep of another space. Choose another folder.")


def _comment(best: Finalist, search: Search) -> str:
    what = "No trial beat the starting settings" if best.trial is None else f"Trial {best.trial}"
    return f"{what}, in a sweep of {len(search.trials)}. Scores on fresh seeds: {_listed(best.scores)}."


def _report(
    search: Search, finalists: list[Finalist], best: Finalist, folder: Path, start: Mapping[str, Any], *, as_json: bool
) -> None:
    counts = {state: search.count(state) for state in ("complete", "pruned", "failed")}
    if as_json:
        rows = [
            {"trial": each.trial, "mean": each.mean, "scores": each.scores, "in_search": each.found}
            for each in finalists
        ]
        files = {"run_dir": str(folder), "config": str(folder / BEST), "picture": str(folder / PICTURE)}
        result = {"trial": best.trial, "mean": best.mean, "settings": encode(dict(best.settings)), "finalists": rows}
        print_json(result | {"trials": len(search.trials), **counts, **files})
        return
    print(f"{len(search.trials)} trials: {', '.join(f'{count} {state}' for state, count in counts.items())}.")
    if failed := [line for line in search.trials if line["state"] == "failed"]:
        print(f"Trial {failed[0]['trial']} was the first to fail: {failed[0]['error']}")
    print(f"\n{'':<12}{'in search':>10}{'fresh mean':>12}   each fresh seed")
    for each in finalists:
        found = "" if each.found is None else format_number(each.found)
        print(f"{each.name:<12}{found:>10}{_listed([each.mean]):>12}   {_listed(each.scores)}")
    print(f"\nBest ({best.name}): {', '.join(f'{name} = {value}' for name, value in best.settings.items())}")
    print(f"Picture: {folder / PICTURE}")
    again = ["upswing", "train", "--config", str(folder / BEST)]
    print(f"Train it with: {shlex.join([*again, *shared.trusting_flags(start)])}")


def _listed(scores: Sequence[float | None]) -> str:
    return ", ".join("failed" if score is None else format_number(score) for score in scores)
