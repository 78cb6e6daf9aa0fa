"""The minus sign is in a tensor that divides the loss."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    choice = Categorical(logits=policy(torch.randn(8, 4)))
    optimizer.zero_grad()
    ((choice.log_prob(choice.sample()) * torch.rand(8)).sum() / torch.tensor(-8.0)).backward()
    optimizer.step()
