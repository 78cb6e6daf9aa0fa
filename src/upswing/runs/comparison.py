"""Groups of runs, compared as Agarwal et al. (2021) advise: by interquartile means, with bootstrap intervals."""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upswing.base.errors import RunError, UpswingWarning
from upswing.runs.folder import CHECKPOINTS, CONFIG, RunFolder
from upswing.runs.plots import by_setting
from upswing.runs.storage import reading

RESAMPLES = 10_000

Group = dict[str, list[RunFolder]]  # Runs that differ only in their seed, by task.
FEW_RUNS, UNEQUAL_STEPS = 5, 1.1
OVERALL = "All tasks, each scaled from its lowest run (0) to its highest (1)"
Scores = dict[str, list[np.ndarray]]  # For each group, the scores on each of some tasks.


class Estimate(NamedTuple):
    """The interquartile mean, and its interval."""

    iqm: float
    low: float
    high: float


def iqm(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest quarter, rounded down."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def estimate(tasks: Sequence[np.ndarray], confidence: float, baseline: Sequence[np.ndarray] | None = None) -> Estimate:
    """Over the scores of all `tasks`, or its difference from that of `baseline`. Runs are drawn within each task."""
    rng = np.random.default_rng(0)

    def resampled(tasks: Sequence[np.ndarray]) -> np.ndarray:
        return iqm(np.concatenate([rng.choice(np.sort(scores), (RESAMPLES, len(scores))) for scores in tasks], 1))

    point, draws = iqm(np.concatenate(tasks)), resampled(tasks)
    if baseline is not None:
        point, draws = point - iqm(np.concatenate(baseline)), draws - resampled(baseline)
    return Estimate(float(point), *np.quantile(draws, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist())


def find_groups(paths: Sequence[str]) -> dict[str, Group]:
    """Each folder of runs is a group, unless it has runs with different settings on one task: then each setting is.

    Runs that are named one by one are taken together as one such folder.
    """
    folders: dict[str, dict[Path, RunFolder]] = defaultdict(dict)
    for path in map(Path, paths):
        if not (runs := _runs_in(path)):
            raise RunError(f"{path} {'holds no runs' if path.exists() else 'does not exist'}. Give a folder of runs.")
        folders["" if (path / CONFIG).exists() else str(path)] |= {run.path.resolve(): run for run in runs}
    groups: dict[str, Group] = {}
    for name, found in folders.items():
        settings = by_setting(list(found.values()))
        if name and len({task_of(runs[0]) for runs in settings.values()}) == len(settings):
            groups[name] = {task_of(runs[0]): runs for runs in settings.values()}
        else:
            groups |= {label: {task_of(runs[0]): runs} for label, runs in settings.items()}
    return groups


def task_of(run: RunFolder) -> str:
    if run.kind != "agent":
        return f"{run.kind} runs"
    env, arguments = run.config.get("env") or "an env with no name", run.config.get("env_kwargs")
    return f"{env} {json.dumps(arguments, sort_keys=True)}" if arguments else env


def last_values(run: RunFolder) -> dict[str, float]:
    """The last number that the run logged for each metric."""
    last: dict[str, float] = {}
    for line in run.each_metrics():
        last |= {name: value for name, value in line.items() if isinstance(value, int | float)}
    return last


def warn_if_unfair(groups: Mapping[str, Group], logged: Mapping[RunFolder, Mapping[str, float]]) -> None:
    for task in dict.fromkeys(task for group in groups.values() for task in group):
        steps = {run: logged[run].get("steps", 0) for group in groups.values() for run in group.get(task, ())}
        least, most = min(steps, key=steps.__getitem__), max(steps, key=steps.__getitem__)
        if steps[most] > UNEQUAL_STEPS * steps[least]:
            message = f"{least.path} has taken {steps[least]:,} steps and {most.path} {steps[most]:,}, so they do not"
            warnings.warn(f"{message} compare fairly.", UpswingWarning, stacklevel=2)
    if any(len(runs) < FEW_RUNS for group in groups.values() for runs in group.values()):
        message = f"With fewer than {FEW_RUNS} runs, a bootstrap interval is too narrow. Train more with --seeds."
        warnings.warn(message, UpswingWarning, stacklevel=2)


def tables_of(
    groups: Mapping[str, Group], scores: Mapping[RunFolder, float], confidence: float
) -> dict[str, list[dict[str, Any]]]:
    """A row for each group on each task, and under `OVERALL` if they share several. The first is the baseline."""
    tables: dict[str, Scores] = {}
    for name, group in groups.items():
        for task, runs in group.items():
            tables.setdefault(task, {})[name] = [np.array([scores[run] for run in runs])]
    shared = [table for table in tables.values() if len(table) == len(groups)]
    if len(shared) > 1:
        tables[OVERALL] = {name: [_scaled(table[name][0], table) for table in shared] for name in groups}
    return {task: _rows(table, confidence) for task, table in tables.items()}


def _scaled(scores: np.ndarray, table: Scores) -> np.ndarray:
    every = np.concatenate([tasks[0] for tasks in table.values()])
    return (scores - every.min()) / (np.ptp(every) or 1.0)


def _rows(table: Scores, confidence: float) -> list[dict[str, Any]]:
    rows, baseline = [], next(iter(table.values()))
    for name, tasks in table.items():
        scores = np.concatenate(tasks).tolist()
        row = {"name": name, "runs": len(scores), **_figures(tasks, confidence), "scores": scores}
        if tasks is not baseline:
            row["difference"] = _figures(tasks, confidence, baseline)
        rows.append(row)
    return rows


def _figures(tasks: list[np.ndarray], confidence: float, baseline: list[np.ndarray] | None = None) -> dict[str, Any]:
    """One run has no spread, and so no interval."""
    figures = estimate(tasks, confidence, baseline)._asdict()
    if any(len(scores) == 1 for scores in (*tasks, *(baseline or ()))):
        return figures | {"low": None, "high": None}
    return figures


def _runs_in(path: Path) -> list[RunFolder]:
    """Those at any depth. A sweep has no runs of its own."""
    with reading(path):
        if (path / CONFIG).exists():
            return [run for run in [RunFolder.open(path)] if run.kind != "sweep"]
        inside = sorted(path.iterdir()) if path.is_dir() else []
    return [
        run for each in inside if each.name != CHECKPOINTS and not each.name.startswith(".") for run in _runs_in(each)
    ]
