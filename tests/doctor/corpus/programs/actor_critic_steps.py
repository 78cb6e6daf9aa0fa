"""One-step actor-critic, with an optimizer for each network."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

env = gym.make("CartPole-v1")
actor = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2), nn.Softmax(dim=-1))
critic = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
actor_opt = torch.optim.Adam(actor.parameters(), 1e-3)
critic_opt = torch.optim.RMSprop(critic.parameters(), 1e-3)
for episode in range(2):
    s, done = env.reset(seed=episode)[0], False
    while not done:
        probs = actor(torch.FloatTensor(s))
        a = np.random.choice(2, p=probs.detach().numpy())
        s2, r, done, _, _ = env.step(a)
        target = r + 0.99 * (1 - done) * critic(torch.FloatTensor(s2)).item()
        td = target - critic(torch.FloatTensor(s))
        actor_loss = -torch.log(probs[a]) * td.detach()
        actor_opt.zero_grad()
        actor_loss.backward()
        actor_opt.step()
        critic_opt.zero_grad()
        td.pow(2).backward()
        critic_opt.step()
        s = s2
