"""Logits are given as probabilities."""

import torch
from torch import nn

torch.multinomial(nn.Linear(4, 30)(torch.randn(8, 4)), 1)  # fault: wrong-scale
