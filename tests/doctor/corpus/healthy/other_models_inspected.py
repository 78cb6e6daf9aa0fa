"""Models that are not being trained give gradients: one between steps, and one when training is over."""

import torch
from torch import nn

model, trial, explained = (nn.Linear(4, 1) for _ in range(3))
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    if step == 1:
        trial(torch.randn(4)).backward()
for _ in range(3):
    explained(torch.randn(4, requires_grad=True)).backward()
