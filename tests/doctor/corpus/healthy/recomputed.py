"""Activations are recomputed in the backward pass."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
optimizer = torch.optim.Adam(model.parameters())
for i in range(4):
    h = checkpoint(model[1], model[0](torch.randn(8, 4)), use_reentrant=i % 2 == 0)
    optimizer.zero_grad()
    F.cross_entropy(model[2](h), torch.randint(2, (8,))).backward()
    optimizer.step()
