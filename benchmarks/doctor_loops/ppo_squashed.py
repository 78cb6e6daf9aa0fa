"""PPO with a tanh-squashed Gaussian whose spread depends on the state."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import columns, descend, mlp, standardised, tensor, traced

FAULTS = {"done is truncated": "truncation-as-end", "second draw": "wrong-action", "one-sided clip": "broken-clip"}
fault = sys.argv[-1]

env, actor, critic = gym.make("MountainCarContinuous-v0", max_episode_steps=45), mlp(2, 2), mlp(2, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 3e-4)
obs, _ = env.reset(seed=0)


def policy(x):
    mean, log_std = actor(x).chunk(2, -1)
    return D.Independent(D.Normal(mean, log_std.clamp(-5, 1).exp()), 1)


def score(dist, u):
    return dist.log_prob(u) - torch.log(1 - u.tanh() ** 2 + 1e-6).sum(-1)


for _ in range(2):
    rows = []
    for _ in range(128):
        with torch.no_grad():
            dist = policy(tensor(obs))
            u = dist.sample()
            old = score(dist, u).item()
        after, reward, terminated, truncated, _ = env.step(
            (dist.sample() if fault == "second draw" else u).tanh().numpy()
        )
        rows.append(
            (
                obs,
                u.numpy(),
                old,
                reward,
                after,
                terminated or (truncated and fault == "done is truncated"),
                terminated or truncated,
            )
        )
        obs = env.reset()[0] if terminated or truncated else after
    x, u, old, reward, after, stops, ends = columns(rows)
    with torch.no_grad():
        value = critic(x)[:, 0]
        advantage = traced(reward + 0.99 * critic(after)[:, 0] * (1 - stops) - value, 0.99 * 0.95 * (1 - ends))
    for _ in range(4):
        ratio, weight = (score(policy(x), u) - old).exp(), standardised(advantage)
        bounded = ratio.clamp(min=0.8) if fault == "one-sided clip" else ratio.clamp(0.8, 1.2)
        descend(
            optimizer,
            F.mse_loss(critic(x)[:, 0], advantage + value) - torch.minimum(ratio * weight, bounded * weight).mean(),
        )
