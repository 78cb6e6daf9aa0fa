"""What each family's preset learns, with nothing given but the seed: the mean return of greedy episodes.

python benchmarks/standard_tasks.py [--only WORD ...] [--seeds 0 1 2] [--run-dir runs/standard]
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.runs.plots import AGENT, find_runs, read_curves
from upswing.training.presets import preset_for


class Task(NamedTuple):
    id: str
    mark: float | None

    def folder(self, root):
        return root / self.id.replace("/", "-")


TASKS = [
    Task("MiniGrid-DoorKey-8x8-v0", 0.9),
    Task("MiniGrid-MemoryS7-v0", 0.9),
    Task("MinAtar/Breakout-v1", 25),
    Task("MinAtar/SpaceInvaders-v1", 100),
]


def run(task, steps, seed, root):
    trainer = up.Trainer(task.id, seed=seed, progress=False, run_dir=task.folder(root) / f"seed-{seed}")
    seconds = cpu_seconds(lambda: trainer.train(steps))
    trainer.close()
    return up.evaluate(trainer.agent(), task.id, episodes=100, seed=1000).mean, seconds


def draw(root):
    """The training return of every run under `root`: a panel for each task, and a line for each seed."""
    tasks = [task for task in TASKS if task.folder(root).exists()]
    rows = math.ceil(len(tasks) / 3)
    figure = Figure((11, 2.5 * rows), dpi=90, layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, 3, place)
        for seed in find_runs([task.folder(root)]):
            axes.plot(*read_curves(seed, AGENT)["return"].T, color="C0", linewidth=1.2)
        axes.set_title(task.id, loc="left", fontsize=11)
        axes.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
        axes.tick_params(labelsize=9, colors="0.35", length=0)
        axes.spines[:].set_visible(False)
        axes.grid(color="0.9")
    figure.supxlabel("env steps", fontsize=10, color="0.35")
    figure.supylabel("training return", fontsize=10, color="0.35")
    figure.savefig(root / "curves.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="tasks whose id has one of these in it")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--run-dir", type=Path, default=Path("runs/standard"), help="for the runs and their picture")
    options = parser.parse_args()
    if not (tasks := [task for task in TASKS if any(word in task.id for word in options.only)]):
        parser.error(f"--only matches none of: {', '.join(task.id for task in TASKS)}")
    use_one_core()

    print_head("Task", "Steps", "Mark", "Mean", "By seed", "CPU s")
    for task in tasks:
        steps = preset_for(task.id).steps
        means, seconds = zip(*(run(task, steps, seed, options.run_dir) for seed in options.seeds), strict=True)
        mean, scores = statistics.fmean(means), ", ".join(f"{mean:.4g}" for mean in means)
        mark = "" if task.mark is None else f"{task.mark:,}{' (missed)' * (mean < task.mark)}"
        print_row(task.id, f"{steps:,}", mark, f"{mean:.4g}", scores, f"{statistics.median(seconds):.0f}")
    draw(options.run_dir)


if __name__ == "__main__":
    main()
