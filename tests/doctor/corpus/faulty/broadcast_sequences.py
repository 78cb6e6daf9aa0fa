"""As many steps as envs, and a last axis of 1 on the values."""

import torch
from torch import nn

critic = nn.Linear(4, 1)
values = critic(torch.randn(6, 6, 4))
loss = (torch.randn(6, 6) - values).pow(2).mean()  # fault: broadcast
loss.backward()
