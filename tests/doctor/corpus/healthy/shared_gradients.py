"""A worker's gradients are handed to a shared model."""

import torch
from torch import nn

shared, worker = nn.Linear(4, 2), nn.Linear(4, 2)
optimizer = torch.optim.Adam(shared.parameters())
for _ in range(4):
    worker.load_state_dict(shared.state_dict())
    worker.zero_grad()
    worker(torch.randn(8, 4)).pow(2).mean().backward()
    for a, b in zip(shared.parameters(), worker.parameters(), strict=True):
        a._grad = b.grad
    optimizer.step()
