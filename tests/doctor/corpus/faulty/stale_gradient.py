"""Gradients are never cleared."""

import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    model(torch.randn(8, 4)).square().mean().backward()  # fault: stale-gradient
    optimizer.step()
