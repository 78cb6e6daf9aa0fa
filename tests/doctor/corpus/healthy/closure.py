"""An optimizer that calls the loss itself."""

import torch
from torch import nn

model, inputs = nn.Linear(4, 1), torch.randn(8, 4)
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)


def closure():
    optimizer.zero_grad()
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    return loss


for _ in range(4):
    optimizer.step(closure)
