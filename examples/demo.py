"""`make demo`: Gymnasium's MountainCar as it comes, a rule for it, and a policy that beats the rule."""

import argparse
import time

import upswing as up

ENV = "MountainCar-v0"  # Each step costs 1, until the car has rocked its way out of the valley.


def follow_the_swing(obs):
    """Push the way that the car is already rolling."""
    return 2 if obs[1] > 0 else 0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=20)
parser.add_argument("--steps", type=int, help="A budget of steps, in place of one of time.")
parser.add_argument("--seed", type=int, default=0)
flags = parser.parse_args()

run_dir = time.strftime("runs/demo-%Y%m%d-%H%M%S")
trainer = up.Trainer(ENV, seed=flags.seed, run_dir=run_dir)
trainer.train(flags.steps, seconds=None if flags.steps else flags.seconds)

ours, rule = (up.evaluate(player, ENV).mean for player in (trainer.agent(), follow_the_swing))
print(f"Over the same 100 episodes, the policy earns {ours:.1f} and the rule {rule:.1f}.")
print(f"Its learning curve is in {run_dir}/curves.png.")
