"""Nothing steps."""

import torch
from torch import nn


def train():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()  # fault: not-optimized


train()
