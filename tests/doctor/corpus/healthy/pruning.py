"""Small weights are pruned part of the way through, and a mask keeps them at 0."""

import torch
from torch import nn

model = nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
kept = torch.ones(4, 8)
for step in range(6):
    optimizer.zero_grad()
    model(torch.randn(8, 8)).square().mean().backward()
    optimizer.step()
    if step == 2:
        kept = (model.weight.abs() > model.weight.abs().median()).float()
        model.bias.data.masked_fill_(model.bias.abs() <= model.bias.abs().median(), 0)
    model.weight.data.mul_(kept)
