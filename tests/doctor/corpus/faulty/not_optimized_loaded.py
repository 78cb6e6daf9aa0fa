"""The weights are loaded into a new model, and the optimizer keeps the old."""

import torch
from torch import nn

old = nn.Linear(4, 2)
optimizer = torch.optim.Adam(old.parameters())  # fault: not-optimized
new = nn.Linear(4, 2)
new.load_state_dict(old.state_dict())
for _ in range(3):
    optimizer.zero_grad()
    new(torch.randn(8, 4)).mean().backward()
    optimizer.step()
