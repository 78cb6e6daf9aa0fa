"""Returns minus a column of values."""

import torch
from torch import nn

critic = nn.Linear(4, 1)
error = torch.randn(8) - critic(torch.randn(8, 4))  # fault: broadcast
error.pow(2).mean().backward()
