"""Several seeds of one recipe, each an ordinary run in a process of its own."""

import dataclasses
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from upswing.base.cores import usable_cores
from upswing.base.errors import GuardError
from upswing.base.findings import Finding
from upswing.base.progress import Progress, notice
from upswing.runs.folder import RunFolder, require_unused
from upswing.runs.metrics import METRICS, last_line
from upswing.runs.plots import PICTURE, plot
from upswing.runs.recipe import Recipe
from upswing.runs.signals import HeldSignals

HEADLINES = "rating", "return", "eval_return"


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


class Child:
    """The process that trains one run. It says what it has to say into `log`, which never blocks it as a pipe can.

    Sums depend on the number of threads, so it keeps as many as it would have alone. They sleep when they wait.
    """

    def __init__(self, run: RunFolder, flags: Sequence[str], log: Path) -> None:
        command = [sys.executable, "-m", "upswing.cli.seed", str(run.path.absolute()), "--no-progress", *flags]
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "PYTHONIOENCODING": "utf-8"}
        with log.open("wb") as said:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=said, env=environment)
        self.run, self._log = run, log.open(encoding="utf-8", errors="replace")

    def relay(self) -> None:
        for line in self._log.read().splitlines():
            notice(f"{self.run.path.name}: {line}")

    def finish(self) -> int:
        """Wait for its end, and give its exit code."""
        self.process.wait()
        self.process.communicate()  # Only now, since closing its input asks it to stop.
        self.relay()
        self._log.close()
        return self.process.returncode


def finish_runs(runs: Sequence[RunFolder], flags: Sequence[str], *, steps: int | None, progress: bool) -> None:
    """`upswing resume` each run with `flags`, as many at a time as there are cores. `steps` is a new target."""
    targets = {run: steps or run.config["target_steps"] or 0 for run in runs}
    cores, waiting, failed = usable_cores(), deque(runs), []
    running: list[Child] = []
    latest = {run: last_line(run.path / METRICS) for run in runs}

    def taken() -> int:
        return sum(min(latest[run].get("steps", 0), targets[run]) for run in runs)

    start = taken()
    display = Progress(f"{len(runs)} seeds", sum(targets.values()), unit="steps", start=start, enabled=progress)
    with HeldSignals() as signals, display, tempfile.TemporaryDirectory() as logs:
        try:
            while (waiting or running) and not signals.received:
                while waiting and len(running) < cores:
                    running.append(Child(waiting.popleft(), flags, Path(logs, str(len(waiting)))))
                time.sleep(0.2)
                for child in [*running]:
                    child.relay()
                    if child.process.poll() is not None:
                        running.remove(child)
                        failed += [f"{child.run.path} (exit code {code})"] if (code := child.finish()) else []
                    latest[child.run] = last_line(child.run.path / METRICS)
                if taken() > start:
                    spreads = _spreads([*map(_scores, latest.values())])
                    display.update(taken(), {name: spreads[name]["mean"] for name in HEADLINES if name in spreads})
        finally:
            for child in running:
                child.process.terminate()
            for child in running:
                child.finish()
        if signals.received:
            command = shlex.join(["upswing", "resume", str(runs[0].path.parent), *flags])
            notice(f"To go on with all the seeds: {command}")
    if failed:
        message = f"{len(failed)} of {len(runs)} seeds stopped early, for the reasons above: {', '.join(failed)}."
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
