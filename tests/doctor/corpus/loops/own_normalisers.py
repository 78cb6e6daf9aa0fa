"""A2C with running normalisers of its own, the value beside the logits, and Upswing's estimator and loss."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from upswing import losses, returns

env, net = gym.make("CartPole-v1"), nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(net.parameters(), 1e-3)
mean, scale = np.zeros(4), 1.0
state = env.reset(seed=0)[0]
for _ in range(2):
    steps = []
    for _ in range(96):
        x = state - mean
        action = torch.multinomial(net(torch.tensor(x).float())[:2].softmax(-1), 1).item()
        after, reward, terminated, truncated, _ = env.step(action)
        mean, scale = 0.99 * mean + 0.01 * after, 0.99 * scale + 0.02 * np.abs(after).sum()
        steps.append((x, action, reward / scale, after - mean, terminated, truncated))
        state = env.reset()[0] if terminated else after
    x, action, reward, after, *ends = (torch.tensor(np.array(part)).float() for part in zip(*steps, strict=True))
    output = net(x)
    with torch.no_grad():
        value = output[:, -1].detach()
        advantage = returns.gae(reward, value, net(after)[:, -1], *ends, gamma=0.97, lam=0.9)
    loss = losses.reinforce_loss(output[:, :2], action.long(), advantage)
    optimizer.zero_grad()
    (loss + nn.functional.mse_loss(output[:, -1], advantage + value)).backward()
    optimizer.step()
