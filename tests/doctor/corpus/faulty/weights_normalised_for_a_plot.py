"""A weight is rescaled in place to be shown."""

import torch
from torch import nn

model = nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    picture = model.weight.data
    picture *= 255  # fault: weights-overwritten
