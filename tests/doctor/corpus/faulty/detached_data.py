"""Log-probabilities are kept through `.data`."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.SGD(policy.parameters(), 0.1)
kept = []
for _ in range(5):
    choice = Categorical(logits=policy(torch.randn(4)))
    kept.append(choice.log_prob(choice.sample()).data)  # fault: detached-graph
(-torch.stack(kept) * torch.randn(5)).sum().backward()
optimizer.step()
