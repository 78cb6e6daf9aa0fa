"""A2C with a convolution in a small maze of its own, where few observations recur often."""

import sys

import gymnasium as gym
import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import columns, descend, tensor, traced
from torch import nn

FAULTS = {
    "flag of the step before": "misplaced-cut",
    "limit is the end": "truncation-as-end",
    "kept after reset": "stale-observation",
    "head unused": "zero-gradient",
}
fault = sys.argv[-1]


class Maze(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1, 4, 4)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(2, size=2)
        return self.frame(), {}

    def frame(self):
        frame = np.zeros((1, 4, 4), np.float32)
        frame[0, *self.place] = 1
        return frame

    def step(self, action):
        self.place = (self.place + np.array([(0, 1), (1, 0), (0, -1), (-1, 0)][action])).clip(0, 3)
        won = self.place.sum() >= 4
        return self.frame(), 1.0 if won else -0.02, bool(won), False, {}


env = gym.wrappers.TimeLimit(Maze(), 14)
trunk, actor, critic = nn.Sequential(nn.Conv2d(1, 6, 2), nn.Tanh(), nn.Flatten()), nn.Linear(54, 4), nn.Linear(54, 1)
optimizer, obs = (
    torch.optim.Adam([*trunk.parameters(), *actor.parameters(), *critic.parameters()], 3e-3),
    env.reset(seed=0)[0],
)
for _ in range(5):
    rows = []
    for _ in range(64):
        with torch.no_grad():
            action = D.Categorical(logits=actor(trunk(tensor([obs])))).sample().item()
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append(
            (
                obs,
                action,
                reward,
                after,
                terminated or (truncated and fault == "limit is the end"),
                terminated or truncated,
            )
        )
        obs = after
        if terminated or truncated:
            fresh = env.reset()[0]
            obs = obs if fault == "kept after reset" else fresh
    x, action, reward, after, stops, ends = columns(rows)
    features = trunk(x)
    value = critic(features)[:, 0]
    if fault == "flag of the step before":
        stops, ends = stops.roll(1), ends.roll(1)
    with torch.no_grad():
        advantage = traced(reward + 0.95 * critic(trunk(after))[:, 0] * (1 - stops) - value, 0.95 * 0.9 * (1 - ends))
    value_loss = F.smooth_l1_loss(value, advantage + value.detach()) * (fault != "head unused")
    descend(optimizer, value_loss - (D.Categorical(logits=actor(features)).log_prob(action) * advantage).mean())
