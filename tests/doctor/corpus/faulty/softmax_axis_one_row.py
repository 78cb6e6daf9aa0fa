"""A batch of one, so that every probability is 1."""

import torch
import torch.nn.functional as F
from torch import nn

probabilities = F.softmax(nn.Linear(4, 3)(torch.randn(1, 4)), dim=0)  # fault: softmax-axis
torch.multinomial(probabilities.squeeze(0), 1)
