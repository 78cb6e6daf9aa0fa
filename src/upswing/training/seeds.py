"""Several seeds of one recipe, each an ordinary run in a process of its own."""

import dataclasses
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from upswing.agents.recipe import KIND, Recipe
from upswing.base.cores import usable_cores
from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.base.processes import Death, Job, Output, ProcessPool, Result
from upswing.base.progress import Progress, notice
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.metrics import METRICS, last_line
from upswing.runs.plots import PICTURE, plot
from upswing.runs.signals import HeldSignals

HEADLINES = "rating", "return", "eval_return"


def create_runs(recipe: Recipe, folder: Path, count: int) -> list[RunFolder]:
    """A run for each of `count` seeds from the recipe's on. All exist from the start, so a kill loses none."""
    require_unused(folder)
    runs = []
    for seed in range(recipe.seed, recipe.seed + count):
        config = dataclasses.replace(recipe, seed=seed).to_json()
        with RunFolder.create(folder / f"seed-{seed}", KIND, config) as run:
            runs.append(run)
    return runs


def finish_runs(jobs: Mapping[RunFolder, Job], *, steps: int | None, progress: bool, resume_hint: str) -> None:
    """Do each run's job, which gives an exit code, as many at a time as there are cores. `steps` is a new target.

    Sums depend on the number of threads, so each keeps as many as it would have alone.
    """
    latest = {run: last_line(run.path / METRICS) for run in jobs}
    waiting, failed = deque(jobs), []

    def count() -> tuple[int, int]:
        """The steps taken and those aimed at. Timed targets change, and a seed with none yet is like the others."""
        own = {run: steps or RunFolder.open(run.path).config["target_steps"] or 0 for run in jobs}
        targets = {run: target or max(own.values()) for run, target in own.items()}
        return sum(min(latest[run].get("steps", 0), targets[run]) for run in jobs), sum(targets.values())

    start, total = count()
    display = Progress(f"{len(jobs)} seeds", total, unit="steps", start=start, enabled=progress)
    with HeldSignals() as signals, display:
        with ProcessPool(usable_cores(), reuse=False, grace=None) as pool:  # Each saves before it ends.
            while (waiting or pool.is_busy) and not signals.received:
                while waiting and pool.has_room:
                    run = waiting.popleft()
                    pool.start(run, jobs[run])
                for run, event in pool.listen(timeout=0.2):
                    match event:
                        case Output(line):
                            notice(f"{run.path.name}: {line}")
                        case Result(code) if code:
                            failed.append(f"{run.path} (exit code {code})")
                        case Death(cause):
                            failed.append(f"{run.path} (its process {cause})")
                latest.update({run: last_line(run.path / METRICS) for run in jobs if run not in waiting})
                taken, display.total = count()
                if taken > start:
                    spreads = _spreads([*map(_scores, latest.values())])
                    display.update(taken, {name: spreads[name]["mean"] for name in HEADLINES if name in spreads})
        if signals.received:
            notice(f"To go on with all the seeds: {resume_hint}")
    if failed:
        message = f"{len(failed)} of {len(jobs)} seeds stopped early, for the reasons above: {', '.join(failed)}."
        raise GuardError(Finding("seed-failed", message))


def summarise(runs: Sequence[RunFolder], folder: Path) -> dict[str, Any]:
    """Draw the runs together, and give each one's last scores, with their means and sample deviations.

    `mean` and `std` are the training return's, and `scores` has them for every score by name.
    """
    rows, scores = [], []
    for run in runs:
        latest = {name: value for line in run.each_metrics() for name, value in line.items()}
        scores.append(_scores(latest))
        facts = {"run_dir": str(run.path), "seed": run.config["seed"], "steps": latest.get("steps"), "return": None}
        rows.append(facts | scores[-1])
    spreads = _spreads(scores)
    return {
        **spreads.get("return", {"mean": None, "std": None}),
        "scores": spreads,
        "runs": rows,
        "run_dir": str(folder),
        "picture": str(plot([run.path for run in runs], folder / PICTURE)),
    }


def _scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The headlines, then each policy's return, or each seat's where one policy plays them all."""
    sides = [name for name in metrics if name.endswith("/return") and not name.startswith(("info/", "objective/"))]
    sides = sides or [name for name in metrics if name.startswith("return/")]
    return {name: metrics[name] for name in (*HEADLINES, *sides) if metrics.get(name) is not None}


def _spreads(scores: Sequence[Mapping[str, float]]) -> dict[str, dict[str, Any]]:
    names = dict.fromkeys(name for each in scores for name in each)
    columns = {name: [each[name] for each in scores if name in each] for name in names}
    return {
        name: {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
        for name, values in columns.items()
    }
