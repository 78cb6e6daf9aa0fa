"""Both a minus sign and `maximize=True`."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters(), maximize=True)
for _ in range(3):
    choice = Categorical(logits=policy(torch.randn(8, 4)))
    loss = -(choice.log_prob(choice.sample()) * torch.rand(8)).mean()  # fault: wrong-sign
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
