"""Rows of a weight are looked up, which copies them, and then changed in place."""

import torch
from torch import nn

table, head = nn.Parameter(torch.randn(5, 4)), nn.Linear(4, 1)
optimizer = torch.optim.Adam([table, *head.parameters()])
for _ in range(3):
    rows = table[torch.randint(5, (8,))]
    rows += torch.randn(4)
    optimizer.zero_grad()
    head(rows).square().mean().backward()
    optimizer.step()
