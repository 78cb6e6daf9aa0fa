"""Several seeds of one recipe, each an ordinary run in a process of its own."""

import dataclasses
import os
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from upswing.base.cores import usable_cores
from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.base.progress import Progress, notice
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.plots import PICTURE, plot
from upswing.runs.recipe import Recipe
from upswing.runs.signals import HeldSignals


def create_runs(recipe: Recipe, folder: Path, count: int) -> list[RunFolder]:
    """A run for each of `count` seeds from the recipe's on. All exist from the start, so a kill loses none."""
    require_unused(folder)
    runs = []
    for seed in range(recipe.seed, recipe.seed + count):
        runs.append(
            RunFolder.create(folder / f"seed-{seed}", "agent", dataclasses.replace(recipe, seed=seed).to_json())
        )
        runs[-1].release()
    return runs


def finish_runs(runs: Sequence[RunFolder], flags: Sequence[str], *, progress: bool) -> None:
    """`upswing resume` each run with `flags`, as many at a time as there are cores.

    Sums depend on the number of threads, so each run keeps as many as it would have alone. They sleep when they wait.
    """
    cores, environment = usable_cores(), {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    waiting, failed = deque(runs), []
    running: dict[subprocess.Popen[bytes], RunFolder] = {}
    with HeldSignals() as signals, Progress("training", len(runs), unit="seeds", enabled=progress) as display:
        try:
            while (waiting or running) and not signals.received:
                if waiting and len(running) < cores:
                    run = waiting.popleft()
                    command = [sys.executable, "-m", "upswing", "resume", str(run.path.absolute()), "--no-progress"]
                    running[subprocess.Popen([*command, *flags], env=environment)] = run
                for process in [process for process in running if process.poll() is not None]:
                    run = running.pop(process)
                    failed += [str(run.path)] if process.returncode else []
                display.update(len(runs) - len(waiting) - len(running), {})
                time.sleep(0.1)
        finally:
            for process in running:
                process.terminate()
            for process in running:
                process.wait()
        if signals.received:
            notice(f"To go on with all the seeds: upswing resume {runs[0].path.parent}")
    if failed:
        message = f"{len(failed)} of {len(runs)} seeds stopped early, for the reasons above: {', '.join(failed)}."
        raise GuardError(Finding("seed-failed", message))


def summarise(runs: Sequence[RunFolder], folder: Path) -> dict[str, Any]:
    """Draw the runs together, and give each one's last training return, with their mean and sample deviation."""
    rows = []
    for run in runs:
        last = next(iter(deque(run.each_metrics(), 1)), {})
        figures = {name: last.get(name) for name in ("steps", "return")}
        rows.append({"run_dir": str(run.path), "seed": run.config["seed"], **figures})
    returns = [row["return"] for row in rows if row["return"] is not None]
    return {
        "mean": statistics.fmean(returns) if returns else None,
        "std": statistics.stdev(returns) if len(returns) > 1 else None,
        "runs": rows,
        "run_dir": str(folder),
        "picture": str(plot([run.path for run in runs], folder / PICTURE)),
    }
