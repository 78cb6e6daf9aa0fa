"""A Bernoulli policy trained with binary cross-entropy, summing gradients over several episodes."""

import random
import sys

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from parts import columns, mlp, tensor

FAULTS = {"labels flipped": "wrong-action", "forwards": "time-reversed", "negated": "wrong-sign"}
fault = sys.argv[-1]

env, actor = gym.make("CartPole-v1"), mlp(4, 1)
optimizer = torch.optim.RMSprop(actor.parameters(), 1e-3)
for episode in range(12):
    obs, rows, done = env.reset(seed=episode)[0], [], False
    while not done:
        action = int(torch.bernoulli(actor(tensor(obs)).sigmoid()).item())
        kept = random.randrange(2) if fault == "labels flipped" else action
        rows.append((obs, kept))
        obs, _, done, _, _ = env.step(action)
    gains, total = np.zeros(len(rows)), 0.0
    for t in range(len(rows)) if fault == "forwards" else reversed(range(len(rows))):
        gains[t] = total = 1 + 0.99 * total
    x, action = columns(rows)
    weight = tensor((gains - gains.mean()) / gains.std())
    (
        F.binary_cross_entropy_with_logits(actor(x)[:, 0], action, reduction="none")
        * (-weight if fault == "negated" else weight)
    ).sum().backward()
    if episode % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()
