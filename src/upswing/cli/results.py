"""The commands that read what runs have logged: `upswing plot` and `upswing compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import tyro

import upswing as up
from upswing.base.errors import RunError
from upswing.base.progress import format_number
from upswing.base.settings import option
from upswing.cli.flags import parse, print_json, required
from upswing.runs import plots
from upswing.runs.comparison import OVERALL, find_groups, last_values, tables_of, warn_if_unfair
from upswing.runs.folder import RunFolder

USUAL_METRICS = "return", "eval_return", "reward"


@dataclass(frozen=True)
class PlotFlags:
    runs: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="RUN...")] = required(
        "Run folders, or folders of runs."
    )
    out: str | None = option(None, "A .png or .svg file; by default curves.png, in the folder if only one is given.")
    metrics: tuple[str, ...] | None = option(None, "The metrics to draw, in place of the usual ones.")
    json: bool = option(False, "Print the picture's path as one line of JSON.")


def plot(arguments: Sequence[str]) -> int:
    description = (
        "Draw learning curves and health metrics. Runs that differ only in their seed share a line and a band."
    )
    (options,) = parse("upswing plot", description, arguments, PlotFlags)
    out = options.out or Path(options.runs[0] if len(options.runs) == 1 else "", plots.PICTURE)
    path = plots.plot(options.runs, out, metrics=options.metrics)
    if options.json:
        print_json({"picture": str(path)})
    else:
        print(path)
    return 0


@dataclass(frozen=True)
class CompareFlags:
    groups: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="GROUP...")] = required(
        "Folders of runs. The others are set against the first."
    )
    metric: str | None = option(None, "The logged metric whose last value is a run's score; return by default.")
    episodes: int | None = option(None, "Score each run by playing this many greedy episodes instead.", at_least=1)
    env: str | None = option(None, "With --episodes, the env again, if it was code or its name imports a module.")
    confidence: float = option(0.95, "The level of the intervals.", above=0, below=1)
    json: bool = option(False, "Print the result as one line of JSON.")


def compare(arguments: Sequence[str]) -> int:
    description = "Compare groups of runs by the interquartile means of their final scores, with bootstrap intervals."
    (options,) = parse("upswing compare", description, arguments, CompareFlags)
    groups = find_groups(options.groups)
    logged = {run: last_values(run) for group in groups.values() for runs in group.values() for run in runs}
    common = (name for name in USUAL_METRICS if all(name in last for last in logged.values()))
    metric = "greedy return" if options.episodes else options.metric or next(common, USUAL_METRICS[0])
    scores = {run: _score(run, last, metric, options) for run, last in logged.items()}
    warn_if_unfair(groups, logged)
    tables = tables_of(groups, scores, options.confidence)
    if options.json:
        listed = [{"task": "all" if task == OVERALL else task, **row} for task, rows in tables.items() for row in rows]
        print_json({"metric": metric, "confidence": options.confidence, "groups": listed})
    else:
        print("\n\n".join(_table(f"{task}: {metric}", rows, options.confidence) for task, rows in tables.items()))
    return 0


def _score(run: RunFolder, last: Mapping[str, float], metric: str, options: CompareFlags) -> float:
    if options.episodes:
        from upswing.agents.recipe import Recipe

        recipe, agent = Recipe.of(run), up.load(run.path)
        env, arguments = recipe.env_to_use(options.env)
        return up.evaluate(agent, env, episodes=options.episodes, env_kwargs=arguments, opponent=recipe.opponent).mean
    if metric == "return" and not options.metric and _is_game(run):
        raise RunError(
            f"{run.path} plays against itself, so its return says nothing of its strength. "
            "Give --episodes N to play a random opponent, or use upswing match."
        )
    if metric not in last:
        hint = (
            f"Give --episodes N to play it, or a --metric: {', '.join(sorted(last))}." if last else "Resume it first."
        )
        raise RunError(f"{run.path} has logged no {metric!r}. {hint}")
    return last[metric]


def _is_game(run: RunFolder) -> bool:
    return bool(run.config.get("league") or run.config.get("interface", {}).get("takes_turns"))


def _table(title: str, rows: Sequence[Mapping[str, Any]], confidence: float) -> str:
    interval = f"{100 * confidence:g}% interval"
    cells = [["group", "runs", "IQM", interval]]
    if len(rows) > 1:
        cells[0] += ["against the first", interval]
    for row in rows:
        cells.append([row["name"], str(row["runs"]), *_cells(row)])
        if "difference" in row:
            cells[-1] += _cells(row["difference"], signed=True)
    first, *widths = (max(map(len, column)) for column in zip_longest(*cells, fillvalue=""))
    lines = ["   ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in cells]
    return "\n".join([title, *lines])


def _cells(figures: Mapping[str, Any], *, signed: bool = False) -> list[str]:
    def shown(key: str) -> str:
        text = format_number(figures[key])
        return f"+{text}" if signed and figures[key] > 0 else text

    return [shown("iqm"), "none" if figures["low"] is None else f"{shown('low')} to {shown('high')}"]
