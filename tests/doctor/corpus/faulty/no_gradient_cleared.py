"""Gradients are cleared just before the step."""

import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.zero_grad()  # fault: no-gradient
    optimizer.step()
