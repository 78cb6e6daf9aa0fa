"""The state has one layer too few."""

import torch
from torch import nn

state = (torch.zeros(1, 4, 8), torch.zeros(1, 4, 8))
nn.LSTM(3, 8, num_layers=2)(torch.randn(5, 4, 3), state)  # fault: state-shape
