"""The log of the scale is a plain tensor, which `parameters()` does not list."""

import torch
from torch import nn
from torch.distributions import Normal

mean, log_scale = nn.Linear(3, 2), torch.zeros(2, requires_grad=True)
optimizer = torch.optim.Adam(mean.parameters())  # fault: not-optimized
for _ in range(4):
    choice = Normal(mean(torch.randn(8, 3)), log_scale.exp())
    optimizer.zero_grad()
    (-choice.log_prob(choice.sample()).sum(-1) * torch.randn(8)).mean().backward()
    optimizer.step()
