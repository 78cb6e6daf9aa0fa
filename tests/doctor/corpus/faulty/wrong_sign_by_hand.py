"""Hand-written descent, with no minus sign."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 2)
for _ in range(5):
    dist = Categorical(logits=policy(torch.randn(8, 4)))
    loss = (dist.log_prob(dist.sample()) * torch.rand(8)).mean()  # fault: wrong-sign
    policy.zero_grad()
    loss.backward()
    with torch.no_grad():
        for p in policy.parameters():
            p -= 0.1 * p.grad
