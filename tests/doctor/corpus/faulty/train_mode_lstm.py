"""Dropout between the layers of an LSTM."""

import torch
from torch import nn
from torch.distributions import Categorical

lstm, head = nn.LSTM(4, 8, 2, dropout=0.5), nn.Linear(8, 2)
states = torch.randn(5, 3, 4)
with torch.no_grad():
    action = Categorical(logits=head(lstm(states)[0])).sample()
score = Categorical(logits=head(lstm(states)[0])).log_prob(action)  # fault: train-mode
(-score * torch.randn(5, 3)).mean().backward()
