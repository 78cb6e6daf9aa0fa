"""The policy acts in eval mode and learns in training mode."""

import torch
from torch import nn

policy = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
observations = torch.randn(8, 4)
action = torch.multinomial(policy.eval()(observations).softmax(1), 1)
table = policy.train()(observations).log_softmax(1)  # fault: train-mode
(-table.gather(1, action) * torch.randn(8, 1)).mean().backward()
