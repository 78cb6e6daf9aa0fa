"""The same, with retain_graph=True."""

import torch
from torch import nn

lstm, head = nn.LSTM(3, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*lstm.parameters(), *head.parameters()], 0.1)
state = None
for _ in range(3):
    output, state = lstm(torch.randn(5, 4, 3), state)  # fault: stale-graph
    optimizer.zero_grad()
    head(output).square().mean().backward(retain_graph=True)
    optimizer.step()
