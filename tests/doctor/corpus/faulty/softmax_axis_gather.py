"""Log-probabilities over the batch are gathered along the actions."""

import torch
from torch import nn

table = nn.Linear(4, 3)(torch.randn(8, 4)).log_softmax(0)  # fault: softmax-axis
(-table.gather(1, torch.randint(3, (8, 1))) * torch.randn(8, 1)).mean().backward()
