"""A target network follows by averaging, and collects gradient that nobody uses."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

online = nn.Linear(4, 1)
target = copy.deepcopy(online)
optimizer = torch.optim.Adam(online.parameters())
for _ in range(4):
    optimizer.zero_grad()
    F.mse_loss(online(torch.randn(8, 4)), 1 + 0.9 * target(torch.randn(8, 4))).backward()
    optimizer.step()
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.data.mul_(0.5).add_(fast.data, alpha=0.5)
