"""The draw reaches the loss through the critic."""

import torch
from torch import nn
from torch.distributions import Normal

actor, critic = nn.Linear(3, 1), nn.Linear(4, 1).requires_grad_(False)
log_temperature = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.Adam([*actor.parameters(), log_temperature])
for _ in range(3):
    state = torch.randn(8, 3)
    choice = Normal(actor(state), 1.0)
    action = choice.rsample()
    optimizer.zero_grad()
    (log_temperature.exp() * choice.log_prob(action) - critic(torch.cat([state, action], 1))).mean().backward()
    optimizer.step()
