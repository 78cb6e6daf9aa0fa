"""No minus sign."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(3):
    choice = Categorical(logits=policy(torch.randn(8, 4)))
    action = choice.sample()
    loss = (choice.log_prob(action) * (action == 1).float()).mean()  # fault: wrong-sign
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
