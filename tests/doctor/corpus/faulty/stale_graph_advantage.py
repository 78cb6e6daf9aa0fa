"""Advantages keep the critic's graph through several epochs."""

import torch
from torch import nn
from torch.distributions import Categorical

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
observations, actions = torch.randn(8, 4), torch.randint(2, (8,))
advantage = torch.rand(8) - critic(observations).squeeze(1)  # fault: stale-graph
for _ in range(3):
    score = Categorical(logits=actor(observations)).log_prob(actions)
    optimizer.zero_grad()
    (-score * advantage).mean().backward()
    optimizer.step()
