"""Gradients add up over three batches before each step."""

import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for batch in range(1, 13):
    (model(torch.randn(8, 4)).square().mean() / 3).backward()
    if batch % 3 == 0:
        optimizer.step()
        optimizer.zero_grad()
