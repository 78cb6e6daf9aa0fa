"""Every reward is a penalty, and the minus sign stands in two places."""

import torch
from torch import nn
from torch.distributions import Categorical

first, second = nn.Linear(4, 3), nn.Linear(4, 3)
for policy in (first, second):
    optimizer = torch.optim.Adam(policy.parameters())
    for _ in range(3):
        choice, reward = Categorical(logits=policy(torch.randn(8, 4))), -torch.rand(8)
        score = choice.log_prob(choice.sample())
        optimizer.zero_grad()
        if policy is first:
            (-score * reward).mean().backward()
        else:
            (score * -reward).mean().backward()
        optimizer.step()
