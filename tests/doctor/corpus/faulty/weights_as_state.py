"""A bias serves as the first state."""

import torch
from torch import nn

cell = nn.GRUCell(3, 8)
hidden = cell.bias_hh.detach()[:8].fill_(0)  # fault: weights-overwritten
cell(torch.randn(3), hidden)
