"""A recurrent state is carried across updates."""

import torch
from torch import nn

cell, head = nn.GRUCell(3, 8), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()])
hidden = torch.zeros(4, 8)
for _ in range(3):
    for _ in range(5):
        hidden = cell(torch.randn(4, 3), hidden)  # fault: stale-graph
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
