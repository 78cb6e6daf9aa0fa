"""A weight is multiplied by 0 in place to get a state."""

import torch
from torch import nn

gru = nn.GRU(4, 2)
weight = gru.weight_hh_l0.data
state = weight.mul_(0)[:1][None]  # fault: weights-overwritten
gru(torch.randn(3, 1, 4), state)
