"""`upswing compare`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import tyro

from upswing.base.errors import RunError, UpswingWarning
from upswing.base.progress import format_number
from upswing.base.settings import option, validate
from upswing.cli.flags import parse, print_json, required
from upswing.runs.comparison import Group, estimate, find_groups
from upswing.runs.folder import RunFolder

DESCRIPTION = "Compare groups of runs by the interquartile means of their final scores, with bootstrap intervals."
USUAL_METRICS = "return", "eval_return", "reward"
FEW_RUNS, UNEQUAL_STEPS = 5, 1.1
OVERALL = "All tasks, each scaled from its lowest run (0) to its highest (1)"

Scores = dict[str, list[np.ndarray]]  # For each group, the scores on each of some tasks.


@dataclass(frozen=True)
class Command:
    groups: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="GROUP...")] = required(
        "Folders of runs. The others are set against the first."
    )
    metric: str | None = option(None, "The logged metric whose last value is a run's score; return by default.")
    episodes: int | None = option(None, "Score each run by playing this many greedy episodes instead.", at_least=1)
    env: str | None = option(None, "With --episodes, the env again, if it was code or its name imports a module.")
    confidence: float = option(0.95, "The level of the intervals.", above=0, below=1)
    json: bool = option(False, "Print the result as one line of JSON.")

    def __post_init__(self) -> None:
        validate(self)


def main(arguments: Sequence[str]) -> int:
    (options,) = parse("upswing compare", DESCRIPTION, arguments, Command)
    groups = find_groups(options.groups)
    logged = {run: _last_values(run) for group in groups.values() for runs in group.values() for run in runs}
    common = (name for name in USUAL_METRICS if all(name in last for last in logged.values()))
    metric = "greedy return" if options.episodes else options.metric or next(common, USUAL_METRICS[0])
    scores = {run: _score(run, last, metric, options) for run, last in logged.items()}

    tables: dict[str, Scores] = {}
    for name, group in groups.items():
        for task, runs in group.items():
            tables.setdefault(task, {})[name] = [np.array([scores[run] for run in runs])]
    _warn_if_unfair(groups, logged)
    if len(shared := [table for table in tables.values() if len(table) == len(groups)]) > 1:
        tables[OVERALL] = {name: [_scaled(table[name][0], table) for table in shared] for name in groups}

    rows = {task: _rows(table, options.confidence) for task, table in tables.items()}
    if options.json:
        listed = [{"task": "all" if task == OVERALL else task, **row} for task, own in rows.items() for row in own]
        print_json({"metric": metric, "confidence": options.confidence, "groups": listed})
    else:
        print("\n\n".join(_table(f"{task}: {metric}", own, options.confidence) for task, own in rows.items()))
    return 0


def _last_values(run: RunFolder) -> dict[str, float]:
    last: dict[str, float] = {}
    for line in run.each_metrics():
        last |= {name: value for name, value in line.items() if isinstance(value, int | float)}
    return last


def _score(run: RunFolder, last: Mapping[str, float], metric: str, options: Command) -> float:
    if options.episodes:
        from upswing import evaluate, load
        from upswing.agents.recipe import Recipe

        env, arguments = (recipe := Recipe.of(run)).env_to_use(options.env)
        return evaluate(
            load(run.path), env, episodes=options.episodes, env_kwargs=arguments, opponent=recipe.opponent
        ).mean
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


def _warn_if_unfair(groups: Mapping[str, Group], logged: Mapping[RunFolder, Mapping[str, float]]) -> None:
    for task in dict.fromkeys(task for group in groups.values() for task in group):
        steps = {run: logged[run].get("steps", 0) for group in groups.values() for run in group.get(task, ())}
        least, most = min(steps, key=steps.__getitem__), max(steps, key=steps.__getitem__)
        if steps[most] > UNEQUAL_STEPS * steps[least]:
            message = f"{least.path} has taken {steps[least]:,} steps and {most.path} {steps[most]:,}, so they do not"
            warnings.warn(f"{message} compare fairly.", UpswingWarning, stacklevel=2)
    if any(len(runs) < FEW_RUNS for group in groups.values() for runs in group.values()):
        message = f"With fewer than {FEW_RUNS} runs, a bootstrap interval is too narrow. Train more with --seeds."
        warnings.warn(message, UpswingWarning, stacklevel=2)


def _scaled(scores: np.ndarray, table: Scores) -> np.ndarray:
    every = np.concatenate([tasks[0] for tasks in table.values()])
    return (scores - every.min()) / (np.ptp(every) or 1.0)


def _rows(table: Scores, confidence: float) -> list[dict[str, Any]]:
    """One run has no spread, and so no interval."""
    rows, baseline = [], next(iter(table.values()))
    for name, tasks in table.items():
        scores, alone = np.concatenate(tasks).tolist(), min(map(len, tasks)) == 1
        row = {"name": name, "runs": len(scores), **estimate(tasks, confidence)._asdict(), "scores": scores}
        rows.append(row | {"low": None, "high": None} if alone else row)
        if tasks is not baseline:
            gap = estimate(tasks, confidence, baseline)._asdict()
            rows[-1]["difference"] = gap | {"low": None, "high": None} if alone or rows[0]["low"] is None else gap
    return rows


def _table(title: str, rows: Sequence[Mapping[str, Any]], confidence: float) -> str:
    interval = f"{100 * confidence:g}% interval"
    cells = [["group", "runs", "IQM", interval, *["against the first", interval] * (len(rows) > 1)]]
    for row in rows:
        gap = _cells(row["difference"], "+") if "difference" in row else ["", ""] * (len(rows) > 1)
        cells.append([row["name"], str(row["runs"]), *_cells(row), *gap])
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["   ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in cells]
    return "\n".join([title, *lines])


def _cells(figures: Mapping[str, Any], plus: str = "") -> list[str]:
    def shown(key: str) -> str:
        return plus * (figures[key] > 0) + format_number(figures[key])

    return [shown("iqm"), "none" if figures["low"] is None else f"{shown('low')} to {shown('high')}"]
