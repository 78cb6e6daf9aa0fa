"""The head is initialised before every update."""

import torch
from torch import nn

model = nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    nn.init.xavier_uniform_(model.weight)  # fault: weights-overwritten
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
