"""An actor and a critic that learn from each step's TD error, and draw with NumPy."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

env = gym.make("CartPole-v1", max_episode_steps=18)
actor, critic = (nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, outputs)) for outputs in (2, 1))
optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], 1e-3)
for episode in range(7):
    state, done = torch.tensor(env.reset(seed=episode)[0]), False
    while not done:
        p = actor(state).softmax(-1)
        action = int(np.random.random() < p.detach().numpy()[1])
        after, reward, terminated, truncated, _ = env.step(action)
        after, done = torch.tensor(after), terminated or truncated
        target = reward + 0.95 * critic(after).detach() * (not terminated)
        value = critic(state)
        loss = nn.functional.smooth_l1_loss(value, target) - p[action].log() * (target - value).item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state = after
