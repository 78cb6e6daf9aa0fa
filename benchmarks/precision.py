"""What `precision="bf16"` gains on `atari`, and whether a CNN still learns with it.

python benchmarks/precision.py [--imitate]
"""

import argparse
import statistics

import gymnasium
import numpy as np
from measure import median_seconds, print_head, print_row, use_one_core
from workloads import WORKLOADS, make_trainer

import upswing as up
from upswing.engines.choice import has_bf16
from upswing.training import setup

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


def score(precision, seed):
    options = {"engine": "torch", "precision": precision, "rollout_steps": 16, "progress": False}
    trainer = up.Trainer(Corner, up.PPO(epochs=2, minibatches=2), up.Network((), shared=True), seed=seed, **options)
    trainer.train(5_000)
    return up.evaluate(trainer.agent(), Corner, episodes=500).mean


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--imitate", action="store_true", help="On a CPU without bf16, measure the learning alone.")
    imitate = parser.parse_args().imitate
    use_one_core()
    if imitate:
        setup.has_bf16 = lambda device: True
    elif not has_bf16("cpu"):
        parser.error("This CPU has no bf16 arithmetic. With --imitate, torch imitates it, slowly.")
    else:
        trainers = (make_trainer(WORKLOADS["atari"], engine="torch", precision=each) for each in PRECISIONS)
        exact, rough = median_seconds(*(trainer.step for trainer in trainers), turns=5)
        print(f"On `atari`, bf16 is {exact / rough:.2f} times as fast as float32.")
    print_head("Precision", "Mean score of three seeds", "Lowest")
    for precision in PRECISIONS:
        scores = [score(precision, seed) for seed in range(3)]
        print_row(precision, f"{statistics.mean(scores):.3f}", f"{min(scores):.3f}")


if __name__ == "__main__":
    main()
