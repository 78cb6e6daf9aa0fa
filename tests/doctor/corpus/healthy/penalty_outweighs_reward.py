"""The sign is right, though an entropy estimate pushes every action down harder than its reward pushes it up."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    choice = Categorical(logits=policy(torch.randn(8, 4)))
    score = choice.log_prob(choice.sample())
    gain = score * (0.01 * torch.rand(8))
    optimizer.zero_grad()
    (0.1 * score - gain).mean().backward()
    optimizer.step()
