"""An episode of one step is normalised."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 2)
optimizer = torch.optim.Adam(policy.parameters())
for length in (5, 1, 4):
    choice = Categorical(logits=policy(torch.randn(length, 4)))
    returns = torch.rand(length)
    spread = returns.std()  # fault: non-finite
    loss = -(choice.log_prob(choice.sample()) * (returns - returns.mean()) / (spread + 1e-8)).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
