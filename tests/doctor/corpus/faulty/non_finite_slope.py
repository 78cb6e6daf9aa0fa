"""The loss is finite, but the square root has no slope at 0."""

import torch
from torch import nn

model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
points = model(torch.randn(8, 4))
distance = (points - points[0]).square().sum(1).sqrt()  # fault: non-finite
distance.mean().backward()
optimizer.step()
