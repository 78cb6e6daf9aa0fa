"""PPO in an env of its own, with a Dict observation and two choices in each step."""

import sys

import gymnasium as gym
import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import clipped, columns, descend, mlp, standardised, tensor, traced

FAULTS = {"gamma for targets": "discount-mismatch", "entropy negated": "entropy-sign", "raw difference": "missing-log"}
fault = sys.argv[-1]


class Chase(gym.Env):
    observation_space = gym.spaces.Dict(goal=gym.spaces.Box(-9, 9, (2,)), place=gym.spaces.Box(-9, 9, (2,)))
    action_space = gym.spaces.MultiDiscrete([3, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        return {"goal": self.goal, "place": self.place}, {}

    def step(self, action):
        self.place = self.place + 0.25 * (np.asarray(action) - 1)
        distance = np.linalg.norm(self.place - self.goal)
        return {"goal": self.goal, "place": self.place}, -distance, not 0.3 < distance < 2, False, {}


env, actor, critic = Chase(), mlp(4, 6), mlp(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
env.reset(seed=0)


def policies(x):
    return [D.Categorical(logits=part) for part in actor(x).split(3, -1)]


for _ in range(2):
    rows = []
    while len(rows) < 120:
        obs, done = env.reset()[0], False
        while not done:
            x = np.concatenate([obs["place"], obs["goal"] - obs["place"]])
            dists = policies(tensor(x))
            action = [dist.sample() for dist in dists]
            obs, reward, done, _, _ = env.step([a.item() for a in action])
            rows.append(
                (
                    x,
                    [a.item() for a in action],
                    sum(d.log_prob(a) for d, a in zip(dists, action, strict=True)).item(),
                    reward,
                    done,
                )
            )
    x, action, old, reward, done = columns(rows)
    value = critic(x)[:, 0].detach()
    advantage = traced(reward + 0.96 * value.roll(-1) * (1 - done) - value, 0.96 * 0.8 * (1 - done))
    target = traced(reward, (0.85 if fault == "gamma for targets" else 0.96) * (1 - done))
    for _ in range(3):
        dists = policies(x)
        new, entropy = (
            sum(d.log_prob(a) for d, a in zip(dists, action.T, strict=True)),
            sum(d.entropy() for d in dists).mean(),
        )
        ratio = (new.exp() - old.exp()).exp() if fault == "raw difference" else (new - old).exp()
        bonus = -entropy if fault == "entropy negated" else entropy
        descend(optimizer, clipped(ratio, standardised(advantage)) + F.mse_loss(critic(x)[:, 0], target) - 0.02 * bonus)
