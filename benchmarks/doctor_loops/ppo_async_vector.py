"""PPO on envs in subprocesses that reset on the next step, with a multivariate Gaussian and float64 weights."""

import sys

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn.functional as F
from parts import descend, mlp, standardised, traced
from torch import nn

FAULTS = {
    "lambda twice": "discount-mismatch",
    "cut at truncations": "truncation-as-end",
    "loose clip": "broken-clip",
    "entropy added": "entropy-sign",
}
fault = sys.argv[-1]

envs = gym.make_vec(
    "Pendulum-v1", 2, vectorization_mode="async", max_episode_steps=20, vector_kwargs={"context": "fork"}
)
actor, critic, log_std = mlp(3, 1).double(), mlp(3, 1).double(), nn.Parameter(torch.zeros(1).double())
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], 1e-3)


def policy(x):
    return D.MultivariateNormal(actor(x), scale_tril=torch.diag(log_std.exp()))


obs, idle = torch.tensor(envs.reset(seed=0)[0]).double(), torch.zeros(2, dtype=torch.bool)
for _ in range(2):
    rows = []
    with torch.no_grad():
        for _ in range(50):
            dist = policy(obs)
            action = dist.sample()
            after, reward, _, truncated = map(torch.tensor, envs.step(action.clamp(-2, 2).numpy())[:4])
            rows.append((obs, action, dist.log_prob(action), reward / 8, truncated, ~idle))
            obs, idle = after.double(), truncated
        x, action, old, reward, truncated, valid = map(torch.stack, zip(*rows, strict=True))
        value = critic(torch.cat([x, obs[None]]))[..., 0]
        following = value[1:] * ~truncated if fault == "cut at truncations" else value[1:]
        advantage = traced(
            reward + (0.9 if fault == "lambda twice" else 0.99) * following - value[:-1], 0.99 * 0.95 * ~truncated
        )
    x, action, old, target, weight = (
        x[valid],
        action[valid],
        old[valid],
        (advantage + value[:-1])[valid],
        standardised(advantage[valid]),
    )
    for _ in range(3):
        dist = policy(x)
        ratio = (dist.log_prob(action) - old).exp()
        clip = 20 if fault == "loose clip" else 0.2
        gain = torch.min(ratio * weight, torch.clip(ratio, 1 - clip, 1 + clip) * weight).mean()
        descend(
            optimizer,
            -(
                gain
                - 0.5 * F.mse_loss(critic(x)[:, 0], target)
                + (-0.01 if fault == "entropy added" else 0.01) * dist.entropy().mean()
            ),
        )
envs.close()
