"""A cell's state is too narrow."""

import torch
from torch import nn

nn.LSTMCell(3, 8)(torch.randn(4, 3), (torch.zeros(4, 6), torch.zeros(4, 6)))  # fault: state-shape
