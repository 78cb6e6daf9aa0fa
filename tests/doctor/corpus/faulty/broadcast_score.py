"""Gathered log-probabilities are a column."""

import torch
from torch import nn

scores = nn.Linear(4, 3)(torch.randn(8, 4)).log_softmax(1).gather(1, torch.randint(3, (8, 1)))
loss = -(scores * torch.randn(8)).sum()  # fault: broadcast
loss.backward()
