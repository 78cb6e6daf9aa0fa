"""REINFORCE on a reparameterised draw."""

import torch
from torch import nn
from torch.distributions import Normal

mean = nn.Linear(3, 2)
optimizer = torch.optim.Adam(mean.parameters())
for _ in range(3):
    choice = Normal(mean(torch.randn(8, 3)), 0.5)
    action = choice.rsample()
    score = choice.log_prob(action).sum(-1)  # fault: no-gradient
    reward = -action.detach().square().sum(-1)
    optimizer.zero_grad()
    (-score * reward).mean().backward()
    optimizer.step()
