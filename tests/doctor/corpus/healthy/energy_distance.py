"""A column of samples is compared with every real value, and with every sample."""

import torch
from torch import nn

samples = nn.Linear(2, 1)(torch.randn(8, 2))[:, 0]
column = samples.unsqueeze(1)
(2 * (column - torch.randn(8)).abs().mean() - (column - samples).abs().mean()).backward()
