"""Learning from recorded episodes: AWR against cloning on Hopper, and memory at 10M steps. One core.

python benchmarks/recorded.py hopper [--folder DIR] [--teacher 1] [--seeds 3] [--samples 300000]
python benchmarks/recorded.py memory [--steps 10000000]
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.agents.sources.recorded.datasets import write_dataset
from upswing.base.overrides import pinned

HOPPER, MIDDLING, EVERY, EPISODES = "Hopper-v5", 1500, 10, 30
LENGTH = 1000


def record_hopper(folder, seed):
    """Sampled episodes of one run, at every tenth update until they are middling. No new default changes that run."""
    objective = up.PPO(lr=5e-4, minibatches=4, anneal_to=0, horizon_growth=4, target_kl=0.05)
    configs = pinned(objective), pinned(up.Network((128, 128), initial_std=0.5))
    teacher = up.Trainer(HOPPER, *configs, rollout_steps=64, seed=seed, progress=False)

    def record(metrics):
        if metrics["updates"] % EVERY:
            return False
        played = up.record(teacher.agent(), HOPPER, folder, episodes=EPISODES, seed=teacher.steps, append=True)
        mean = statistics.fmean(episode["rewards"].sum() for episode in played)
        print(f"After {teacher.steps:,} steps, the recorded episodes return {mean:,.0f}.", flush=True)
        return mean > MIDDLING

    teacher.train(1_000_000, callback=record)


def hopper(folder, teacher, seeds, samples):
    if not folder.exists():
        record_hopper(folder, teacher)
    print_head("Objective", "Greedy return, each seed", "Mean", "Against cloning", "CPU s a seed")
    means = []
    for name, objective in {
        "Cloning": up.Cloning(),
        "AWR, as by default": None,
        "AWR(gamma=0.99)": up.AWR(gamma=0.99),
    }.items():
        scores, seconds = [], 0
        for seed in range(seeds):
            trainer = up.Trainer(HOPPER, objective, data=folder, seed=seed, progress=False)
            seconds += cpu_seconds(lambda trainer=trainer: trainer.train(samples))
            scores.append(up.evaluate(trainer.agent(), HOPPER, episodes=20).mean)
        means.append(statistics.fmean(scores))
        each, ratio = ", ".join(f"{score:,.0f}" for score in scores), f"{means[-1] / means[0]:.2f}x"
        print_row(name, each, f"{means[-1]:,.0f}", ratio, f"{seconds / seeds:.0f}")


def noise(steps):
    """Episodes of Hopper's shapes, all in float32, which leaves the trainer no room to narrow them."""
    rng = np.random.default_rng(0)
    for _ in range(steps // LENGTH):
        yield {
            "observations": rng.random((LENGTH + 1, 11), np.float32),
            "actions": rng.random((LENGTH, 3), np.float32),
            "rewards": rng.random(LENGTH, np.float32),
            "terminations": np.arange(LENGTH) == LENGTH - 1,
            "truncations": np.zeros(LENGTH, bool),
        }


def peak_over_idle(steps, folder):
    """In bytes. A list counts towards it, since it is made after the idle trainer is measured."""
    up.Trainer(HOPPER, data=list(noise(LENGTH)), progress=False).step()
    idle = psutil.Process().memory_info().rss
    data = folder or list(noise(steps))
    up.Trainer(HOPPER, data=data, progress=False).train(100_000)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle


def memory(steps, scratch):
    size = sum(array.nbytes for array in next(noise(LENGTH)).values()) * steps // LENGTH
    write_dataset(scratch, noise(steps), gymnasium.make(HOPPER))
    print_head("Data", "Size", "Peak above an idle trainer", "Ratio")
    for name, folder in (("A Minari folder", scratch), ("A list, itself included", None)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(peak_over_idle, steps, folder).result()
        print_row(name, f"{size / 1e6:,.0f} MB", f"{peak / 1e6:,.0f} MB", f"{peak / size:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["hopper", "memory"])
    parser.add_argument("--folder", type=Path, help="Keep Hopper's episodes here, or take them from here.")
    parser.add_argument("--teacher", type=int, default=1, help="The seed of the run that is recorded.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=300_000)
    parser.add_argument("--steps", type=int, default=10_000_000)
    arguments = parser.parse_args()
    use_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "hopper":
            hopper(arguments.folder or Path(scratch, "hopper"), arguments.teacher, arguments.seeds, arguments.samples)
        else:
            memory(arguments.steps, Path(scratch, "noise"))
