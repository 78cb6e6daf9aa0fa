"""Log-probabilities are given as probabilities."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

table = F.log_softmax(nn.Linear(4, 3)(torch.randn(8, 4)), -1)
Categorical(table).sample()  # fault: wrong-scale
