"""What each objective and memory learns: the greedy evaluation mean after a fixed number of steps, for each seed.

python benchmarks/learning.py [--only WORD ...] [--seeds 3]
"""

import argparse
import statistics
import warnings
from typing import NamedTuple

from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.base.overrides import pinned
from upswing.training.presets import preset_for


class Case(NamedTuple):
    """What is left as None is the task's preset, or the library's default."""

    env: str
    label: str
    steps: int
    mark: float | None
    objective: object = None
    network: object = None


def with_memory(env, memory, steps, mark):
    return Case(env, memory or "no memory", steps, mark, None, up.Network(memory=memory))


CASES = [
    Case("CartPole-v1", "PPO", 200_000, 475),
    Case("CartPole-v1", "IMPALA", 400_000, 475, up.IMPALA()),
    Case("CartPole-v1", "AWR", 200_000, 475, up.AWR()),
    Case("CartPole-v1", "Reinforce", 200_000, 475, up.Reinforce()),
    Case("Acrobot-v1", "PPO", 200_000, -100),
    Case("Pendulum-v1", "PPO", 200_000, -200),
    Case(
        "Taxi-v4",
        "PPO with its masks, gamma 0.95, entropy 0.03",
        1_000_000,
        7.5,
        up.PPO(gamma=0.95, entropy_weight=0.03),
    ),
    *(
        with_memory(env, memory, preset_for(env).steps, mark if memory else None)
        for env, mark in (
            ("upswing/StatelessCartPole-v0", 475),
            ("upswing/RepeatAfterMe-v0", 90),
            ("upswing/RepeatInitialObs-v0", 90),
        )
        for memory in ("lstm", "gru", "gtrxl", None)
    ),
    Case(
        "popgym:popgym-RepeatPreviousEasy-v0",
        "gru, gamma 0.5, 4 epochs",
        200_000,
        0.95,
        pinned(up.PPO(lr=2e-3, gamma=0.5, epochs=4)),
        up.Network(hidden=(64,), memory="gru", shared=True),
    ),
    Case("FrozenLake8x8-v1", "IMPALA", 1_000_000, None, up.IMPALA()),
    Case("FrozenLake8x8-v1", "IMPALA with UPGO", 1_000_000, None, up.IMPALA(upgo_weight=1)),
]


def run(case, seed):
    trainer = up.Trainer(case.env, case.objective, case.network, seed=seed, progress=False)
    seconds = cpu_seconds(lambda: trainer.train(case.steps))
    return up.evaluate(trainer.agent(), case.env, episodes=100, seed=1000).mean, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose 'env label' has one of these in it")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", up.UpswingWarning)

    print_head("Env", "Set-up", "Steps", "Mark", "Mean return by seed", "CPU s")
    for case in CASES:
        if any(word in f"{case.env} {case.label}" for word in options.only):
            means, seconds = zip(*(run(case, seed) for seed in range(options.seeds)), strict=True)
            scores = ", ".join(f"{mean:.3g}" for mean in means)
            missed = case.mark is not None and min(means) < case.mark
            mark = "" if case.mark is None else f"{case.mark}{' (missed)' * missed}"
            name = case.env.rpartition(":")[2].removeprefix("upswing/")
            print_row(name, case.label, f"{case.steps:,}", mark, scores, f"{statistics.median(seconds):.0f}")


if __name__ == "__main__":
    main()
