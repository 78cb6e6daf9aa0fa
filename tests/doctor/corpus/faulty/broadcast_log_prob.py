"""A column of means scores a vector of actions."""

import torch
from torch import nn
from torch.distributions import Normal

model = nn.Linear(4, 1)
dist = Normal(model(torch.randn(8, 4)), 1.0)
score = dist.log_prob(torch.randn(8))  # fault: broadcast
(-score.sum(-1) * torch.randn(8)).mean().backward()
