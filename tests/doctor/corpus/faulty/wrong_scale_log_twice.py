"""The log of a log-probability."""

import torch
from torch import nn

policy = nn.Linear(4, 3)
table = policy(torch.randn(8, 4)).log_softmax(-1)
loss = torch.log(table.gather(1, torch.randint(3, (8, 1))))  # fault: wrong-scale
loss.mean().backward()
