"""Advantage-weighted regression from a replay of whole episodes."""

import random
import sys

import gymnasium as gym
import torch
import torch.distributions as D
from parts import columns, descend, mlp, tensor, traced

FAULTS = {"entropy punished": "entropy-sign"}
fault = sys.argv[-1]

env, actor, critic, replay = gym.make("CartPole-v1"), mlp(4, 2), mlp(4, 1), []
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
for episode in range(9):
    obs, rows, done = env.reset(seed=episode)[0], [], False
    while not done:
        action = D.Categorical(logits=actor(tensor(obs))).sample().item()
        after, reward, done, _, _ = env.step(action)
        rows.append((obs, action, reward))
        obs = after
    replay += [
        (*row[:2], gain)
        for row, gain in zip(rows, traced(columns(rows)[2], torch.full((len(rows),), 0.95)).tolist(), strict=True)
    ]
    for _ in range(3):
        x, action, gain = columns(random.choices(replay, k=48))
        advantage, dist = gain - critic(x)[:, 0], D.Categorical(logits=actor(x))
        loss = advantage**2 - dist.log_prob(action) * (advantage.detach() / 5).exp().clamp(max=20)
        descend(optimizer, (loss + (0.01 if fault == "entropy punished" else -0.01) * dist.entropy()).mean())
