"""A bias and a column make a square, because the batch is as large as the width."""

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(8, 8)
level = nn.Linear(8, 1)
bias = nn.Parameter(torch.zeros(8))
optimizer = torch.optim.Adam([*model.parameters(), *level.parameters(), bias])
for _ in range(4):
    x = torch.randn(8, 8)
    y = level(x) + bias
    loss = F.mse_loss(model(x) * torch.rand(8, 1) + y, x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
