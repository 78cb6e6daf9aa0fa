"""An actor and a critic that learn from five-step returns over each episode, with a Beta policy."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

env = gym.make("Pendulum-v1", max_episode_steps=40)
actor, critic = (nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, outputs)) for outputs in (2, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)


def policy(x):
    return torch.distributions.Beta(*(nn.functional.softplus(actor(x)) + 1).unbind(-1))


for episode in range(3):
    seen, actions, rewards, done = [env.reset(seed=episode)[0]], [], [], False
    while not done:
        actions.append(policy(torch.tensor(seen[-1])).sample())
        after, reward, _, done, _ = env.step([4 * actions[-1].item() - 2])
        seen.append(after)
        rewards.append((reward + 8) / 8)
    x, gains = torch.tensor(np.array(seen)), []
    values = critic(x)[:, 0]
    for t in range(40):
        n = min(5, 40 - t)
        gains.append(sum(0.9**k * rewards[t + k] for k in range(n)) + 0.9**n * values[t + n].item())
    advantage = torch.tensor(gains).float() - values[:-1]
    optimizer.zero_grad()
    (advantage.square() - policy(x[:-1]).log_prob(torch.stack(actions)) * advantage.detach()).mean().backward()
    optimizer.step()
