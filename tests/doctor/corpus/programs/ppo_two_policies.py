"""Continuous PPO that acts with an old copy of the policy and keeps its rollout in lists."""

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Independent, Normal


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.value = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.log_std = nn.Parameter(torch.zeros(1))

    def forward(self, state):
        return Independent(Normal(self.mean(state), self.log_std.exp()), 1), self.value(state)


env, new, old = gym.make("Pendulum-v1"), ActorCritic(), ActorCritic()
opt = torch.optim.Adam(new.parameters(), 3e-4)
state = env.reset(seed=0)[0]
for _ in range(2):
    old.load_state_dict(new.state_dict())
    states, actions, logps, rewards = [], [], [], []
    for _ in range(12):
        states.append(torch.as_tensor(state))
        dist, _ = old(states[-1])
        actions.append(dist.sample())
        logps.append(dist.log_prob(actions[-1]).item())
        state, reward, *_ = env.step(actions[-1].numpy())
        rewards.append(reward)
    gains = torch.tensor(np.cumsum(rewards[::-1])[::-1].copy(), dtype=torch.float32)
    for _ in range(3):
        dist, values = new(torch.stack(states))
        ratios = torch.exp(dist.log_prob(torch.stack(actions)) - torch.tensor(logps))
        advantages = gains - values.detach().squeeze()
        surrogate = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        loss = -surrogate + 0.5 * F.mse_loss(values.squeeze(), gains) - 0.01 * dist.entropy()
        opt.zero_grad()
        loss.mean().backward()
        opt.step()
