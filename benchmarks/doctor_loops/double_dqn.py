"""Double Q-learning with three-step targets and a soft target network."""

import copy
import random

import gymnasium as gym
import torch
import torch.nn.functional as F
from parts import columns, descend, mlp, tensor

FAULTS = {}


env, q, replay, recent = gym.make("CartPole-v1", max_episode_steps=25), mlp(4, 2), [], []
slow = copy.deepcopy(q)
optimizer, obs = torch.optim.Adam(q.parameters(), 1e-3), env.reset(seed=0)[0]
for step in range(200):
    with torch.no_grad():
        action = random.randrange(2) if random.random() < 0.4 else q(tensor(obs)).argmax().item()
    after, reward, terminated, truncated, _ = env.step(action)
    recent.append((obs, action, reward))
    obs = after
    if len(recent) >= 3:
        replay.append((*recent[-3][:2], sum(0.99**k * row[2] for k, row in enumerate(recent[-3:])), after, terminated))
    if terminated or truncated:
        obs, recent = env.reset()[0], []
    if step > 50 and step % 3 == 0:
        x, action, gain, after, stops = columns(random.sample(replay, 24))
        with torch.no_grad():
            target = gain + 0.99**3 * (1 - stops) * slow(after).gather(1, q(after).argmax(1, keepdim=True))[:, 0]
            for old, new in zip(slow.parameters(), q.parameters(), strict=True):
                old.lerp_(new, 0.05)
        descend(optimizer, F.smooth_l1_loss(q(x).gather(1, action.long()[:, None])[:, 0], target))
