"""Exploration noise goes into the weights, and stays."""

import torch
from torch import nn

model = nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    model.weight.data += 0.05 * torch.randn_like(model.weight)  # fault: weights-overwritten
    optimizer.zero_grad()
    model(torch.randn(8, 4)).mean().backward()
    optimizer.step()
