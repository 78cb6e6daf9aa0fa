"""Groups of runs, compared as Agarwal et al. (2021) advise: by interquartile means, with bootstrap intervals."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upswing.base.errors import RunError
from upswing.runs.folder import CHECKPOINTS, CONFIG, RunFolder
from upswing.runs.plots import by_setting
from upswing.runs.storage import reading

RESAMPLES = 10_000

Group = dict[str, list[RunFolder]]  # Runs that differ only in their seed, by task.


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


def _runs_in(path: Path) -> list[RunFolder]:
    """Those at any depth. A sweep has no runs of its own."""
    with reading(path):
        if (path / CONFIG).exists():
            return [run for run in [RunFolder.open(path)] if run.kind != "sweep"]
        inside = sorted(path.iterdir()) if path.is_dir() else []
    return [
        run for each in inside if each.name != CHECKPOINTS and not each.name.startswith(".") for run in _runs_in(each)
    ]
