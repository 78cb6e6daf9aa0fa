"""The hidden state is detached, and the cell state is not."""

import torch
from torch import nn

lstm = nn.LSTMCell(3, 8)
optimizer = torch.optim.Adam(lstm.parameters())
hidden, cell = torch.zeros(2, 2, 8)
for _ in range(3):
    hidden, cell = lstm(torch.randn(2, 3), (hidden.detach(), cell))  # fault: stale-graph
    optimizer.zero_grad()
    hidden.square().mean().backward()
    optimizer.step()
