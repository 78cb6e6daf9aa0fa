"""Similarities and distances between all pairs, with a softmax along each axis."""

import torch
from torch import nn

left, right = nn.Linear(4, 8), nn.Linear(4, 8)
optimizer = torch.optim.Adam([*left.parameters(), *right.parameters()])
for _ in range(4):
    x, y = left(torch.randn(8, 4)), right(torch.randn(8, 4))
    similarity = x @ y.T
    distance = x.pow(2).sum(1, keepdim=True) + y.pow(2).sum(1) - 2 * similarity
    loss = (
        -similarity.log_softmax(0).diag().mean()
        - similarity.log_softmax(1)[range(8), range(8)].mean()
        + torch.exp(-distance).mean()
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
