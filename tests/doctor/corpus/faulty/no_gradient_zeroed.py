"""The model zeroes its gradients in place just before the step."""

import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.randn(8, 4)).abs().mean().backward()
    model.zero_grad(set_to_none=False)  # fault: no-gradient
    optimizer.step()
