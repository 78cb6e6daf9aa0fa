"""The state's axes follow batch_first."""

import torch
from torch import nn

nn.GRU(3, 8, batch_first=True)(torch.randn(4, 5, 3), hx=torch.zeros(4, 1, 8))  # fault: state-shape
