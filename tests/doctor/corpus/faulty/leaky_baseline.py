"""A learnt constant baseline, with cross-entropy as the score."""

import torch
import torch.nn.functional as F
from torch import nn

policy, baseline = nn.Linear(4, 3), nn.Parameter(torch.zeros(()))
optimizer = torch.optim.Adam([*policy.parameters(), baseline])
surprise = F.cross_entropy(policy(torch.randn(8, 4)), torch.randint(3, (8,)), reduction="none")
loss = (surprise * (torch.rand(8) - baseline)).mean()  # fault: leaky-target
loss.backward()
optimizer.step()
