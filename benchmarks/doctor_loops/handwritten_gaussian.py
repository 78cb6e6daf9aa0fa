"""A vanilla policy gradient with the Gaussian density and entropy written out, and a critic that is fitted first."""

import sys

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from parts import columns, descend, mlp, standardised, tensor, traced
from torch import nn

FAULTS = {"next observation": "wrong-action", "one long episode": "credit-leak", "std rounded": "zero-gradient"}
fault = sys.argv[-1]

env, mean, critic, log_std = (
    gym.make("Pendulum-v1", max_episode_steps=30),
    mlp(3, 1),
    mlp(3, 1),
    nn.Parameter(torch.full((1,), -0.4)),
)
optimizer, critic_optimizer = (
    torch.optim.Adam([*mean.parameters(), log_std], 1e-3),
    torch.optim.Adam(critic.parameters(), 1e-2),
)
env.reset(seed=0)
for _ in range(4):
    rows = []
    for _ in range(2):
        obs, done = env.reset()[0], False
        while not done:
            action = mean(tensor(obs)).detach().numpy() + log_std.exp().item() * np.random.randn(1)
            after, reward, _, done, _ = env.step(action.clip(-2, 2))
            rows.append((after if fault == "next observation" else obs, action, reward / 16, done))
            obs = after
    x, action, reward, done = columns(rows)
    returns = traced(reward, 0.9 * (1 - done * (fault != "one long episode")))
    for _ in range(3):
        descend(critic_optimizer, F.mse_loss(critic(x)[:, 0], returns))
    spread = (10 * log_std).round() / 10 if fault == "std rounded" else log_std
    scores = (-0.5 * ((action - mean(x)) / spread.exp()) ** 2 - spread).sum(-1)
    descend(optimizer, -(scores * standardised(returns - critic(x)[:, 0].detach())).mean() - 0.01 * spread.sum())
