"""A running total of the loss is never reset."""

import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
total = 0
for _ in range(3):
    total = total + model(torch.randn(8, 4)).square().mean()  # fault: stale-graph
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
