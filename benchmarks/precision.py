"""Whether ten tasks learn as well with `precision="bf16"` as in float32, and how much sooner.

Each cell is the mean over seeds, with the lowest and the highest. The return in training is the mean over all updates,
so it shows slow learning too. The final one is that of 100 greedy episodes. A CPU without bf16 emulates it, and then
the speed is unmeasured.

    python benchmarks/precision.py [--only WORD ...] [--seeds 3]
"""

import argparse
import math
import statistics
import warnings

import gymnasium
import numpy as np
from learning import CASES, Case
from measure import cpu_seconds, print_head, print_row, use_one_core

import upswing as up
from upswing.compiler.kernels.processor import BF16_DOT
from upswing.training import setup
from upswing.training.presets import preset_for

PRECISIONS = "float32", "bf16"


class Corner(gymnasium.Env):
    """Pays 1 for naming the quarter of a noisy picture that has a bright spot. Chance earns 0.25."""

    observation_space, action_space = gymnasium.spaces.Box(0, 255, (1, 24, 24), np.uint8), gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.quarter, frame = self.np_random.integers(4), self.np_random.integers(64, size=(1, 24, 24), dtype=np.uint8)
        y, x = 12 * np.array(divmod(self.quarter, 2)) + self.np_random.integers(9, size=2)
        frame[0, y : y + 4, x : x + 4] = 255
        return frame, {}

    def step(self, action):
        return np.zeros((1, 24, 24), np.uint8), float(action == self.quarter), True, False, {}


def case_of(env, label):
    return next(case for case in CASES if env in case.env and case.label.startswith(label))


JUNCTION = "upswing/TrafficJunctionEasy-v0"
TEAM = preset_for(JUNCTION)
TASKS = {
    "CartPole": case_of("CartPole-v1", "PPO"),
    "Acrobot": case_of("Acrobot", "PPO"),
    "Pendulum": case_of("Pendulum", "PPO"),
    "Taxi": case_of("Taxi", "PPO"),
    "FrozenLake8x8, IMPALA": case_of("FrozenLake", "IMPALA"),
    "StatelessCartPole, LSTM": case_of("StatelessCartPole", "lstm"),
    "RepeatAfterMe, GTrXL": case_of("RepeatAfterMe", "gtrxl"),
    "RepeatPreviousEasy, GRU": case_of("RepeatPreviousEasy", "gru"),
    "TrafficJunctionEasy, CommNet": Case(JUNCTION, "", TEAM.steps, None, None, up.Network(comm=TEAM.comm)),
    "A spot in a picture, CNN": Case(Corner, "", 20_000, None, up.PPO(epochs=2), up.Network((), shared=True)),
}


def run(case, precision, seed):
    """The return in training, the final one, and the CPU time of the updates but for the first."""
    options = {"engine": "native", "precision": precision, "seed": seed, "threads": 1, "progress": False}
    trainer, returns = up.Trainer(case.env, case.objective, case.network, **options), []
    trainer.train(case.steps, callback=lambda metrics: True)
    seconds = cpu_seconds(
        lambda: trainer.train(callback=lambda metrics: returns.append(metrics.get("return", math.nan)))
    )
    return np.nanmean(returns), up.evaluate(trainer.agent(), case.env, episodes=100, seed=1000).mean, seconds


def spread(figures):
    return f"{statistics.mean(figures):.3g} ({min(figures):.3g} to {max(figures):.3g})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="tasks whose name has one of these in it")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", up.UpswingWarning)
    setup.has_bf16 = lambda device: True

    print_head("Task", "In training, float32", "bf16", "Final, float32", "bf16", "Speed-up")
    for name, case in TASKS.items():
        if any(word in name for word in options.only):
            runs = [[run(case, precision, seed) for precision in PRECISIONS] for seed in range(options.seeds)]
            during, final, (exact, rough) = np.transpose(runs)
            assert (during[0] != during[1]).any(), f"{name} has no layer that is rounded, and so shows nothing."
            gain = f"{np.median(exact / rough):.2f}x" if BF16_DOT else "unmeasured"
            print_row(name, *map(spread, [*during, *final]), gain)


if __name__ == "__main__":
    main()
