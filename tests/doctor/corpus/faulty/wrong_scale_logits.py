"""Probabilities are given as logits."""

import torch
from torch import nn
from torch.distributions import Categorical

policy = nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1))
Categorical(logits=policy(torch.randn(8, 4))).sample()  # fault: wrong-scale
