"""A deterministic actor's action is detached on its way to the critic."""

import torch
from torch import nn

actor, critic = nn.Linear(4, 2), nn.Linear(6, 1)
optimizer = torch.optim.Adam(actor.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters())
for _ in range(3):
    state = torch.randn(8, 4)
    critic_optimizer.zero_grad()
    critic(torch.randn(8, 6)).square().mean().backward()
    critic_optimizer.step()
    action = actor(state).tanh().detach()  # fault: detached-graph
    optimizer.zero_grad()
    (-critic(torch.cat([state, action], 1)).mean()).backward()
    optimizer.step()
