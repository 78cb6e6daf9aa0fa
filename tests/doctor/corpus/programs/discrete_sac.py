"""Discrete soft actor-critic, whose losses are expectations over all actions."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

actor, critic = nn.Linear(4, 3), nn.Linear(4, 3)
actor_opt, critic_opt = torch.optim.Adam(actor.parameters()), torch.optim.Adam(critic.parameters())
for _ in range(4):
    s, r, s2 = torch.randn(8, 4), torch.rand(8), torch.randn(8, 4)
    a = Categorical(logits=actor(s)).sample()
    with torch.no_grad():
        following = Categorical(logits=actor(s2))
        y = r + 0.9 * (following.probs * (critic(s2) - 0.2 * following.logits)).sum(1)
    critic_opt.zero_grad()
    F.mse_loss(critic(s).gather(1, a[:, None]).view(-1), y).backward()
    critic_opt.step()
    probs = F.softmax(actor(s), dim=1)
    actor_opt.zero_grad()
    (probs * (0.2 * torch.log(probs + 1e-8) - critic(s).detach())).sum(1).mean().backward()
    actor_opt.step()
