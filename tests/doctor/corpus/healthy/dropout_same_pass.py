"""The action is drawn from the very pass that scores it."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 2))
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    choice = Categorical(logits=policy(torch.randn(8, 4)))
    optimizer.zero_grad()
    (-choice.log_prob(choice.sample()) * torch.rand(8)).mean().backward()
    optimizer.step()
