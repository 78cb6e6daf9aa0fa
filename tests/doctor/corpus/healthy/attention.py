"""Softmax over time, to pool a sequence, and over the only axis of one observation."""

import torch
from torch import nn
from torch.distributions import Categorical

score, head = nn.Linear(4, 2), nn.Linear(8, 3)
sequence = torch.randn(5, 4)
pooled = score(sequence).softmax(0).T @ sequence
choice = Categorical(head(pooled.flatten()).softmax(0))
(-choice.log_prob(choice.sample()) * 2.0).backward()
