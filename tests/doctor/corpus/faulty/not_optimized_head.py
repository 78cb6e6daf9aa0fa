"""The value head is left out of the optimizer."""

import torch
from torch import nn

trunk, actor, critic = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*trunk.parameters(), *actor.parameters()])  # fault: not-optimized
for _ in range(3):
    features = trunk(torch.randn(8, 4))
    optimizer.zero_grad()
    (actor(features).square().mean() + critic(features).square().mean()).backward()
    optimizer.step()
