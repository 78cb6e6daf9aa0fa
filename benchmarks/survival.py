"""Memory over a long run, and what saving costs. Linux only.

python benchmarks/survival.py memory [--steps 20000000]
python benchmarks/survival.py costs
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import upswing as up
from upswing.runs.folder import RunFolder
from upswing.runs.plots import draw_run


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory(scratch: Path, steps: int) -> None:
    marks: dict[int, float] = {}

    def watch(metrics: dict[str, float]) -> None:
        if (tenth := int(metrics["steps"] * 10 // steps)) not in marks:
            marks[tenth] = resident_megabytes()
            print(f"{metrics['steps']:>12,} steps  {marks[tenth]:.1f} MB", flush=True)

    options = {"seed": 0, "run_dir": scratch / "run", "eval_every": steps // 40, "progress": False}
    up.Trainer("upswing/CartPole-v1", up.PPO(epochs=1, minibatches=4), **options).train(steps, callback=watch)
    print(f"From the first tenth to the end, resident memory changed by {marks[10] / marks[1] - 1:+.2%}.")


def costs(scratch: Path) -> None:
    def milliseconds(job, repeats: int, clock=time.process_time) -> float:
        times = []
        for _ in range(repeats):
            began = clock()
            job()
            times.append(clock() - began)
        return 1000 * statistics.median(times)

    trainer = up.Trainer("upswing/StatelessCartPole-v0", seed=0, run_dir=scratch / "run", progress=False)
    print(f"update          {milliseconds(trainer.step, 20):8.2f} ms of CPU")
    wall = milliseconds(trainer.save, 20, time.perf_counter)
    print(f"checkpoint      {milliseconds(trainer.save, 20):8.2f} ms of CPU, {wall:.1f} ms with the wait for the disk")
    run = RunFolder.open(scratch / "run")
    print(f"first picture   {milliseconds(lambda: draw_run(run), 1):8.2f} ms of CPU")
    print(f"line of metrics {milliseconds(lambda: run.log(trainer.metrics), 200):8.2f} ms of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["memory", "costs"])
    parser.add_argument("--steps", type=int, default=20_000_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        match arguments.what:
            case "memory":
                memory(Path(scratch), arguments.steps)
            case "costs":
                costs(Path(scratch))


if __name__ == "__main__":
    main()
