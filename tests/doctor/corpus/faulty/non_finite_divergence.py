"""The learning rate is far too high."""

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 50.0)
for _ in range(20):
    loss = F.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1))  # fault: non-finite
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
