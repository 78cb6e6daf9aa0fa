"""PPO with a KL penalty in place of the clip, on a list of envs, with NumPy's GAE."""

import sys

import gymnasium as gym
import numpy as np
import torch
import torch.distributions as D
from parts import columns, descend, mlp, standardised, tensor, traced

FAULTS = {
    "values as targets": "value-target",
    "bootstrap of zero": "misplaced-cut",
    "lagged input": "stale-observation",
}
fault = sys.argv[-1]

envs, actor, critic = [gym.make("CartPole-v1") for _ in range(3)], mlp(4, 2), mlp(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
obs = np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
before = obs.copy()
for _ in range(3):
    rows = []
    for _ in range(32):
        x = before if fault == "lagged input" else obs.copy()
        before = obs.copy()
        with torch.no_grad():
            logits, value = actor(tensor(x)), critic(tensor(x))[:, 0].numpy()
        action, reward, done = D.Categorical(logits=logits).sample().numpy(), np.zeros(3), np.zeros(3)
        for i, env in enumerate(envs):
            obs[i], reward[i], done[i], _, _ = env.step(action[i])
            if done[i]:
                obs[i] = env.reset()[0]
        rows.append((x, action, logits.numpy(), value, reward, done))
    x, action, logits, value, reward, done = columns(rows)
    last = critic(tensor(obs)).T.detach() * (fault != "bootstrap of zero")
    advantage = traced(reward + 0.98 * torch.cat([value[1:], last]) * (1 - done) - value, 0.98 * 0.97 * (1 - done))
    target = value if fault == "values as targets" else advantage + value
    for _ in range(3):
        old, new = D.Categorical(logits=logits), D.Categorical(logits=actor(x))
        ratio = (new.log_prob(action) - old.log_prob(action)).exp()
        descend(
            optimizer,
            (
                3 * D.kl_divergence(old, new) - ratio * standardised(advantage) + (critic(x)[..., 0] - target) ** 2
            ).mean(),
        )
