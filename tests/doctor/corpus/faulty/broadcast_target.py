"""The target is already square when it reaches the loss."""

import torch
import torch.nn.functional as F
from torch import nn

critic = nn.Linear(4, 1)
with torch.no_grad():
    target = torch.rand(8) + 0.9 * critic(torch.randn(8, 4)) * torch.ones(8, 1)  # fault: broadcast
F.mse_loss(critic(torch.randn(8, 4)), target).backward()
