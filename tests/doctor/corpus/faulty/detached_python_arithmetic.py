"""The policy's term is worked out in Python floats."""

import torch
from torch import nn
from torch.distributions import Categorical

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
for _ in range(4):
    loss = 0
    for _ in range(3):
        states = torch.randn(4)
        dist = Categorical(logits=actor(states))
        error = 1 - critic(states)
        loss = loss - dist.log_prob(dist.sample()).item() * error.item() + error**2  # fault: detached-graph
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
