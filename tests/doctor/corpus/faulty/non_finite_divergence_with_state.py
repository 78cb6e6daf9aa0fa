"""The state would settle. It is the learning rate that is far too high."""

import torch
from torch import nn

see, recur = nn.Linear(8, 8), nn.Linear(8, 8)
optimizer = torch.optim.SGD([*see.parameters(), *recur.parameters()], 30.0)
hidden = torch.zeros(4, 8)
for _ in range(60):
    hidden = see(torch.randn(4, 8)) + recur(hidden.detach())  # fault: non-finite
    optimizer.zero_grad()
    hidden.square().mean().backward()
    optimizer.step()
