"""Gaussian PPO on one env, with advantages in NumPy, a normaliser by hand and two optimizers."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal


def discounted(x, factor):
    out, total = np.zeros(len(x)), 0.0
    for t in reversed(range(len(x))):
        out[t] = total = x[t] + factor * total
    return out


def tensor(x):
    return torch.as_tensor(np.array(x), dtype=torch.float32)


env = gym.make("Pendulum-v1", max_episode_steps=25)
mean, value = (nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)) for _ in range(2))
log_std = nn.Parameter(torch.zeros(1))
policy_optimizer = torch.optim.Adam([*mean.parameters(), log_std], 1e-3)
value_optimizer = torch.optim.Adam(value.parameters(), 1e-3)
scale = np.array([1.0, 1.0, 1.0])
o = env.reset(seed=0)[0]
for _ in range(2):
    states, acts, olds, advs, rets, rews, vals = ([] for _ in range(7))
    for step in range(60):
        x = tensor(o / scale)
        with torch.no_grad():
            pi = Normal(mean(x), log_std.exp())
            a = pi.sample()
            olds.append(pi.log_prob(a).sum().item())
            vals.append(value(x).item())
        o, r, terminated, truncated, _ = env.step(np.clip(a.numpy(), -2, 2))
        states.append(x.numpy())
        acts.append(a.numpy())
        rews.append(r / 10)
        if terminated or truncated or step == 59:
            last = 0.0 if terminated else value(tensor(o / scale)).item()
            v = np.array([*vals, last])
            advs += [*discounted(np.array(rews) + 0.98 * v[1:] - v[:-1], 0.98 * 0.9)]
            rets += [*discounted([*rews, last], 0.98)[:-1]]
            rews, vals = [], []
            if terminated or truncated:
                o = env.reset()[0]
    adv = tensor((np.array(advs) - np.mean(advs)) / np.std(advs))
    for _ in range(4):
        pi = Normal(mean(tensor(states)), log_std.exp())
        ratio = torch.exp(pi.log_prob(tensor(acts)).sum(-1) - tensor(olds))
        loss = -torch.min(ratio * adv, torch.clamp(ratio, 0.9, 1.1) * adv).mean() - 0.01 * log_std.sum()
        policy_optimizer.zero_grad()
        loss.backward()
        policy_optimizer.step()
    for _ in range(2):
        value_optimizer.zero_grad()
        ((value(tensor(states)).squeeze(-1) - tensor(rets)) ** 2).mean().backward()
        value_optimizer.step()
