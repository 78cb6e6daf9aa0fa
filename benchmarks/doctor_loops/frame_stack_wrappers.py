"""PPO behind Gymnasium's frame stack and reward clip, with dual clipping and a normalised value target."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import columns, descend, mlp, standardised, tensor, traced
from torch import nn

FAULTS = {"not flipped back": "time-reversed", "max for min": "broken-clip", "zeroed": "zero-advantage"}
fault = sys.argv[-1]

env = gym.wrappers.ClipReward(gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4), 0, 0.5)
actor, critic = (nn.Sequential(nn.Flatten(), mlp(16, outputs)) for outputs in (2, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
obs, _ = env.reset(seed=0)
for _ in range(3):
    rows = []
    for _ in range(96):
        with torch.no_grad():
            dist = D.Categorical(logits=actor(tensor([obs])))
            action = dist.sample()
            value = 10 * critic(tensor([obs])).item()
        after, reward, done, _, _ = env.step(action.item())
        rows.append((obs, action.item(), dist.log_prob(action).item(), value, reward, done))
        obs = env.reset()[0] if done else after
    x, action, old, value, reward, done = columns(rows)
    following = torch.cat([value[1:], 10 * critic(tensor([obs]))[0].detach()])
    advantage = traced(reward + 0.99 * following * (1 - done) - value, 0.99 * 0.95 * (1 - done))
    advantage = advantage.flip(0) if fault == "not flipped back" else advantage
    target = (advantage + value) / 10
    weight = torch.zeros_like(advantage) if fault == "zeroed" else standardised(advantage)
    for rows in torch.randperm(96).view(3, 32):
        ratio, a = (D.Categorical(logits=actor(x[rows])).log_prob(action[rows]) - old[rows]).exp(), weight[rows]
        gain = (torch.max if fault == "max for min" else torch.min)(ratio * a, ratio.clamp(0.75, 1.25) * a)
        descend(
            optimizer,
            F.mse_loss(critic(x[rows])[:, 0], target[rows]) - torch.where(a < 0, torch.max(gain, 3 * a), gain).mean(),
        )
