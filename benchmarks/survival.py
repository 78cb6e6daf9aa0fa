"""Whether runs survive: random kills, memory over a long run, and what saving costs. Linux only.

python benchmarks/survival.py kills [--kills 50]
python benchmarks/survival.py memory [--steps 20000000]
python benchmarks/survival.py costs
"""

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch

import upswing as up
from upswing.runs.folder import RunFolder
from upswing.runs.plots import draw_run

CASES = (
    ("upswing/StatelessCartPole-v0", up.PPO(epochs=2), up.Network((32,), memory="lstm", memory_size=32)),
    ("upswing/Pendulum-v1", up.AWR(batches=4, replay_steps=1024), up.Network()),
    ("upswing/TrafficJunctionEasy-v0", up.IMPALA(), up.Network((32,), memory_size=32, comm=up.CommNet())),
    ("upswing/RepeatAfterMe-v0", up.Reinforce(), up.Network((32,), memory="gru", memory_size=32)),
)
STEPS = 60 * 256


def train(case: tuple, folder: Path) -> None:
    """Start the run or go on with it. It saves after every update, so that many kills land inside a write."""
    warnings.simplefilter("ignore", up.UpswingWarning)
    if (folder / "config.json").exists():
        trainer = up.Trainer.resume(folder, progress=False)
    else:
        trainer = up.Trainer(*case, num_envs=8, rollout_steps=32, seed=0, run_dir=folder, save_every=0, progress=False)
    trainer.train(STEPS)


def outcome(folder: Path) -> tuple[list, list]:
    """The final weights, and every logged metric that is not a time."""
    weights = [tensor.tolist() for tensor in up.load(folder).policy.state_dict().values()]
    lines = RunFolder.open(folder).metrics()
    return weights, [{name: value for name, value in line.items() if "second" not in name} for line in lines]


def kills(scratch: Path, wanted: int) -> None:
    warnings.simplefilter("error", up.UpswingWarning)  # Falling back from a damaged checkpoint counts as a loss.
    rng, fork = random.Random(0), multiprocessing.get_context("fork")
    done = in_writes = runs = changed = 0
    for case in itertools.cycle(CASES):
        whole, cut = scratch / f"whole-{runs}", scratch / f"cut-{runs}"
        with warnings.catch_warnings():
            train(case, whole)
        seconds, saved = RunFolder.open(whole).metrics()[-1]["seconds"], 0
        while saved < STEPS:
            process = fork.Process(target=train, args=(case, cut))
            process.start()
            process.join(rng.uniform(0, seconds) if done < wanted else None)
            process.kill()
            process.join()
            assert process.exitcode in (0, -9), "the run could not be resumed"
            done += process.exitcode == -9
            in_writes += any(cut.rglob(".*.partial"))
            if saved or any(cut.glob("checkpoints/last-*")):
                up.load(cut)
                before, saved = saved, RunFolder.open(cut).load()["tally"]["steps"]
                assert saved >= before, "a checkpoint was lost"
        runs, changed = runs + 1, changed + (outcome(cut) != outcome(whole))
        if done >= wanted and runs >= len(CASES):
            break
    print(f"{done} kills over {runs} runs, {in_writes} of them with a file half written.")
    print(f"Every run loaded and resumed. Runs whose final weights or metrics changed: {changed}.")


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
    parser.add_argument("what", choices=["kills", "memory", "costs"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=20_000_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        match arguments.what:
            case "kills":
                kills(Path(scratch), arguments.kills)
            case "memory":
                memory(Path(scratch), arguments.steps)
            case "costs":
                costs(Path(scratch))


if __name__ == "__main__":
    main()
