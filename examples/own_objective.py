"""An objective from a paper: Simple Policy Optimization (Xie et al. 2025), with a penalty in place of PPO's clip.

python examples/own_objective.py
upswing train upswing/Pendulum-v1 --algo examples.own_objective:SPO --epsilon 0.1
"""

from dataclasses import dataclass

import upswing as up


@dataclass(frozen=True)
class SPO(up.Objective):
    epochs: int = 10
    lam: float = 0.95
    epsilon: float = 0.2

    def targets(self, steps):
        advantage = up.returns.gae(*steps, gamma=self.gamma, lam=self.lam)
        return {"advantage": steps.standardize(advantage), "return": steps.value + advantage}

    def loss(self, samples):
        ratio, advantage = samples.ratio, samples.targets["advantage"]
        penalty = advantage.abs() / (2 * self.epsilon) * (ratio - 1).square()
        samples.log("penalty", penalty)
        return self.total(samples, penalty - ratio * advantage)


if __name__ == "__main__":
    trainer = up.Trainer("upswing/CartPole-v1", SPO(), seed=0)
    trainer.train(60_000)
    print(up.evaluate(trainer.agent(), "upswing/CartPole-v1", episodes=20))
