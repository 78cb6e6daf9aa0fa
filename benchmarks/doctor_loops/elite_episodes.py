"""The cross-entropy method: imitate the best third of the episodes, repeating each action twice."""

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from parts import columns, descend, mlp, tensor

FAULTS = {}


env, actor = gym.make("CartPole-v1"), mlp(4, 2)
optimizer = torch.optim.Adam(actor.parameters(), 1e-2)
env.reset(seed=0)
for _ in range(3):
    episodes = []
    for _ in range(9):
        obs, rows, done = env.reset()[0], [], False
        while not done:
            action = np.random.choice(2, p=actor(tensor(obs)).double().softmax(-1).detach().numpy())
            rows.append((obs, action))
            for _ in range(2):
                if not done:
                    obs, _, done, _, _ = env.step(action)
        episodes.append(rows)
    x, action = columns([row for rows in sorted(episodes, key=len)[-3:] for row in rows])
    descend(optimizer, F.cross_entropy(actor(x), action.long()))
