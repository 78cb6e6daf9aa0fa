"""One optimizer is cleared twice, the other never."""

import torch
from torch import nn

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
first, second = torch.optim.Adam(actor.parameters()), torch.optim.Adam(critic.parameters())
for _ in range(4):
    first.zero_grad()
    actor(torch.randn(8, 4)).square().mean().backward()
    first.step()
    first.zero_grad()
    critic(torch.randn(8, 4)).square().mean().backward()  # fault: stale-gradient
    second.step()
