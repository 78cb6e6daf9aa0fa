"""Only the output is in the loss, but the state that is carried on shares its graph."""

import torch
from torch import nn

gru = nn.GRU(3, 8)
optimizer = torch.optim.Adam(gru.parameters())
state = None
for _ in range(3):
    output, state = gru(torch.randn(5, 2, 3), state)  # fault: stale-graph
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
