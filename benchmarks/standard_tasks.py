"""What each family's preset learns, with nothing given but the budget: the mean return of greedy episodes.

python benchmarks/standard_tasks.py [--only WORD ...] [--seeds 0 1 2]
"""

import argparse
import statistics

from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.training.presets import preset_for

TASKS = {  # With the episodes to evaluate on.
    "Hopper-v5": 20,
    "HalfCheetah-v5": 20,
    "Walker2d-v5": 20,
    "Ant-v5": 20,
    "LunarLander-v3": 100,
    "MiniGrid-DoorKey-8x8-v0": 100,
    "MiniGrid-MemoryS7-v0": 100,
    "popgym-RepeatPreviousMedium-v0": 100,
    "popgym-RepeatPreviousHard-v0": 100,
    "popgym-AutoencodeEasy-v0": 100,
    "MinAtar/Breakout-v1": 100,
    "MinAtar/SpaceInvaders-v1": 100,
}


def run(env, steps, seed):
    trainer = up.Trainer(env, seed=seed, progress=False)
    seconds = cpu_seconds(lambda: trainer.train(steps))
    return up.evaluate(trainer.agent(), env, episodes=TASKS[env], seed=1000).mean, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="tasks whose id has one of these in it")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    use_one_core()

    print_head("Task", "Steps", "Mean", "By seed", "CPU s")
    for env in TASKS:
        if any(word in env for word in options.only):
            steps = preset_for(env).steps
            means, seconds = zip(*(run(env, steps, seed) for seed in options.seeds), strict=True)
            scores = ", ".join(f"{mean:.4g}" for mean in means)
            print_row(env, f"{steps:,}", f"{statistics.fmean(means):.4g}", scores, f"{statistics.median(seconds):.0f}")


if __name__ == "__main__":
    main()
