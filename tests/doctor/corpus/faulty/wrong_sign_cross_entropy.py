"""Cross-entropy already has the minus sign."""

import torch
import torch.nn.functional as F
from torch import nn

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    surprise = F.cross_entropy(policy(torch.randn(8, 4)), torch.randint(3, (8,)), reduction="none")
    optimizer.zero_grad()
    (-(surprise * torch.rand(8)).mean()).backward()  # fault: wrong-sign
    optimizer.step()
