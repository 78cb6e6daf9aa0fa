"""Weights are set after a trial pass."""

import torch
from torch import nn

model = nn.Linear(4, 2)
print(model(torch.zeros(1, 4)).shape)
with torch.no_grad():
    model.weight.normal_(0, 0.1)
    model.bias.zero_()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).pow(2).mean().backward()
    optimizer.step()
