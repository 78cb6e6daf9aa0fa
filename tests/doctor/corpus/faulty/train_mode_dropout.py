"""Dropout differs between acting and scoring."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

first, second = nn.Linear(4, 16), nn.Linear(16, 2)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])


def policy(observations):
    return Categorical(logits=second(F.dropout(first(observations), 0.3)))  # fault: train-mode


observations = torch.randn(8, 4)
with torch.no_grad():
    choice = policy(observations)
    action = choice.sample()
    old = choice.log_prob(action)
ratio = (policy(observations).log_prob(action) - old).exp()
(-ratio * torch.randn(8)).mean().backward()
optimizer.step()
