"""Normalising twice in log space changes nothing."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

table = nn.Linear(4, 3)(torch.randn(8, 4)).log_softmax(-1)
action = Categorical(logits=table).sample()
torch.multinomial(table.exp(), 1)
(F.cross_entropy(table, action) + F.nll_loss(table.softmax(-1).log(), action)).backward()
