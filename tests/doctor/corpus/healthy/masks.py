"""Illegal actions are masked with -inf in three ways."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
legal = torch.tensor([True, False, True])
for _ in range(2):
    logits = policy(torch.randn(8, 4))
    loss = 0
    for masked in (
        logits.masked_fill(~legal, -torch.inf),
        logits + legal.float().log(),
        logits + torch.tensor([0, -torch.inf, 0]),
    ):
        choice = Categorical(logits=masked)
        loss = loss - (choice.log_prob(choice.sample()) * torch.randn(8) + choice.entropy()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
