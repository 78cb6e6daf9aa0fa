"""Python envs in subprocesses against one process, in wall time with learning included. It needs an idle machine.

python benchmarks/pool.py [ENV ...] [--turns 7] [--threads 2]
"""

import argparse
import statistics
import time

import torch
from measure import print_head, print_row

import upswing as up
from upswing.base.cores import usable_cores

VECTORS = "sync", "pool", "async"


def seconds(trainer, updates):
    began = time.perf_counter()
    for _ in range(updates):
        trainer.step()
    return time.perf_counter() - began


def compare(env, turns, threads):
    """Steps a second for each of `VECTORS`. With one seed they all do the same work, and they take turns at it."""
    options = {"seed": 0, "threads": threads, "compile_env": False, "progress": False}
    trainers = [up.Trainer(env, vector=vector, **options) for vector in VECTORS]
    updates = max(1, round(0.3 / [seconds(trainers[0], 1) for _ in range(2)][-1]))
    for trainer in trainers[1:]:
        seconds(trainer, 2)
    rounds = [[seconds(trainer, updates) for trainer in trainers] for _ in range(turns)]
    for trainer in trainers:
        trainer.close()
        assert all(map(torch.equal, trainer.policy.parameters(), trainers[0].policy.parameters())), (
            "The weights differ."
        )
    steps = updates * trainers[0].recipe.num_envs * trainers[0].recipe.rollout_steps
    return [steps / statistics.median(times) for times in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["Walker2d-v5", "LunarLander-v3", "CartPole-v1"])
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--threads", type=int, help="for learning, on every side")
    options = parser.parse_args()
    print_head(f"On {usable_cores()} cores", "Steps/s in one process", "`pool`", "`async`")
    for env in options.envs:
        alone, *others = compare(env, options.turns, options.threads)
        print_row(env, f"{alone:,.0f}", *(f"{rate / alone:.2f}x" for rate in others))


if __name__ == "__main__":
    main()
